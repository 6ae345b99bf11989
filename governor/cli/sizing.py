"""What past runs used, beside their limits, so that people can size those."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

from governor._folders.readings import FIELD_OF, Reading, Status, run_readings
from governor.cli import tables

Summary = dict[str, Any]
_Who = tuple[str, str | None]  # the agent and, with --all-users, its user


class Sizing:
    def __init__(self) -> None:
        self._outcomes: dict[_Who, Counter[str]] = {}
        self._used: dict[tuple[_Who, str], list[float]] = {}
        self._hit: Counter[tuple[_Who, str]] = Counter()
        self._latest_limits: dict[_Who, dict[str, float]] = {}

    def add(self, record: Status) -> None:
        agent = (record["agent"], record.get("user"))
        self._outcomes.setdefault(agent, Counter())[record["outcome"]] += 1
        self._latest_limits[agent] = record["limits"]
        self._hit.update({(agent, hit["limit"]) for hit in record["hits"] if hit["owner"] == "agent"})
        for limit, reading in run_readings(record).items():
            if reading.used is not None:
                self._used.setdefault((agent, limit), []).append(reading.used)

    def summaries(self) -> list[Summary]:
        """One for each agent, the busiest first."""
        return [
            {
                "agent": agent[0],
                **({} if agent[1] is None else {"user": agent[1]}),
                "runs": outcomes.total(),
                "outcomes": dict(outcomes.most_common()),
                "use": {limit: self._spread(agent, limit) for limit in FIELD_OF},
            }
            for agent, outcomes in sorted(self._outcomes.items(), key=lambda entry: -entry[1].total())
        ]

    def _spread(self, agent: _Who, limit: str) -> dict[str, float | None]:
        figures = sorted(self._used.get((agent, limit), ()))
        return {
            name: figures[math.ceil(percent * len(figures) / 100) - 1] if figures else None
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
