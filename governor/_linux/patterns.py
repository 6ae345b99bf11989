"""Shell patterns through the C library, since Python's `fnmatch` would bring `re` into every keeper."""

from __future__ import annotations

import ctypes
import os

_fnmatch = ctypes.PyDLL(None).fnmatch


def matches(pattern: str, name: str) -> bool:
    """Whether one name fits a pattern of `*`, `?` and `[...]`. A leading dot is a character like any other."""
    return bool(_fnmatch(os.fsencode(pattern), os.fsencode(name), 0) == 0)
