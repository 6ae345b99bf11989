"""`governor show`."""

from __future__ import annotations

import argparse
from collections.abc import Iterator

from governor._operator.state_folders.readings import FIELD_OF, Status, is_sandbox, run_readings, with_commands
from governor._policy.hosts import OPENINGS, join_port
from governor._policy.quantities import format_time
from governor._text.names import quoted
from governor.cli import history, ps, selection, tables
from governor.cli.last import live_id
from governor.cli.reach import Reach, add_all_users

_FACTS = ("user", "agent", "pool", "command", "state", "outcome", "message", "error", "exit_code", "retryable")
_WHEREABOUTS = ("backend", "isolation", "pid", "caller_pid", "unit", "cgroup")
_TIMES = {"idle_s": "idle for", "waited_s": "queued for", "held_for_s": "held for"}
_SIZES = {"memory_lent_bytes": "borrowed", "memory_peak_bytes": "peak memory", "memory_usual_bytes": "usual memory"}
_LEVELS = ("memory_peak_bytes", "memory_usual_bytes")
_OF_ITS_SANDBOX = ("sandbox", "user", "agent", "pool", "backend", "isolation", "started_at")
_BUDGETS = ("wall_seconds", "cpu_seconds", "write_bytes", "output_bytes")
_LATEST_COMMANDS = 20
_WAITS = {"throttled_s": "throttled", "cpu_stall_s": "waited for CPU", "memory_stall_s": "waited for memory"}


def add_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    parser.add_argument("run", metavar="RUN", help=f"live or past: {selection.RUN_HELP}")
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_all_users(parser)


def run(args: argparse.Namespace) -> int:
    with Reach(args) as reach:
        found, past_commands = _find(reach, live_id(args.run))
    if found is None:
        raise ProcessLookupError(
            f"No run has the id {quoted(args.run)}. See `governor ps` and `governor history`. {reach.where()}"
        )
    if args.json:
        tables.print_json(found | ({"history": past_commands} if is_sandbox(found) else {}))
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
    if denied := found.get("denied"):
        print()
        rows = [[join_port(where["host"], where["port"]), str(where["count"])] for where in denied]
        tables.print_table(("REFUSED", "TIMES"), rows)
    if inside := ps.inner_rows(found):
        print()
        tables.print_rows(inside, [t for t in ps.TITLES if t not in ("USER", "AGENT", "POOL", "BACKEND")], ps.SPARE)
    if is_sandbox(found) and past_commands:
        latest = past_commands[-_LATEST_COMMANDS:]
        print(f"\nThe latest {len(latest)} of {tables.counted(len(past_commands), 'command')} that have ended:")
        history.print_commands(latest)
    return 0


def _find(reach: Reach, word: str) -> tuple[Status | None, list[Status]]:
    """Return the run or sandbox that the word names and, for a sandbox, the records of its commands.

    A sandbox that has ended is pieced together from those records.
    """
    start = selection.start_of_id(word)
    live = with_commands(target.status for target in reach.present()[0])
    records = [
        record
        for record in reach.records(with_sandboxes=True)
        if any((record.get(key) or "").startswith(start) for key in ("run_id", "sandbox"))
    ]
    past = [record for record in records if record["kind"] != "sandbox"]
    levels = {one["run_id"]: {key: one.get(key) for key in _LEVELS} for one in records if one["kind"] == "sandbox"}
    ended_sandboxes = [
        {key: run[key] for key in _OF_ITS_SANDBOX if key in run}
        | {"run_id": run["sandbox"], "state": "ended", **levels.get(run["sandbox"], {})}
        for run in reversed(past)
        if run.get("sandbox")
    ]
    found = selection.with_prefix(word, [*ended_sandboxes, *live, *past])
    return found, [run for run in past if found and run.get("sandbox") == found["run_id"]]


def _facts(run: Status) -> Iterator[tuple[str, object]]:
    if not is_sandbox(run):
        yield "run", run["run_id"]
    if run.get("sandbox"):
        yield "sandbox", run["sandbox"]
    yield "started", tables.local_time(run["started_at"], "%Y-%m-%d %H:%M:%S %Z")
    for key in (*_FACTS, *_WHEREABOUTS):
        if (value := run.get(key)) is not None:
            yield key.replace("_", " "), ("yes" if value else "no") if isinstance(value, bool) else value
    for key in OPENINGS:
        if run.get(key):
            yield key.replace("_", " "), ", ".join(map(str, run[key]))
    usage = run.get("usage", {})
    for key, name in _TIMES.items():
        if run.get(key) is not None:
            yield name, format_time(run[key])
    if "state" in run and usage:
        yield "peak memory", tables.figure("memory", usage.get("memory_peak_bytes"))
    for key, name in _WAITS.items():
        if usage.get(key) is not None:
            yield name, format_time(usage[key])
    if usage.get("held_s"):
        yield "held in all", format_time(usage["held_s"])
    for key, name in _SIZES.items():
        if run.get(key):
            yield name, tables.figure("memory", run[key])
    for key in ("orphans_killed", "stdout_dropped", "stderr_dropped"):
        if run.get(key):
            yield key.replace("_", " "), run[key]


def _limit_rows(run: Status) -> Iterator[list[tables.Cell]]:
    used = {FIELD_OF[limit]: tables.figure(limit, reading.used) for limit, reading in run_readings(run).items()}
    for field in used | run["limits"]:
        enforcer = str(run.get("enforced", {}).get(field, ""))
        limit = tables.limit_text(field, run["limits"].get(field))
        if is_sandbox(run) and field in _BUDGETS and field in run["limits"]:
            limit += " a command"
        yield [field, used.get(field, ""), limit, (enforcer, "red" if enforcer == "none" else "")]
