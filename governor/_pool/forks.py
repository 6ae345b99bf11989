"""The rule by which a pool turns away a fork that could never start.

A sandbox keeps its place in the pool while its fork waits for another. So the queue is stuck for good when a waiter
doesn't fit beside the parents of the forks that wait behind it, or beside its own parent.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple


class Waiter(NamedTuple):
    """A run or a sandbox in a pool's queue. The times are on the monotonic clock."""

    turn_at: float
    entered_at: float
    parent: str | None  # For a fork, this is the id of the sandbox that it is made from.
    need: tuple[float, ...]  # These are its reservation, its tasks and one run.
    ceiling: int
    capacity: tuple[float, ...]  # This is how full its own `Pool` lets the pool be.


def worth_weighing(waiters: Iterable[Waiter]) -> list[Waiter]:
    """Return the forks, and the first of each kind among the other waiters, in turn. Later ones can't be more stuck."""
    kinds = set()
    chosen = []
    for waiter in sorted(waiters, key=lambda one: one.turn_at):
        kind = (waiter.need, waiter.ceiling, waiter.capacity)
        if waiter.parent or kind not in kinds:
            chosen.append(waiter)
        kinds.add(kind)
    return chosen


def who_is_refused(waiters: Iterable[Waiter], fits_beside: Callable[[Waiter, Collection[str]], bool]) -> Waiter | None:
    """If the queue is stuck, return the last to come of the forks whose parents are in the way.

    `fits_beside` says whether a waiter would have room if the sandboxes with these ids were alone in the pool.
    """
    line = worth_weighing(waiters)
    for position, waiter in enumerate(line):
        forks = [one for one in line[position:] if one.parent]
        if forks and not fits_beside(waiter, {one.parent for one in forks if one.parent}):
            return max(forks, key=lambda one: one.entered_at)
    return None
