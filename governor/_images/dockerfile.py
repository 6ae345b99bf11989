"""Finding the images that a Dockerfile names."""

from __future__ import annotations

import re
from collections.abc import Mapping

_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::-([^}]*))?\})")


def images_in(text: str, build_args: Mapping[str, str]) -> set[str]:
    """The words after FROM and `--from=`, with the arguments filled in. The names of its own stages are left out."""
    values: dict[str, str] = {}
    found, stages = set[str](), set[str]()

    def filled_in(word: str) -> str:
        return _VARIABLE.sub(lambda one: values.get(one[1] or one[2]) or one[3] or "", word).strip("\"'")

    for line in re.sub(r"\\[ \t]*\n", " ", text).splitlines():
        instruction, *words = line.split() or [""]
        if instruction.upper() == "ARG":
            for name, _, default in (word.partition("=") for word in words):
                values[name] = build_args.get(name, filled_in(default) or values.get(name, ""))
        elif instruction.upper() == "FROM" and (plain := [word for word in words if not word.startswith("--")]):
            found |= {filled_in(plain[0])} - stages
            stages.update(plain[2:3])
        elif instruction.upper() in ("COPY", "RUN"):
            found |= set(map(filled_in, re.findall(r"[-,=]from=([^\s,]+)", line))) - stages
    return found
