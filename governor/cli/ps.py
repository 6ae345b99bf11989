"""`governor ps`."""

from __future__ import annotations

import argparse
import time

from governor._operator.state_folders.readings import Reading, Status, is_sandbox, run_readings
from governor.cli import selection, tables
from governor.cli.reach import Reach

TITLES = (
    *("RUN", "USER", "AGENT", "POOL", "STATE", "CORES", "RESERVED", "LENT"),
    *(*tables.TITLES.values(), "BACKEND", "COMMAND"),
)
SPARE = (
    *("BACKEND", "WRITTEN", "CPU TIME", "TIME /", "TASKS /", "CORES /", "RESERVED", "LENT"),
    *("POOL", "TASKS", "TIME", "COMMAND"),
)
_STATE_STYLES = {"paused": "cyan", "unknown": "red", "lost": "red"}
_STATE_STYLES |= dict.fromkeys(("ending", "waiting", "held"), "yellow")
_BRANCH = "\\_ "
_MOST_BACKGROUND = 5


def add_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    selection.add_filters(parser)


def run(args: argparse.Namespace) -> int:
    with Reach(args) as reach:
        runs = [target.status for target in reach.present()[0] if selection.passes_filters(target.status, args)]
    if args.json:
        tables.print_json(runs)
    elif runs:
        tables.print_rows([row for status in selection.grouped(runs) for row in rows(status)], TITLES, SPARE)
    else:
        print("No live runs.", reach.where())
    return 0


def rows(entry: Status) -> list[tables.Row]:
    """Return the rows for a run or a sandbox.

    A sandbox's row is followed by those of its commands and background processes, and its figures include theirs.
    """
    return [_row(entry), *inner_rows(entry, _BRANCH, _MOST_BACKGROUND)]


def inner_rows(sandbox: Status, branch: str = "", most_background: int | None = None) -> list[tables.Row]:
    found = [
        _row(command) | {"COMMAND": branch + (command["command"] or tables.UNKNOWN)}
        for command in sandbox.get("commands", ())
    ]
    background = sorted(sandbox.get("background", ()), key=lambda process: -(process["memory_bytes"] or 0))
    shown = background[:most_background]
    common = _whose(sandbox) | {"STATE": "background"}
    for process in shown:
        memory = tables.use_cell("memory", Reading(process["memory_bytes"], None))
        name = f"{branch}pid {process['pid']} {process['name']}"
        state: tables.Row = {"STATE": ("held", _STATE_STYLES["held"])} if process.get("is_held") else {}
        found.append(common | state | {"RUN": process["run_id"], "MEMORY": memory, "COMMAND": name})
    if len(background) > len(shown):
        found.append(common | {"COMMAND": f"{branch}{len(background) - len(shown)} more"})
    return found


def _row(status: Status) -> tables.Row:
    state = status["state"]
    cells = _whose(status) | {
        "RUN": status["run_id"] or tables.UNKNOWN,
        "STATE": (state, _STATE_STYLES.get(state, "")),
        "BACKEND": status["backend"] or tables.UNKNOWN,
        "COMMAND": status["command"] or tables.UNKNOWN,
    }
    cells |= {tables.TITLES[limit]: tables.use_cell(limit, use) for limit, use in run_readings(status).items()}
    if "cpu_cores_used" in status:
        used, limit = status["cpu_cores_used"], status["limits"].get("cpu_cores")
        cells["CORES"] = (tables.UNKNOWN if used is None else f"{used:.2f}") + (f" / {limit:g}" if limit else "")
    if (reserved_bytes := status.get("memory_reserved_bytes")) and reserved_bytes != status["limits"].get(
        "memory_bytes"
    ):
        cells["RESERVED"] = tables.figure("memory", reserved_bytes)
        cells["LENT"] = tables.figure("memory", status.get("memory_lent_bytes"))
    if state == "held" and status.get("held_for_s") is not None:
        cells["STATE"] = (f"held {tables.age(status['held_for_s'])}", _STATE_STYLES[state])
    if state == "waiting":
        cells["POOL"] = (status["pool"] or tables.UNKNOWN, _STATE_STYLES[state])
        cells["STATE"] = (f"waiting {tables.age(time.time() - status['waiting_since'])}", _STATE_STYLES[state])
    elif is_sandbox(status):
        cells["COMMAND"] = "(sandbox)"
        if state == "running" and status.get("idle_s") is not None:
            cells["STATE"] = f"idle {tables.age(status['idle_s'])}"
    return cells


def _whose(status: Status) -> tables.Row:
    return tables.user_cell(status) | {key.upper(): status[key] or tables.UNKNOWN for key in ("agent", "pool")}
