"""Budgets that no kernel limit holds: each is read again at the earliest moment that it could have run out."""

from __future__ import annotations

import os
from collections.abc import Callable

from governor._limits.base import Enclosure
from governor._linux.waiting import NEVER
from governor._protocol.messages import Warned

_WARN_AT = 0.8
_FASTEST_WRITE = 2 << 30  # This is in bytes a second, into the page cache.
_CORES = os.cpu_count() or 1


class Budget:
    def __init__(self, limit: str, field: str, most_per_s: float, step_s: float) -> None:
        self.limit = limit
        self.field = field
        self.due = NEVER
        # From this time on it is read along with any sample, which saves a wake-up of its own.
        self.worth_reading_at = NEVER
        self._most_per_s = most_per_s
        self._step_s = step_s
        self._warned_of: float | None = None

    def is_spent(self, used: float, allowed: float) -> bool:
        return used > allowed if self.limit == "disk" else used >= allowed

    def should_warn(self, used: float, allowed: float) -> bool:
        """Return True once for each size that the budget is given."""
        if used < _WARN_AT * allowed or self._warned_of == allowed:
            return False
        self._warned_of = allowed
        return True

    def schedule(self, now: float, used: float, allowed: float) -> None:
        mark = allowed if self._warned_of == allowed else _WARN_AT * allowed
        pause_s = max((mark - used) / self._most_per_s, self._step_s)
        self.due = now + pause_s
        self.worth_reading_at = now + pause_s / 2

    def read_at(self, when: float) -> None:
        self.due = when
        self.worth_reading_at = when


class Budgets:
    """The three budgets of one command. Their sizes are the enclosure's limits, which can change while it runs."""

    def __init__(self, enclosure: Enclosure, warn: Callable[[Warned], None]) -> None:
        self.wall = Budget("wall_time", "wall_seconds", 1, 0)
        self.cpu = Budget("cpu_time", "cpu_seconds", _CORES, 0.01)
        self.disk = Budget("disk", "write_bytes", _FASTEST_WRITE, 0.01)
        self._all = (self.wall, self.cpu, self.disk)
        self._enclosure = enclosure
        self._warn = warn

    def is_set(self, budget: Budget) -> bool:
        return budget.field in self._enclosure.limits

    def begin(self, started_at: float) -> None:
        for budget in self._all:
            if self.is_set(budget):
                budget.schedule(started_at, 0, self._enclosure.limits[budget.field])

    def weigh(self, budget: Budget, used: float, now: float) -> bool:
        """Return True if the budget is spent. Otherwise schedule its next reading."""
        allowed = self._enclosure.limits[budget.field]
        if budget.should_warn(used, allowed):
            self._warn(Warned(limit=budget.limit, used=used, budget=allowed))
        if budget.is_spent(used, allowed):
            return True
        budget.schedule(now, used, allowed)
        return False

    def make_all_due(self) -> None:
        for budget in self._all:
            budget.read_at(0)
