"""A priority as niceness, for hosts that lend no cgroup."""

from __future__ import annotations

import contextlib
import os

from governor._kernel import files

STEPS = {"low": 19, "normal": 0, "high": -10}


def renice(pid: int, priority: str) -> bool:
    """Move it from our own niceness. False if the kernel refuses, as it does a step up to anyone but root."""
    try:
        os.setpriority(os.PRIO_PROCESS, pid, max(-20, min(19, os.getpriority(os.PRIO_PROCESS, 0) + STEPS[priority])))
    except PermissionError:
        return False
    return True


def renice_session(pid: int, priority: str) -> bool:
    """A kernel with autogroups shares the CPU between sessions first, and each has a niceness of its own.

    False if it must be tried again: an ordinary user may change only ten of them a second.
    """
    with contextlib.suppress(OSError):
        try:
            files.write(f"/proc/{pid}/autogroup", b"%d" % STEPS[priority])
        except BlockingIOError:
            return False
    return True
