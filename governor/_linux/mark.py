"""A mark that every process of a run inherits, whatever it does to its session, parent or environment.

It is RLIMIT_LOCKS, which Linux has not enforced since 2.4. The soft limit holds the run's id. That tells a caller that
it is inside a run, tells a sandbox's commands apart, and lets a sweep find the processes of a run whose helpers have
all died. A script can reset a soft limit, so the hard one, which only root can raise, holds the keeper's name.
"""

from __future__ import annotations

import os
import resource
import sys

from governor._linux.files import read
from governor._linux.prlimit import prlimit
from governor._linux.procfs import all_pids

RLIMIT_LOCKS = 10
_SIGNATURE = 0x676F
# The keeper's signature is larger, because a hard limit can't be below the soft one.
_KEEPERS_SIGNATURE = _SIGNATURE + 1
_ID_BITS = 48
_SLOT_BITS = 16
MOST_SLOTS = (1 << _SLOT_BITS) - 1


def mark_of(run_id: str, signature: int = _SIGNATURE) -> int:
    return signature << _ID_BITS | int(run_id, 16) & ((1 << _ID_BITS) - 1)


def mark_in(box_id: str, slot: int) -> int:
    """Return the mark of one command in a sandbox.

    The marks of a sandbox's commands differ only in their last bits, so that a sweep can find them all.
    """
    return mark_of(box_id) & ~MOST_SLOTS | slot


def is_of(number: int | None, box_id: str, is_lasting: bool) -> bool:
    any_slot = MOST_SLOTS if is_lasting else 0
    return (number or 0) | any_slot == mark_of(box_id) | any_slot


def mark_on(pid: int) -> int | None:
    """Return a process's mark, or None if it has none, is gone or can't be read. Pid 0 means this process."""
    soft = _bounds(pid)[0]
    return soft if soft >> _ID_BITS == _SIGNATURE else None


def mark_keeper(name: str) -> None:
    """Put this keeper's name in the hard limit, unless that holds the name of a keeper whose run we are inside."""
    soft, hard = _bounds(0)
    if hard == resource.RLIM_INFINITY:
        hard = mark_of(name, _KEEPERS_SIGNATURE)
        try:
            resource.setrlimit(RLIMIT_LOCKS, (soft if mark_on(0) else hard, hard))
        except (OSError, ValueError):  # gVisor shows this limit, but refuses to set it.
            pass


def as_rlimit(number: int) -> dict[int, tuple[int, int]]:
    """Return the rlimit that gives this mark to a child of this keeper. It is empty where marks don't work."""
    hard = _bounds(0)[1]
    return {RLIMIT_LOCKS: (number, hard)} if hard >> _ID_BITS == _KEEPERS_SIGNATURE else {}


def inside_a_run() -> bool:
    soft, hard = _bounds(0)
    return soft >> _ID_BITS == _SIGNATURE or hard >> _ID_BITS == _KEEPERS_SIGNATURE


def marked_pids(box_id: str, is_lasting: bool = False, dead_keeper: str | None = None) -> list[int]:
    """Return the processes of a box. With `dead_keeper`, a keeper's name, add any others that this keeper left."""
    pids = all_pids() if sys.platform == "linux" else []
    is_named = dead_keeper and not dead_keeper.strip("0123456789abcdef")
    keepers = mark_of(dead_keeper, _KEEPERS_SIGNATURE) if dead_keeper and is_named else None
    return [pid for pid in pids if is_of((bounds := _bounds(pid))[0], box_id, is_lasting) or bounds[1] == keepers]


def _bounds(pid: int) -> tuple[int, int]:
    """Return a process's soft and hard RLIMIT_LOCKS. Both are 0 if they can't be read."""
    try:
        if sys.platform == "linux":
            return prlimit(pid, RLIMIT_LOCKS)
    except PermissionError:
        # prlimit on another user's process needs CAP_SYS_RESOURCE, which root lacks in a container. With as_owner,
        # root's commands do run as another user, so /proc is read instead.
        limits = (read(f"/proc/{pid}/limits") or b"") if os.geteuid() == 0 else b""
        words = limits.partition(b"Max file locks")[2].split()[:2]
        if len(words) == 2:
            soft, hard = (int(word) if word.isdigit() else 0 for word in words)
            return soft, hard
    except OSError:
        pass
    return 0, 0
