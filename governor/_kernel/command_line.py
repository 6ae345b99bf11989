"""Changing the command line that `ps` shows for us. Python works on a copy, so the kernel's may be overwritten."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

_ARG_START = 45  # Field 48 of /proc/PID/stat, counted from the one after the process's name.


def rewrite_command_line(change: Callable[[list[bytes]], list[bytes]]) -> None:
    """The new words must take no more room than the old ones."""
    with open("/proc/self/stat", "rb") as file:
        start, end = map(int, file.read().rpartition(b")")[2].split()[_ARG_START : _ARG_START + 2])
    if start:  # An emulated kernel may not say where it is.
        words = change(ctypes.string_at(start, end - start).split(b"\0"))
        ctypes.memmove(start, b"\0".join(words).ljust(end - start, b"\0"), end - start)
