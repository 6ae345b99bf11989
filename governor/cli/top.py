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
from typing import TYPE_CHECKING, NamedTuple

from governor._operator.state_folders.readings import (
    Status,
    count_held,
    is_sandbox,
    longest_hold_s,
    run_readings,
    with_commands,
)
from governor._policy.quantities import format_size, parse_time
from governor.cli import ps, selection, tables
from governor.cli.reach import PoolUse, Reach
from governor.errors import SandboxPolicyError

if TYPE_CHECKING:
    from rich.console import RenderableType

_ORDERS: dict[str, Callable[[Status], float]] = {
    "cpu": lambda run: run["cpu_cores_used"] or 0,
    "memory": lambda run: run.get("memory_bytes") or 0,
    "limit": lambda run: max(use.ratio or 0 for one in with_commands([run]) for use in run_readings(one).values()),
}
_POOL_TITLES = ("USER", "POOL", "RUNS", "MEMORY", "RESERVED", "LENT", "TASKS", "HELD", "QUEUE")
_POOL_SPARE = ("TASKS /", "TASKS", "LENT", "RESERVED")
_MOST_POOLS_ON_SCREEN = 5


class _Sample(NamedTuple):
    runs: list[Status]
    pool_rows: list[tables.Row]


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
    with Reach(args) as reach:
        samples = _samples(reach, args)
        if not (args.once or args.json) and sys.stdout.isatty():
            _watch(reach, samples, interval_s)
            return 0
        if next(samples).runs:
            time.sleep(interval_s)  # A rate takes two samples.
        runs, pool_rows = next(samples)
    if args.json:
        tables.print_json(runs)
        return 0
    print(_headline(runs))
    rows = [row for status in runs for row in ps.rows(status)]
    for table in ((pool_rows, _POOL_TITLES, _POOL_SPARE), (rows, ps.TITLES, ps.SPARE)):
        if table[0]:
            print()
            tables.print_rows(*table)
    return 0


def _samples(reach: Reach, args: argparse.Namespace) -> Iterator[_Sample]:
    """Yield samples of the live runs for ever. Each run has the cores that it has used since the previous sample."""
    before: dict[str, float | None] = {}
    before_at = 0.0
    while True:
        now = time.monotonic()
        targets, pools = reach.present(with_pools=True)
        runs = [target.status for target in targets if selection.passes_filters(target.status, args)]
        cpu_s = {status["run_id"]: status.get("usage", {}).get("cpu_s") for status in with_commands(runs)}
        for status in with_commands(runs):
            old, new = before.get(status["run_id"]), cpu_s[status["run_id"]]
            status["cpu_cores_used"] = None if old is None or new is None else max(0, new - old) / (now - before_at)
        before, before_at = cpu_s, now
        # With --agent no pool is shown, because a pool's figures include other agents' runs.
        pool_rows = [
            _pool_row(
                pool, [status for status, folder in targets if (folder, status["pool"]) == (pool.folder, pool.name)]
            )
            for pool in pools
            if selection.passes_filters({"agent": None, "pool": pool.name}, args)
        ]
        yield _Sample(sorted(runs, key=_ORDERS[args.sort], reverse=True), pool_rows)


def _watch(reach: Reach, samples: Iterator[_Sample], interval_s: float) -> None:
    from rich.console import Group
    from rich.live import Live
    from rich.text import Text

    terminal = tables.console()
    reach.complain = lambda trouble: None  # Troubles are drawn on the screen instead.
    with _keyboard() as keys, Live(console=terminal, screen=True, auto_refresh=False) as screen:
        for runs, pool_rows in samples:
            parts: list[RenderableType] = [Text(f"{_headline(runs)}   q quits", no_wrap=True)]
            parts += [*(Text(trouble, "red", no_wrap=True) for trouble in reach.troubles[:3]), ""]
            if pool_rows:
                parts += [
                    tables.table(pool_rows[:_MOST_POOLS_ON_SCREEN], _POOL_TITLES, terminal.width, _POOL_SPARE),
                    "",
                ]
            rows = [row for status in runs[: terminal.height] for row in ps.rows(status)][: terminal.height]
            titles = [title for title in ps.TITLES if title != "USER" or reach.all_users]
            screen.update(Group(*parts, tables.table(rows, titles, terminal.width, ps.SPARE)), refresh=True)
            if select.select(keys, [], [], interval_s)[0] and os.read(keys[0], 1) in (b"q", b"Q", b""):
                return
            reach.troubles.clear()
            reach.look_for_folders()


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
    states = [status["state"] for status in with_commands(runs) if not is_sandbox(status)]
    counts = [tables.counted(len(states) - states.count("waiting") - states.count("lost"), "live run")]
    if sandboxes := sum(map(is_sandbox, runs)):
        counts.append(f"{sandboxes:,} sandbox{'' if sandboxes == 1 else 'es'}")
    counts += [f"{states.count(state):,} {state}" for state in ("held", "waiting", "lost") if state in states]
    return f"{time.strftime('%H:%M:%S')}   {', '.join(counts)}   {cores:.2f} cores   {format_size(memory_bytes)}"


def _pool_row(pool: PoolUse, members: list[Status]) -> tables.Row:
    since = [status["waiting_since"] for status in members if status["state"] == "waiting"]
    cells = tables.user_cell({"user": pool.user}) | {"POOL": pool.name, "RUNS": str(len(members) - len(since))}
    cells |= {tables.TITLES[limit]: tables.use_cell(limit, pool.readings[limit]) for limit in ("memory", "pids")}
    if pool.readings["memory"].limit:
        cells |= {name.upper(): tables.figure("memory", pool.readings[name].used) for name in ("reserved", "lent")}
    if held := sum(map(count_held, members)):
        cells["HELD"] = tables.held_cell(held, longest_hold_s(members))
    queue = ["drained"] * pool.is_drained
    if since:
        queue.append(f"{len(since):,} for up to {tables.age(time.time() - min(since))}")
    return cells | ({"QUEUE": (", ".join(queue), "yellow")} if queue else {})
