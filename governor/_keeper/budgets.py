"""Budgets that no kernel limit holds: each is read again at the earliest moment that it could have run out."""

from __future__ import annotations

import os

from governor._kernel.waiting import NEVER

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_WARN_AT = 0.8
_FASTEST_WRITE = 2 << 30  # bytes a second, into the page cache
_CORES = os.cpu_count() or 1


class Budget:
    def __init__(self, limit: str, field: str, read: Callable[[], float | None], most_per_s: float, step_s: float):
        self.limit = limit
        self.field = field
        self.read = read
        self.due = NEVER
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
        self.due = now + max((mark - used) / self._most_per_s, self._step_s)


def budgets(
    cpu_s: Callable[[], float | None], written_bytes: Callable[[], int | None], elapsed_s: Callable[[], float]
) -> list[Budget]:
    return [
        Budget("cpu_time", "cpu_seconds", cpu_s, _CORES, 0.01),
        Budget("disk", "write_bytes", written_bytes, _FASTEST_WRITE, 0.01),
        Budget("wall_time", "wall_seconds", elapsed_s, 1, 0),
    ]
