"""A mark that every process of a run inherits, whatever it does to its session, parent or environment.

It is the soft RLIMIT_LOCKS, which Linux has not enforced since 2.4. It tells a caller that it is inside a run, and it
lets a sweep find the processes of a run whose helpers have all died.
"""

from __future__ import annotations

import os
import resource
import sys

from governor._kernel.files import read

RLIMIT_LOCKS = 10
_SIGNATURE = 0x676F
_ID_BITS = 48
_SLOT_BITS = 16
MOST_SLOTS = (1 << _SLOT_BITS) - 1


def mark_of(run_id: str) -> int:
    return _SIGNATURE << _ID_BITS | int(run_id, 16) & ((1 << _ID_BITS) - 1)


def mark_in(box_id: str, slot: int) -> int:
    """The marks of a lasting box's commands differ only in their last bits, so that a sweep finds them all."""
    return mark_of(box_id) & ~MOST_SLOTS | slot


def mark_on(pid: int) -> int | None:
    """None if the process is gone, or is another user's and we aren't root."""
    try:
        if sys.platform == "linux":
            return resource.prlimit(pid, RLIMIT_LOCKS)[0]
    except PermissionError:
        # Root in a container lacks CAP_SYS_RESOURCE, and with as_owner its commands are another user's.
        limits = (read(f"/proc/{pid}/limits") or b"") if os.geteuid() == 0 else b""
        soft = limits.partition(b"Max file locks")[2].split()[:1]
        return int(soft[0]) if soft and soft[0].isdigit() else None
    except OSError:
        pass
    return None


def can_mark() -> bool:
    if sys.platform != "linux":
        return False
    try:
        resource.setrlimit(RLIMIT_LOCKS, bounds := resource.getrlimit(RLIMIT_LOCKS))
    except (OSError, ValueError):  # gVisor shows this limit, but refuses to set it.
        return False
    return bounds[1] == resource.RLIM_INFINITY


def inside_a_run() -> bool:
    return sys.platform == "linux" and resource.getrlimit(RLIMIT_LOCKS)[0] >> _ID_BITS == _SIGNATURE


def marked_pids(box_id: str, is_lasting: bool = False) -> list[int]:
    if sys.platform != "linux":
        return []
    any_slot = MOST_SLOTS if is_lasting else 0
    wanted = mark_of(box_id) | any_slot
    return [
        pid for pid in map(int, filter(str.isdigit, os.listdir("/proc"))) if (mark_on(pid) or 0) | any_slot == wanted
    ]
