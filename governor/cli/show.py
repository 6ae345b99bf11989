"""`governor show`."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from itertools import chain

from governor._service.readings import FIELD_OF, Status, run_readings
from governor._state.history import Reader
from governor._state.live import live_runs
from governor._values.quantities import format_time
from governor.cli import selection, tables

_FACTS = ("agent", "pool", "command", "state", "outcome", "message", "error", "exit_code", "retryable", "backend")
_PLACES = ("pid", "unit", "cgroup")
_WAITS = {"throttled_s": "throttled", "cpu_stall_s": "waited for CPU", "memory_stall_s": "waited for memory"}


def add_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    parser.add_argument("run", metavar="RUN", help="the id of a live or past run, or a prefix that no other has")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    found = selection.with_prefix(args.run, chain([live.status for live in live_runs()], Reader()))
    if found is None:
        raise ProcessLookupError(
            f"No run has the id {args.run!r}. See `governor ps` and `governor history`. {selection.where_looked()}"
        )
    if args.json:
        tables.print_json(found)
        return 0
    for name, value in _facts(found):
        tables.print_line(f"{name:<19}{value}")
    if "limits" in found:
        print()
        titles = ("LIMIT", "IN USE" if "state" in found else "MOST USED", "SET TO", "ENFORCED BY")
        tables.print_table(titles, list(_limit_rows(found)))
    if hits := found.get("hits"):
        print()
        rows = [[hit["limit"], hit["owner"], str(hit["count"]), format_time(hit["at_s"])] for hit in hits]
        tables.print_table(("HIT", "WHOSE LIMIT", "TIMES", "FIRST AFTER"), rows)
    return 0


def _facts(run: Status) -> Iterator[tuple[str, object]]:
    yield "run", run["run_id"]
    yield "started", tables.local_time(run["started_at"], "%Y-%m-%d %H:%M:%S %Z")
    for key in (*_FACTS, *_PLACES):
        if (value := run.get(key)) is not None:
            yield key.replace("_", " "), ("yes" if value else "no") if isinstance(value, bool) else value
    usage = run.get("usage", {})
    if "state" in run:
        yield "peak memory", tables.figure("memory", usage.get("memory_peak_bytes"))
    for key, name in _WAITS.items():
        if usage.get(key) is not None:
            yield name, format_time(usage[key])
    for key in ("orphans_killed", "stdout_dropped", "stderr_dropped"):
        if run.get(key):
            yield key.replace("_", " "), run[key]


def _limit_rows(run: Status) -> Iterator[list[tables.Cell]]:
    used = {FIELD_OF[limit]: tables.figure(limit, reading.used) for limit, reading in run_readings(run).items()}
    for field in used | run["limits"]:
        enforcer = str(run.get("enforced", {}).get(field, ""))
        limit = tables.limit_text(field, run["limits"].get(field))
        yield [field, used.get(field, ""), limit, (enforcer, "red" if enforcer == "none" else "")]
