"""A priority as niceness, for hosts that lend no cgroup."""

from __future__ import annotations

import contextlib
import os

from governor._linux import files

STEPS = {"low": 19, "normal": 0, "high": -10}


def renice(pid: int, priority: str) -> bool:
    """Set a process's niceness relative to ours. Return False if that is refused: only root may raise a priority."""
    try:
        os.setpriority(os.PRIO_PROCESS, pid, max(-20, min(19, os.getpriority(os.PRIO_PROCESS, 0) + STEPS[priority])))
    except PermissionError:
        return False
    return True


def renice_session(pid: int, priority: str) -> bool:
    """Set the niceness of the session's autogroup, since a kernel with autogroups shares CPU between sessions first.

    Return False if this must be tried again. An ordinary user may make only ten such changes a second.
    """
    with contextlib.suppress(OSError):
        try:
            files.write(f"/proc/{pid}/autogroup", b"%d" % STEPS[priority])
        except BlockingIOError:
            return False
    return True
