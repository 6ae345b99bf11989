"""Telling from its name alone whether a path is one that `hide` covers."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable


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
        choices = [choice for part in last_parts for choice in (fnmatch.translate(part), re.escape(part) + r"\Z")]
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
    return (pattern[0] == names[0] or fnmatch.fnmatchcase(names[0], pattern[0])) and _fits(pattern[1:], names[1:])
