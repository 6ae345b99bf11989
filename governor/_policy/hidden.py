"""Telling from its name alone whether a path is one that `hide` covers."""

from __future__ import annotations

import fnmatch
import glob
import re
from collections.abc import Iterable


def matches(pattern: str, name: str) -> bool:
    """Whether one name fits a pattern of `*`, `?` and `[...]`. A leading dot is a character like any other."""
    return fnmatch.fnmatchcase(name, _for_python(pattern))


def _for_python(pattern: str) -> str:
    """A shell also takes `[^...]` for a negation, and a backslash before a sign that is to stand for itself."""
    return re.sub(r"\\(.)", lambda escape: glob.escape(escape[1]), pattern.replace("[^", "[!"))


class HiddenPaths:
    def __init__(self, patterns: Iterable[str]) -> None:
        self._patterns = []
        for pattern in patterns:
            parts = [part for part in pattern.split("/") if part]
            while parts and parts[-1] == "**":
                parts.pop()
            if parts:
                self._patterns.append(parts)
        last_parts = {parts[-1] for parts in self._patterns}
        choices = [
            choice for part in last_parts for choice in (fnmatch.translate(_for_python(part)), re.escape(part) + r"\Z")
        ]
        self._last_name = re.compile("|".join(choices)) if choices else None

    def names_in(self, folder: str, names: Iterable[str]) -> list[str]:
        """Those of a folder's entries that a pattern names."""
        if not self._last_name:
            return []
        return [name for name in filter(self._last_name.match, names) if self.covers(f"{folder}/{name}")]

    def covers(self, path: str) -> bool:
        """Whether a pattern names this whole path, or a folder above it."""
        names = [name for name in path.split("/") if name]
        return any(_fits(parts, names) for parts in self._patterns)


def _fits(pattern: list[str], names: list[str]) -> bool:
    if not pattern:
        return True
    if pattern[0] == "**":
        return any(_fits(pattern[1:], names[start:]) for start in range(len(names)))
    if not names:
        return False
    # A part is also taken as typed, since `[id]` is a common name for a folder.
    return (pattern[0] == names[0] or matches(pattern[0], names[0])) and _fits(pattern[1:], names[1:])
