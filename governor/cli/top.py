"""`governor top`."""

from __future__ import annotations

import argparse
import os
import select
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from governor._service.readings import Status, pool_readings, run_readings
from governor._state import pools
from governor._state.live import live_runs
from governor._values.quantities import format_size, parse_time
from governor.cli import ps, selection, tables
from governor.errors import SandboxPolicyError

if TYPE_CHECKING:
    from rich.console import RenderableType

_ORDERS: dict[str, Callable[[Status], float]] = {
    "cpu": lambda run: run["cpu_cores_used"] or 0,
    "memory": lambda run: run.get("memory_bytes") or 0,
    "limit": lambda run: max(reading.ratio or 0 for reading in run_readings(run).values()),
}
_CORES_AT = ps.TITLES.index("MEMORY")
_TITLES = (*ps.TITLES[:_CORES_AT], "CORES", *ps.TITLES[_CORES_AT:])
_POOL_TITLES = ("POOL", "RUNS", "MEMORY", "TASKS")
_MOST_POOLS_ON_SCREEN = 5


def add_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    selection.add_filters(parser)
    add = parser.add_argument
    add("--sort", choices=_ORDERS, default="cpu", help="`limit` puts the run that is nearest to a limit first")
    add("--interval", default="1s", metavar="TIME", help="between samples (default: %(default)s)")
    add("--once", action="store_true", help="print one sample, as on a pipe or with --json")


def run(args: argparse.Namespace) -> int:
    interval_s = parse_time(args.interval)
    if not 0.05 <= interval_s <= 3600:
        raise SandboxPolicyError(f"--interval must be from 50ms to 1h, not {args.interval}.")
    samples = _samples(args)
    if not (args.once or args.json) and sys.stdout.isatty():
        _watch(samples, interval_s, args)
        return 0
    if next(samples):
        time.sleep(interval_s)  # a rate takes two samples
    runs = next(samples)
    if args.json:
        tables.print_json(runs)
        return 0
    print(_headline(runs))
    for titles, rows in ((_POOL_TITLES, _pool_rows(runs, args)), (_TITLES, [_row(status) for status in runs])):
        if rows:
            print()
            tables.print_table(titles, rows, ps.SPARE if titles is _TITLES else ())
    return 0


def _samples(args: argparse.Namespace) -> Iterator[list[Status]]:
    """The live runs, again and again, each with the cores that it has used since the last time."""
    before: dict[str, float | None] = {}
    before_at = 0.0
    while True:
        now = time.monotonic()
        runs = [live.status for live in live_runs() if selection.passes_filters(live.status, args)]
        cpu_s = {status["run_id"]: status.get("usage", {}).get("cpu_s") for status in runs}
        for status in runs:
            old, new = before.get(status["run_id"]), cpu_s[status["run_id"]]
            status["cpu_cores_used"] = None if old is None or new is None else max(0, new - old) / (now - before_at)
        before, before_at = cpu_s, now
        yield sorted(runs, key=_ORDERS[args.sort], reverse=True)


def _watch(samples: Iterator[list[Status]], interval_s: float, args: argparse.Namespace) -> None:
    from rich.console import Group
    from rich.live import Live
    from rich.text import Text

    terminal = tables.console()
    with _keyboard() as keys, Live(console=terminal, screen=True, auto_refresh=False) as screen:
        for runs in samples:
            parts: list[RenderableType] = [Text(f"{_headline(runs)}   q quits", no_wrap=True), ""]
            if pool_rows := _pool_rows(runs, args)[:_MOST_POOLS_ON_SCREEN]:
                parts += [tables.table(_POOL_TITLES, pool_rows, terminal.width), ""]
            rows = [_row(status) for status in runs[: terminal.height]]
            screen.update(Group(*parts, tables.table(_TITLES, rows, terminal.width, ps.SPARE)), refresh=True)
            if select.select(keys, [], [], interval_s)[0] and os.read(keys[0], 1) in (b"q", b"Q", b""):
                return


@contextmanager
def _keyboard() -> Iterator[list[int]]:
    """The descriptor on which single keys arrive, if there is one."""
    if not os.isatty(0):
        yield []
        return
    settings = termios.tcgetattr(0)
    try:
        tty.setcbreak(0)
        yield [0]
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, settings)


def _headline(runs: list[Status]) -> str:
    cores, memory_bytes = (sum(map(_ORDERS[name], runs)) for name in ("cpu", "memory"))
    count = tables.counted(len(runs), "live run")
    return f"{time.strftime('%H:%M:%S')}   {count}   {cores:.2f} cores   {format_size(memory_bytes)}"


def _row(status: Status) -> list[tables.Cell]:
    used, limit = status["cpu_cores_used"], status["limits"].get("cpu_cores")
    cells = ps.row(status)
    cells.insert(_CORES_AT, (tables.UNKNOWN if used is None else f"{used:.2f}") + (f" / {limit:g}" if limit else ""))
    return cells


def _pool_rows(runs: list[Status], args: argparse.Namespace) -> list[list[tables.Cell]]:
    """None for one agent, whose runs are not all of a pool's."""
    rows: list[list[tables.Cell]] = []
    for ceiling, places in sorted(pools.listed(), key=lambda pool: pool[0]["name"]):
        if selection.passes_filters({"agent": None, "pool": ceiling["name"]}, args):
            cells = [tables.use_cell(*use) for use in pool_readings(ceiling, places, runs).items()]
            rows.append([ceiling["name"], str(sum(status["pool"] == ceiling["name"] for status in runs)), *cells])
    return rows
