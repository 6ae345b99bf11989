"""Finding the images that a Dockerfile names, and putting other names in their place."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping

_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::-([^}]*))?\})")
# One instruction: its lines that end in a backslash, with any comments and empty lines among them, and its last line.
_INSTRUCTION = re.compile(r"(?m)^[ \t]*(\w+)(?:.*\\[ \t]*\n(?:[ \t]*(?:#.*)?\n)*)*.*")
_HERE_DOCUMENT = re.compile(r"""(?<![<\w"'])<<-?["']?([A-Za-z_]\w*)""")
_FROM = re.compile(r"(?i)(\s*FROM[\s\\]+(?:--\S+[\s\\]+)*)([^\s\\]+)([\s\\]+AS[\s\\]+(\S+))?")
_OPTION = re.compile(r"((?:--|--mount=(?:\S*,)?)from=)([^\s,\\]+)")
_LINK = re.compile(r"--link(=\w+)?(?!\S)")  # It only speeds up Docker's cache, and an older buildah refuses it.


def with_images_replaced(text: str, build_args: Mapping[str, str], replace: Callable[[str], str]) -> str:
    """`replace` gets each word after FROM or `from=`, with the arguments filled in, unless that names a stage."""
    values: dict[str, str] = {}
    for_from: dict[str, str] | None = None  # FROM sees only the arguments that come before the first stage.
    stages, parts, volumes, at = {"scratch"}, list[str](), list[str](), 0

    def filled_in(word: str) -> str:
        return _VARIABLE.sub(lambda one: values.get(one[1] or one[2]) or one[3] or "", word).strip("\"'")

    def replaced(found: re.Match[str]) -> str:
        word = filled_in(found[2])
        new = found[2] if word.lower() in stages or word.isdigit() else replace(word)
        return found[1] + new + found[0][len(found[1] + found[2]) :]

    while found := _INSTRUCTION.search(text, at):
        instruction, lines, end = found[1].upper(), found[0], found.end()
        if instruction == "ARG":
            for name, _, default in (word.partition("=") for word in lines.split()[1:]):
                values[name] = build_args.get(name, filled_in(default) or values.get(name, ""))
        elif instruction == "FROM" and (parsed := _FROM.match(lines)):
            for_from = values if for_from is None else for_from
            values, volumes = dict(for_from), []
            lines = replaced(parsed) + lines[parsed.end() :]
            stages.add((parsed[4] or "scratch").lower())
        elif instruction == "VOLUME":  # buildah drops what later steps write to a volume, and Docker keeps it.
            volumes, lines = [*volumes, f"\n{lines}\n"], ""
        elif instruction in ("COPY", "ADD", "RUN"):
            flags = re.match(r"\s*\w+(?:[\s\\]+--\S+)*", lines)
            assert flags
            lines = _OPTION.sub(replaced, _LINK.sub("", flags[0])) + lines[flags.end() :]
            for word in _HERE_DOCUMENT.findall(lines):
                last = re.compile(rf"(?m)^\t*{word}$").search(text, end)
                end = last.end() if last else end
        parts += [text[at : found.start()], lines, text[found.end() : end]]
        at = end
    return "".join((*parts, text[at:], *volumes))
