"""Paths as they are typed in flags and profiles: relative, with `~`, or with a second place after a colon."""

from __future__ import annotations

import os

from governor._text.names import printable
from governor.errors import SandboxPolicyError


def whole_path(flag: str, path: str) -> str:
    if not path:  # An unset shell variable must not come to mean the current folder.
        raise SandboxPolicyError(f"{flag} needs a path, and got an empty one.")
    try:
        return os.path.abspath(os.path.expanduser(path))
    except FileNotFoundError:
        raise _mistake(flag, path, "the current folder has been deleted. Give a whole path") from None


def split_bind(flag: str, text: str) -> tuple[str, str | None]:
    """The host's path, and its place inside if `HOST:INSIDE` gives one. A path that exists as typed is taken whole."""
    path = whole_path(flag, text)
    if ":" not in os.path.splitdrive(text)[1] or os.path.lexists(path):
        return path, None
    if text.endswith((":ro", ":rw")):
        raise _mistake(flag, text, f"the flag says whether it is writable. Write --{text[-2:]} {text[:-3]}")
    host, _, inside = text.rpartition(":")
    if inside.startswith("/"):
        return whole_path(flag, host), os.path.normpath(inside)
    if os.path.lexists(os.path.expanduser(host)):
        raise _mistake(flag, text, f"the place inside must start with a slash, as in {host}:/work")
    return path, None


def whole_pattern(flag: str, text: str) -> str:
    """A whole glob. A `[` in the name of the current folder, or of HOME, must not be read as a part of it."""
    from glob import escape

    if not text or os.path.isabs(text):
        return whole_path(flag, text)
    start, rest = text.partition("/")[::2] if text.startswith("~") else (".", text)
    return os.path.normpath(os.path.join(escape(whole_path(flag, start)), rest))


def _mistake(flag: str, text: str, cause_and_fix: str) -> SandboxPolicyError:
    return SandboxPolicyError(printable(f"{flag} {text}: {cause_and_fix}."))
