"""A mark that every process of a run inherits, whatever it does to its session, parent or environment.

It is the soft RLIMIT_LOCKS, which Linux has not enforced since 2.4. It tells a caller that it is inside a run, and it
lets a sweep find the processes of a run whose helpers have all died. Scripts do reset that limit, so the soft
RLIMIT_RTTIME, which at this size never binds, holds a copy.
"""

from __future__ import annotations

import os
import resource
import sys

_CARRIERS = (10, 15)  # RLIMIT_LOCKS and RLIMIT_RTTIME
_SIGNATURE = 0x676F
_ID_BITS = 48
_SLOT_BITS = 16
MOST_SLOTS = (1 << _SLOT_BITS) - 1


def mark_of(run_id: str) -> int:
    return _SIGNATURE << _ID_BITS | int(run_id, 16) & ((1 << _ID_BITS) - 1)


def mark_in(box_id: str, slot: int) -> int:
    """The marks of a lasting box's commands differ only in their last bits, so that a sweep finds them all."""
    return mark_of(box_id) & ~MOST_SLOTS | slot


def is_of(number: int | None, box_id: str, is_lasting: bool) -> bool:
    any_slot = MOST_SLOTS if is_lasting else 0
    return (number or 0) | any_slot == mark_of(box_id) | any_slot


def mark_on(pid: int) -> int | None:
    """None if the process has none, is gone, or is another user's. 0 is this process."""
    try:
        for which in _CARRIERS:
            if sys.platform == "linux" and (number := resource.prlimit(pid, which)[0]) >> _ID_BITS == _SIGNATURE:
                return number
    except OSError:
        pass
    return None


def usable_carriers() -> tuple[int, ...]:
    """The rlimits that can hold a mark here."""
    return tuple(filter(_can_carry, _CARRIERS)) if sys.platform == "linux" else ()


def _can_carry(which: int) -> bool:
    try:
        resource.setrlimit(which, bounds := resource.getrlimit(which))
    except (OSError, ValueError):  # gVisor shows these limits, but refuses to set them.
        return False
    return bounds[1] == resource.RLIM_INFINITY


def inside_a_run() -> bool:
    return mark_on(0) is not None


def marked_pids(box_id: str, is_lasting: bool = False) -> list[int]:
    pids = map(int, filter(str.isdigit, os.listdir("/proc"))) if sys.platform == "linux" else ()
    return [pid for pid in pids if is_of(mark_on(pid), box_id, is_lasting)]
