"""Counts and percentiles over any number of results, in bounded memory."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

from governor.batch.record import Record

PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
FIGURES = ("duration_s", "cpu_s", "memory_peak_bytes", "tasks_peak", "write_bytes")
NOT_STARTED = "not_started"


class Summary:
    def __init__(self) -> None:
        self.count = 0
        self.ok = 0
        self._retried = 0
        self._outcomes: Counter[str] = Counter()
        self._spreads = {name: _Spread() for name in FIGURES}

    def add(self, record: Record) -> None:
        self.count += 1
        self.ok += record.get("ok") is True
        self._retried += record["attempts"] > 1
        self._outcomes[record["outcome"] or NOT_STARTED] += 1
        usage = record.get("usage")
        for name in FIGURES:
            value = record.get(name, usage.get(name) if isinstance(usage, dict) else None)
            if isinstance(value, (int, float)) and 0 <= value < math.inf:
                self._spreads[name].add(value)

    def to_dict(self) -> dict[str, Any]:
        return {
            "jobs": self.count,
            "ok": self.ok,
            "retried": self._retried,
            "outcomes": dict(self._outcomes.most_common()),
            "usage": {name: spread.to_dict() for name, spread in self._spreads.items()},
        }


class _Spread:
    """The distribution of one figure.

    Values that agree in three digits share a bucket, so there are few buckets however many jobs there are.
    """

    def __init__(self) -> None:
        self._counts: Counter[float] = Counter()
        self._largest: dict[float, float] = {}

    def add(self, value: float) -> None:
        bucket = float(f"{value:.3g}")
        self._counts[bucket] += 1
        self._largest[bucket] = max(value, self._largest.get(bucket, value))

    def to_dict(self) -> dict[str, float] | None:
        """Return the nearest-rank percentiles over the jobs that have this figure, or None if no job has it."""
        total, seen = self._counts.total(), 0
        spread: dict[str, float] = {"jobs": total}
        for bucket in sorted(self._counts):
            seen += self._counts[bucket]
            for label, percent in PERCENTILES.items():
                if seen * 100 >= percent * total:
                    spread.setdefault(label, self._largest[bucket])
        return spread if total else None
