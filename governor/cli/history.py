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

from governor._service.readings import run_readings
from governor._state.history import Reader, Record
from governor._values.quantities import parse_time
from governor.cli import complain, selection, sizing, tables
from governor.errors import SandboxPolicyError
from governor.result import Outcome

_NOT_STARTED = "not_started"
_OUTCOMES = (*(outcome.value for outcome in Outcome), _NOT_STARTED)
_ROWS = 20
_AGENTS = 10
_TITLES = ("RUN", "STARTED", "AGENT", "POOL", "OUTCOME", "EXIT", "TIME", "CPU TIME", "MEMORY", "MESSAGE")
_SPARE = ("POOL", "MESSAGE", "CPU TIME", "EXIT", "MEMORY", "TIME")


def add_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    selection.add_filters(parser)
    add = parser.add_argument
    add("--outcome", action="append", default=[], metavar="A,B", help=f"only these, of: {', '.join(_OUTCOMES)}")
    add("--since", metavar="WHEN", help="only runs that ended after this: an age such as 2h, or a date and time")
    add("--until", metavar="WHEN", help="only runs that started before this")
    add("-n", "--last", type=int, metavar="N", help=f"only the latest N (default: a table lists {_ROWS}, JSON all)")
    add("--summary", action="store_true", help="each agent's median, 95th percentile and most, beside its limits")


def run(args: argparse.Namespace) -> int:
    if args.last is not None and not 1 <= args.last < 1 << 31:
        raise SandboxPolicyError(f"--last takes a count from 1, not {args.last}.")
    reader = Reader()
    records: Iterable[Record] = _matching(reader, args)
    if args.last is not None:
        records = deque(records, args.last)
    if args.json and not args.summary:
        _stream_json(records)
    else:
        _print_report(records, args)
    if reader.damaged:
        complain(f"skipped {tables.counted(reader.damaged, 'line')} of the history: damaged, or of a later version.")
    return 0


def _matching(reader: Reader, args: argparse.Namespace) -> Iterator[Record]:
    outcomes = {_outcome(word) for words in args.outcome for word in words.split(",")}
    since = -math.inf if args.since is None else _moment("--since", args.since)
    until = math.inf if args.until is None else _moment("--until", args.until)
    if since > until:
        raise SandboxPolicyError(f"--since {args.since} is later than --until {args.until}. Swap them.")
    return (
        record
        for record in reader
        if selection.passes_filters(record, args)
        and (not outcomes or _outcome_of(record) in outcomes)
        and since - (record["duration_s"] if record["kind"] == "run" else 0) <= record["started_at"] <= until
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
    """Seconds since the epoch. A bare number could be an age, a year or an epoch time, so it is refused."""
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
    """One array, a record a line, without holding the history in memory."""
    opening = "["
    for record in records:
        print(opening, json.dumps(record | {"outcome": record.get("outcome")}), sep="\n", end="")
        opening = ","
    print("[]" if opening == "[" else "\n]")


def _print_report(records: Iterable[Record], args: argparse.Namespace) -> None:
    latest: deque[Record] = deque(maxlen=args.last or _ROWS)
    sizes, count = sizing.Sizing(), 0
    for record in records:
        count += 1
        latest.append(record)
        if record["kind"] == "run":
            sizes.add(record)
    summaries = sizes.summaries()
    if args.json:
        tables.print_json(summaries)
    elif not (summaries if args.summary else latest):
        tables.print_line(f"No past run matches. {selection.where_looked()}")
    elif args.summary:
        for index, summary in enumerate(summaries):
            print(end="\n" if index else "")
            sizing.print_fully(summary)
    else:
        tables.print_table(_TITLES, [_row(record) for record in latest], _SPARE)
        if count > len(latest):
            print(f"The latest {len(latest)} of {count:,}; -n lists more.")
        if summaries:
            whose = f"the {_AGENTS} busiest of {len(summaries):,} agents" if len(summaries) > _AGENTS else "each agent"
            print(f"\nThe most that a run of {whose} used / its last limit (--summary has more):")
            sizing.print_briefly(summaries[:_AGENTS])


def _row(record: Record) -> list[tables.Cell]:
    outcome = _outcome_of(record)
    cells: list[tables.Cell] = [
        record["run_id"],
        tables.local_time(record["started_at"], "%m-%d %H:%M:%S"),
        record["agent"],
        record["pool"] or tables.UNKNOWN,
        (outcome, "" if outcome == "exited" else "yellow" if outcome == "cancelled" else "red"),
    ]
    if outcome == _NOT_STARTED:
        return [*cells, *[tables.UNKNOWN] * 4, record["error"]]
    readings = run_readings(record)
    figures = [tables.figure(limit, readings[limit].used) for limit in ("wall_time", "cpu_time", "memory")]
    return [*cells, str(record["exit_code"]), *figures, "" if outcome == "exited" else record["message"]]
