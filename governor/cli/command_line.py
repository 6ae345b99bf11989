"""Taking the values of `--env` out of this process's command line, which every user of the host can read."""

from __future__ import annotations

import os
import sys

_ARG_START = 45  # Field 48 of /proc/PID/stat, counted from the one after the process's name.


def erase_values(settings: list[str]) -> None:
    """Leave only NAME of each NAME=VALUE. Python works on a copy, so the kernel's may be overwritten."""
    names = {os.fsencode(setting): os.fsencode(setting.partition("=")[0]) for setting in settings if "=" in setting}
    if not names or sys.platform != "linux":
        return
    import ctypes

    names |= {b"--env=" + setting: b"--env=" + name for setting, name in names.items()}
    with open("/proc/self/stat", "rb") as file:
        start, end = map(int, file.read().rpartition(b")")[2].split()[_ARG_START : _ARG_START + 2])
    if start:  # An emulated kernel may not say where it is.
        words = ctypes.string_at(start, end - start).split(b"\0")
        erased = b"\0".join(names.get(word, word) for word in words)
        ctypes.memmove(start, erased.ljust(end - start, b"\0"), end - start)
