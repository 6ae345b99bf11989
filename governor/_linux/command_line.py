"""Changing the command line that `ps` shows for us. Python works on a copy, so the kernel's may be overwritten."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

# This is the index of arg_start, field 48 of /proc/PID/stat, among the fields after the process's name.
_ARG_START = 45


def rewrite_command_line(change: Callable[[list[bytes]], list[bytes]]) -> None:
    """Replace the command line's words with what `change` returns, which must take no more room than they did."""
    with open("/proc/self/stat", "rb") as file:
        start, end = map(int, file.read().rpartition(b")")[2].split()[_ARG_START : _ARG_START + 2])
    if start:  # An emulated kernel may not say where the command line is.
        words = change(ctypes.string_at(start, end - start).split(b"\0"))
        ctypes.memmove(start, b"\0".join(words).ljust(end - start, b"\0"), end - start)
