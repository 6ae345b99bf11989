"""A mark that every process of a run inherits, whatever it does to its session, parent or environment.

It is the soft RLIMIT_LOCKS, which Linux has not enforced since 2.4. It tells a caller that it is inside a run, and it
lets a sweep find the processes of a run whose helpers have all died.
"""

from __future__ import annotations

import os
import resource
import sys

RLIMIT_LOCKS = 10
_SIGNATURE = 0x676F
_ID_BITS = 48


def mark_of(run_id: str) -> int:
    return _SIGNATURE << _ID_BITS | int(run_id, 16) & ((1 << _ID_BITS) - 1)


def can_mark() -> bool:
    return sys.platform == "linux" and resource.getrlimit(RLIMIT_LOCKS)[1] == resource.RLIM_INFINITY


def inside_a_run() -> bool:
    return sys.platform == "linux" and resource.getrlimit(RLIMIT_LOCKS)[0] >> _ID_BITS == _SIGNATURE


def marked_pids(run_id: str) -> list[int]:
    pids: list[int] = []
    if sys.platform == "linux":
        mark = mark_of(run_id)
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            try:
                if resource.prlimit(pid, RLIMIT_LOCKS)[0] == mark:
                    pids.append(pid)
            except OSError:
                pass  # gone, or another user's
    return pids
