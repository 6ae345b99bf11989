"""What a person sees of a batch: progress while it runs, and tables at its end."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from governor._policy.quantities import format_size, format_time
from governor.batch.summary import NOT_STARTED, PERCENTILES, Summary

_LOG_EVERY_S = 30.0
_ROWS: dict[str, tuple[str, Callable[[float], str]]] = {
    "duration_s": ("wall time", format_time),
    "cpu_s": ("CPU time", format_time),
    "memory_peak_bytes": ("peak memory", format_size),
    "tasks_peak": ("peak tasks", "{:,.0f}".format),
    "write_bytes": ("written", format_size),
}


@contextmanager
def progress(summary: Summary, total: int) -> Iterator[Callable[[], None]]:
    """Gives a function to call after each result. A terminal gets a bar, and a log a line now and then."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield _line_writer(summary, total)
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

    columns = (BarColumn(), MofNCompleteColumn(), "{task.fields[ok]} ok", TimeElapsedColumn(), TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=4, redirect_stdout=False) as bar:
        task = bar.add_task("", total=total, completed=summary.count, ok=summary.ok)
        yield lambda: bar.update(task, completed=summary.count, ok=summary.ok)


def _line_writer(summary: Summary, total: int) -> Callable[[], None]:
    written_at = time.monotonic()

    def write() -> None:
        nonlocal written_at
        if time.monotonic() - written_at >= _LOG_EVERY_S:
            written_at = time.monotonic()
            try:
                print(f"governor: {summary.count:,} of {total:,} jobs done, {summary.ok:,} ok", file=sys.stderr)
            except OSError:
                pass  # A log that nobody reads any more is no reason to stop the batch.

    return write


def tables(summary: dict[str, Any]) -> str:
    total, ok = summary["jobs"], summary["ok"]
    counts = {"exited 0": ok, "exited non-zero": summary["outcomes"].get("exited", 0) - ok} | summary["outcomes"]
    outcomes = [["outcome", "jobs", "share"]]
    for name, count in counts.items():
        if name != "exited" and count:
            outcomes.append(["could not start" if name == NOT_STARTED else name, f"{count:,}", f"{count / total:.1%}"])
    outcomes.append(["all", f"{total:,}", ""])
    usage = [["per job", "known for", *PERCENTILES]]
    for name, (label, show) in _ROWS.items():
        if spread := summary["usage"][name]:
            usage.append([label, f"{spread['jobs']:,}", *(show(spread[rank]) for rank in PERCENTILES)])
    parts = [_aligned(outcomes)]
    if len(usage) > 1:
        parts.append(_aligned(usage))
    if summary["retried"]:
        parts.append(f"{summary['retried']:,} of the jobs took more than one attempt.")
    return "\n\n".join(parts)


def _aligned(rows: list[list[str]]) -> str:
    first, *rest = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], rest)]).rstrip() for row in rows)
