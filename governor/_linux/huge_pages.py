"""Keeping transparent huge pages from the processes that this one starts.

`memory.high` doesn't hold them. The kernel slows a process that is past that limit when it returns from a system call,
or when it is charged for a page in a way that may wait. The charge for a transparent huge page doesn't wait. So one
large `read` into fresh memory can go a hundred MiB and more past the limit, and raises no event until it is over.
"""

from __future__ import annotations

from collections.abc import Callable

from governor._linux import calls

_PR_SET_THP_DISABLE, _PR_GET_THP_DISABLE = 41, 42


def forbid() -> Callable[[], object]:
    """Turn them off for this process, and for all that it forks or starts. Return a function that undoes it here."""
    if not calls.IS_LINUX or calls.prctl(_PR_GET_THP_DISABLE, 0) == 1:
        return lambda: None
    calls.prctl(_PR_SET_THP_DISABLE, 1)
    return lambda: calls.prctl(_PR_SET_THP_DISABLE, 0)
