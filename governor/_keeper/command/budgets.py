"""Budgets that no kernel limit holds: each is read again at the earliest moment that it could have run out."""

from __future__ import annotations

import os

from governor._linux.waiting import NEVER

_WARN_AT = 0.8
_FASTEST_WRITE = 2 << 30  # bytes a second, into the page cache
_CORES = os.cpu_count() or 1


class Budget:
    def __init__(self, limit: str, field: str, most_per_s: float, step_s: float) -> None:
        self.limit = limit
        self.field = field
        self.due = NEVER
        self.worth_reading_at = (
            NEVER  # From here on it is read along with any sample, which saves a wake-up of its own.
        )
        self._most_per_s = most_per_s
        self._step_s = step_s
        self._warned_of: float | None = None

    def is_spent(self, used: float, allowed: float) -> bool:
        return used > allowed if self.limit == "disk" else used >= allowed

    def should_warn(self, used: float, allowed: float) -> bool:
        """True once for each size that the budget is given."""
        if used < _WARN_AT * allowed or self._warned_of == allowed:
            return False
        self._warned_of = allowed
        return True

    def schedule(self, now: float, used: float, allowed: float) -> None:
        mark = allowed if self._warned_of == allowed else _WARN_AT * allowed
        pause_s = max((mark - used) / self._most_per_s, self._step_s)
        self.due, self.worth_reading_at = now + pause_s, now + pause_s / 2


def new_budgets() -> tuple[Budget, Budget, Budget]:
    return (
        Budget("wall_time", "wall_seconds", 1, 0),
        Budget("cpu_time", "cpu_seconds", _CORES, 0.01),
        Budget("disk", "write_bytes", _FASTEST_WRITE, 0.01),
    )
