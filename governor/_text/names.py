"""Free text made safe for a unit's name, a path or one line of a terminal."""

from __future__ import annotations

from collections.abc import Iterable

# What `ps` shows for Governor's own processes.
TEMPLATE_NAME = b"governor-tmpl"
KEEPER_NAME = b"governor-keeper"
SPAWNER_NAME = b"governor-spawn"
INIT_NAME = b"governor-init"
ANSWERER_NAME = b"governor-rename"
PROXY_NAME = b"governor-proxy"

MOST_AGENT_CHARACTERS = 256

_PLAIN = frozenset(b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789")
_UNQUOTED = "".join(map(chr, _PLAIN)) + "@%+=:,./-_"
_COMMAND_CHARACTERS = 1000
_QUOTED_CHARACTERS = 300


def printable(text: str) -> str:
    """One line with no control character: a newline or an escape code is spelt out, as in a Python string."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def quoted(value: object) -> str:
    """A user's value as an error shows it: as `repr` does, on one line, and cut when long or deeply nested."""
    import reprlib

    short = reprlib.Repr()
    short.maxstring = short.maxother = _QUOTED_CHARACTERS
    short.maxlevel = 2
    try:
        return printable(short.repr(value))
    except ValueError:  # Python refuses to print an int of thousands of digits.
        return f"a huge {type(value).__name__}"


def escaped(name: str) -> str:
    """Letters, digits and `_xx` only, and distinct for distinct names. A dash would nest a slice."""
    return "".join(chr(b) if b in _PLAIN else f"_{b:02x}" for b in name.encode("utf-8", "surrogatepass"))


def command_line(argv: list[bytes]) -> str:
    """A command for people to read: quoted as for a shell, on one line, and cut when long."""
    words = []
    for argument in argv[:_COMMAND_CHARACTERS]:
        word = argument[:_COMMAND_CHARACTERS].decode("utf-8", "backslashreplace")
        words.append(word if word and not word.strip(_UNQUOTED) else "'" + word.replace("'", "'\\''") + "'")
    line = printable(" ".join(words)[: _COMMAND_CHARACTERS + 1])
    return line if len(line) <= _COMMAND_CHARACTERS else line[:_COMMAND_CHARACTERS] + "..."


def syntax_fault(complaint: str, line: str, column: int) -> str:
    """A parser's complaint about a line, or better words where the line was pasted from a page or a chat."""
    if line.lstrip().startswith("```"):
        return "this is a Markdown code fence. Delete the line."
    if not (found := line[column - 1 : column]).isascii():
        from unicodedata import name

        return f"column {column} has a {name(found, 'character').lower()} (U+{ord(found):04X}). Type it in plain ASCII."
    return f"{complaint} at column {column}."


def listed_briefly(names: Iterable[str], most: int = 5) -> str:
    """The first few, each in quotes, and how many more there are."""
    ordered = sorted(names)
    shown = ", ".join(f"'{printable(name)}'" for name in ordered[:most])
    return f"{shown} and {len(ordered) - most:,} more" if len(ordered) > most else shown
