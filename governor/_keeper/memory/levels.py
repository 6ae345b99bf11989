"""A box's usual level of memory, from which `governor history --summary` advises a reservation."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable

from governor._limits.base import Enclosure
from governor._linux.waiting import Steps, pause, until

_FIRST_S = 0.5
_LONGEST_S = 30.0
_SIGNIFICANT_BITS = 6


class Levels:
    def __init__(self) -> None:
        self._samples_at: Counter[int] = Counter()

    @property
    def usual_bytes(self) -> int | None:
        """The median over the time in which the box had processes, without page cache. None if that was too short."""
        left = self._samples_at.total() / 2
        for size_bytes, samples in sorted(self._samples_at.items()):
            left -= samples
            if left <= 0:
                return size_bytes
        return None

    def watch(self, enclosure: Enclosure, has_processes: Callable[[], object]) -> Steps[None]:
        began_at = time.monotonic()
        while True:
            yield from until(has_processes)
            interval_s = min(max(_FIRST_S, (time.monotonic() - began_at) / 10), _LONGEST_S)
            yield from pause(interval_s)
            if has_processes():
                size_bytes = enclosure.memory_use()[0]
                dropped_bits = max(0, size_bytes.bit_length() - _SIGNIFICANT_BITS)  # This bounds the table.
                self._samples_at[size_bytes >> dropped_bits << dropped_bits] += round(interval_s / _FIRST_S)
