"""What past runs used, beside their limits, so that people can size those."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

from governor._operator.state_folders.readings import FIELD_OF, Reading, Status, run_readings
from governor.cli import tables

Summary = dict[str, Any]
_Who = tuple[str, str | None]  # This is the agent and, with --all-users, its user.

_ABOVE_USUAL, _ABOVE_PEAK, _ABOVE_A_HIT = 1.2, 1.5, 2
_LEAST_ADVICE_BYTES = 16 << 20


class Sizing:
    def __init__(self) -> None:
        self._outcomes: dict[_Who, Counter[str]] = {}
        self._used: dict[tuple[_Who, str], list[float]] = {}
        self._hit: Counter[tuple[_Who, str]] = Counter()
        self._latest_limits: dict[_Who, dict[str, float]] = {}
        self._usual: dict[_Who, list[float]] = {}
        self._too_little: dict[_Who, float] = {}  # This is the largest memory ceiling that a run has hit.

    def add(self, record: Status) -> None:
        agent = (record["agent"], record.get("user"))
        if usual_bytes := record.get("memory_usual_bytes"):
            self._usual.setdefault(agent, []).append(usual_bytes)
        # The sandbox's own peak is needed, because its commands' records leave out their background processes.
        if record["kind"] == "sandbox":
            self._used.setdefault((agent, "memory"), []).append(record["memory_peak_bytes"])
            return
        if any(hit["limit"] == "memory" and hit["owner"] in ("agent", "sandbox") for hit in record["hits"]):
            self._too_little[agent] = max(self._too_little.get(agent, 0), record["limits"].get("memory_bytes", 0))
        self._outcomes.setdefault(agent, Counter())[record["outcome"]] += 1
        self._latest_limits[agent] = record["limits"]
        self._hit.update({(agent, hit["limit"]) for hit in record["hits"] if hit["owner"] == "agent"})
        for limit, reading in run_readings(record).items():
            if reading.used is not None:
                self._used.setdefault((agent, limit), []).append(reading.used)

    def summaries(self) -> list[Summary]:
        """Return a summary for each agent, the busiest first."""
        return [
            {
                "agent": agent[0],
                **({} if agent[1] is None else {"user": agent[1]}),
                "runs": outcomes.total(),
                "outcomes": dict(outcomes.most_common()),
                "use": {limit: self._spread(agent, limit) for limit in FIELD_OF},
                "advice": self._advice(agent),
            }
            for agent, outcomes in sorted(self._outcomes.items(), key=lambda entry: -entry[1].total())
        ]

    def _advice(self, agent: _Who) -> dict[str, int | None]:
        """Return the advised reservation and ceiling.

        The peak of a run that hit its ceiling understates its need, so the advice is well above that ceiling. Brief
        runs record no usual level, so if there are no others, the median peak stands in for it.
        """
        peaks = self._used.get((agent, "memory"))
        if not peaks:
            return dict.fromkeys(("memory_reserved_bytes", "memory_bytes"))
        ceiling = _rounded_up(max(_ABOVE_PEAK * max(peaks), _ABOVE_A_HIT * self._too_little.get(agent, 0)))
        usual = _percentile(self._usual[agent], 90) if agent in self._usual else _percentile(peaks, 50)
        return {"memory_reserved_bytes": min(_rounded_up(_ABOVE_USUAL * usual), ceiling), "memory_bytes": ceiling}

    def _spread(self, agent: _Who, limit: str) -> dict[str, float | None]:
        figures = self._used.get((agent, limit))
        return {
            name: _percentile(figures, percent) if figures else None
            for name, percent in (("median", 50), ("p95", 95), ("max", 100))
        } | {"limit": self._latest_limits[agent].get(FIELD_OF[limit]), "runs_at_limit": self._hit[agent, limit]}


def print_briefly(summaries: list[Summary]) -> None:
    rows = [
        tables.user_cell(summary)
        | {"AGENT": summary["agent"], "RUNS": f"{summary['runs']:,}"}
        | {
            tables.TITLES[limit]: tables.use_cell(limit, Reading(use["max"], use["limit"]))
            for limit, use in summary["use"].items()
        }
        for summary in summaries
    ]
    tables.print_rows(rows, ("USER", "AGENT", "RUNS", *tables.TITLES.values()), spare=("WRITTEN", "TIME", "CPU TIME"))


def print_fully(summary: Summary) -> None:
    outcomes = ", ".join(f"{count:,} {outcome}" for outcome, count in summary["outcomes"].items())
    whose = f" ({summary['user']})" if "user" in summary else ""
    tables.print_line(f"{summary['agent']}{whose}: {tables.counted(summary['runs'], 'run')} ({outcomes})")
    rows = [
        [
            FIELD_OF[limit],
            *(tables.figure(limit, use[name]) for name in ("median", "p95", "max")),
            tables.limit_text(FIELD_OF[limit], use["limit"]),
            f"{use['runs_at_limit']:,}",
        ]
        for limit, use in summary["use"].items()
    ]
    tables.print_table(("LIMIT", "MEDIAN", "95%", "MOST", "LAST SET TO", "RUNS THAT HIT IT"), rows)
    if summary["advice"]["memory_bytes"]:
        reserved, ceiling = (f"{summary['advice'][name] >> 20}M" for name in ("memory_reserved_bytes", "memory_bytes"))
        print(f"Advised reservation and ceiling: --memory-reserved {reserved} --memory {ceiling}")


def _percentile(figures: list[float], percent: int) -> float:
    return sorted(figures)[math.ceil(percent * len(figures) / 100) - 1]


def _rounded_up(size_bytes: float) -> int:
    """Round up to a figure that people would type: a multiple of an eighth of the power of two below it."""
    size_bytes = max(size_bytes, _LEAST_ADVICE_BYTES)
    step = 1 << int(size_bytes).bit_length() - 4
    return math.ceil(size_bytes / step) * step
