"""`governor history`."""

from __future__ import annotations

import argparse
import json
import math
import time
from collections import deque
from collections.abc import Iterable, Iterator
from datetime import datetime
from difflib import get_close_matches

from governor._operator.state_folders.readings import run_readings
from governor._policy.quantities import parse_time
from governor._state.history import Record
from governor.cli import complain, selection, sizing, tables
from governor.cli.reach import Reach, duration_s
from governor.errors import SandboxPolicyError
from governor.result import Outcome

_NOT_STARTED = "not_started"
_OUTCOMES = (*(outcome.value for outcome in Outcome), _NOT_STARTED)
_ROWS = 20
_AGENTS = 10
_TITLES = (
    *("RUN", "STARTED", "USER", "AGENT", "POOL", "OUTCOME", "EXIT", "TIME", "CPU TIME", "MEMORY"),
    *("SANDBOX", "ISOLATION", "COMMAND", "MESSAGE"),
)
_SPARE = ("ISOLATION", "POOL", "MESSAGE", "CPU TIME", "SANDBOX", "EXIT", "MEMORY", "TIME", "COMMAND")


def add_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    selection.add_filters(parser)
    add = parser.add_argument
    add("--outcome", action="append", default=[], metavar="A,B", help=f"only these, of: {', '.join(_OUTCOMES)}")
    add("--since", metavar="WHEN", help="only runs that ended after this: an age such as 2h, or a date and time")
    add("--until", metavar="WHEN", help="only runs that started before this")
    add("-n", "--last", type=int, metavar="N", help=f"only the latest N (default: a table lists {_ROWS}, JSON all)")
    add("--summary", action="store_true", help="what each agent used, and the memory to reserve and to allow")


def run(args: argparse.Namespace) -> int:
    if args.last is not None and not 1 <= args.last < 1 << 31:
        raise SandboxPolicyError(f"--last takes a count from 1, not {args.last}.")
    with Reach(args) as reach:
        records: Iterable[Record] = _matching(reach, args)
        if args.last is not None:
            records = deque(records, args.last)
        if args.json and not args.summary:
            _stream_json(records)
        else:
            _print_report(records, args, reach.where())
    if reach.damaged:
        complain(f"skipped {tables.counted(reach.damaged, 'line')} of the history: damaged, or of a later version.")
    return 0


def _matching(reach: Reach, args: argparse.Namespace) -> Iterator[Record]:
    outcomes = {_outcome(word) for words in args.outcome for word in words.split(",")}
    since = -math.inf if args.since is None else _moment("--since", args.since)
    until = math.inf if args.until is None else _moment("--until", args.until)
    if since > until:
        raise SandboxPolicyError(f"--since {args.since} is later than --until {args.until}. Swap them.")
    sizes_all = (args.summary or not args.json) and not outcomes and args.last is None
    return (
        record
        for record in reach.records(with_sandboxes=sizes_all)
        if selection.passes_filters(record, args)
        and (not outcomes or _outcome_of(record) in outcomes)
        and since - duration_s(record) <= record["started_at"] <= until
    )


def _outcome_of(record: Record) -> str:
    return record["outcome"] if record["kind"] == "run" else _NOT_STARTED


def _outcome(word: str) -> str:
    outcome = word.strip().lower().replace("-", "_")
    if outcome not in _OUTCOMES:
        near = get_close_matches({"oom": "memory", "timeout": "wall_time"}.get(outcome, outcome), _OUTCOMES, n=1)
        hint = f"Did you mean {near[0]}?" if near else f"Choose from {', '.join(_OUTCOMES)}."
        raise SandboxPolicyError(f"--outcome: there is no outcome {word!r}. {hint}")
    return outcome


def _moment(flag: str, text: str) -> float:
    """Parse a time into seconds since the epoch.

    A bare number is refused: it could be an age, a year or an epoch time.
    """
    words = text.strip()
    try:
        if words.startswith("@") and math.isfinite(epoch_s := float(words[1:])):
            return epoch_s
        if words[4:5] == "-":
            return datetime.fromisoformat(words).timestamp()
        if words[2:3] == ":":
            return datetime.fromisoformat(f"{datetime.now().date()} {words}").timestamp()
        if words[-1:].isalpha():
            return time.time() - parse_time(words.removesuffix(" ago"))
    except (ValueError, OverflowError):
        pass
    raise SandboxPolicyError(
        f"{flag}: {text!r} is not a time. Write an age (90s, 2h, 7d), a date (2026-06-16), a local time "
        "('2026-06-16 14:30', or 14:30 for today) or @SECONDS since the epoch."
    )


def _stream_json(records: Iterable[Record]) -> None:
    """Print one JSON array, with a record on each line, without holding the history in memory."""
    opening = "["
    for record in records:
        print(opening, json.dumps(record | {"outcome": record.get("outcome")}), sep="\n", end="")
        opening = ","
    print("[]" if opening == "[" else "\n]")


def _print_report(records: Iterable[Record], args: argparse.Namespace, where: str) -> None:
    latest: deque[Record] = deque(maxlen=args.last or _ROWS)
    sizes, count = sizing.Sizing(), 0
    for record in records:
        if record["kind"] != "start_failure":
            sizes.add(record)
        if record["kind"] != "sandbox":
            count += 1
            latest.append(record)
    summaries = sizes.summaries()
    if args.json:
        tables.print_json(summaries)
    elif not (summaries if args.summary else latest):
        tables.print_line(f"No past run matches. {where}")
    elif args.summary:
        for index, summary in enumerate(summaries):
            print(end="\n" if index else "")
            sizing.print_fully(summary)
    else:
        tables.print_rows([_row(record) for record in latest], _TITLES, _SPARE)
        if count > len(latest):
            print(f"The latest {len(latest)} of {count:,}; -n lists more.")
        if summaries:
            whose = f"the {_AGENTS} busiest of {len(summaries):,} agents" if len(summaries) > _AGENTS else "each agent"
            print(f"\nThe most that a run of {whose} used / its last limit (--summary has more):")
            sizing.print_briefly(summaries[:_AGENTS])


def print_commands(records: Iterable[Record]) -> None:
    """Print the past commands of one sandbox, without the columns that they all share."""
    shared = ("USER", "AGENT", "POOL", "SANDBOX", "ISOLATION")
    rows = [_row(record) | {"COMMAND": record.get("command") or tables.UNKNOWN} for record in records]
    tables.print_rows(rows, [title for title in _TITLES if title not in shared], _SPARE)


def _row(record: Record) -> tables.Row:
    outcome = _outcome_of(record)
    cells = tables.user_cell(record) | {
        "RUN": record["run_id"],
        "STARTED": tables.local_time(record["started_at"], "%m-%d %H:%M:%S"),
        "AGENT": record["agent"],
        "POOL": record["pool"] or tables.UNKNOWN,
        "OUTCOME": (outcome, "" if outcome == "exited" else "yellow" if outcome == "cancelled" else "red"),
    }
    if outcome == _NOT_STARTED:
        return (
            cells | dict.fromkeys(("EXIT", "TIME", "CPU TIME", "MEMORY"), tables.UNKNOWN) | {"MESSAGE": record["error"]}
        )
    readings = run_readings(record)
    cells |= {
        tables.TITLES[name]: tables.figure(name, readings[name].used) for name in ("wall_time", "cpu_time", "memory")
    }
    cells |= {
        key.upper(): str(record[key]) for key in ("sandbox", "isolation") if record.get(key) not in (None, "none")
    }
    return cells | {"EXIT": str(record["exit_code"]), "MESSAGE": "" if outcome == "exited" else record["message"]}
