"""`governor ps`."""

from __future__ import annotations

import argparse

from governor._service.readings import Status, run_readings
from governor._state.live import live_runs
from governor.cli import selection, tables

TITLES = ("RUN", "AGENT", "POOL", "STATE", *tables.TITLES.values(), "BACKEND", "COMMAND")
SPARE = ("BACKEND", "WRITTEN", "COMMAND", "CPU TIME", "POOL", "TIME", "TASKS")
_STATE_STYLES = {"paused": "cyan", "ending": "yellow", "unknown": "red"}


def add_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    selection.add_filters(parser)


def run(args: argparse.Namespace) -> int:
    runs = [live.status for live in live_runs() if selection.passes_filters(live.status, args)]
    if args.json:
        tables.print_json(runs)
    elif runs:
        tables.print_table(TITLES, [row(status) for status in runs], SPARE)
    else:
        print("No live runs.", selection.where_looked())
    return 0


def row(status: Status) -> list[tables.Cell]:
    return [
        status["run_id"],
        status["agent"],
        status["pool"] or tables.UNKNOWN,
        (status["state"], _STATE_STYLES.get(status["state"], "")),
        *(tables.use_cell(limit, reading) for limit, reading in run_readings(status).items()),
        status["backend"],
        status["command"] or tables.UNKNOWN,
    ]
