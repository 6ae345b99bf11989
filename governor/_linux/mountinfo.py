"""This process's table of mounts."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from governor._linux.files import read


class MountEntry(NamedTuple):
    root: str  # This is the folder of its file system that the mount shows.
    point: str
    kind: str
    options: tuple[str, ...]  # These are the file system's options, not the mount's.
    device: str  # The device is spelt MAJOR:MINOR.
    source: str


def mounts() -> list[MountEntry]:
    """Return the mounts in the kernel's order, in which a later one covers an earlier one at the same point."""
    return parsed(read("/proc/self/mountinfo") or b"")


def parsed(table: bytes) -> list[MountEntry]:
    entries = []
    for line in filter(None, table.split(b"\n")):
        where, _, what = (part.split(b" ") for part in line.partition(b" - "))
        device, root, point = map(_text, where[2:5])
        kind, options = _text(what[0]), tuple(_text(what[-1]).split(","))
        entries.append(MountEntry(root, point, kind, options, device, source=_text(b" ".join(what[1:-1]))))
    return entries


def _text(field: bytes) -> str:
    """Decode a field, in which the kernel writes a space, a tab, a newline or a backslash as three octal digits."""
    return os.fsdecode(re.sub(rb"\\([0-3][0-7]{2})", lambda escape: bytes([int(escape[1], 8)]), field))
