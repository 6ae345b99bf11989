"""`governor pool`."""

from __future__ import annotations

import argparse
import time
from difflib import get_close_matches
from typing import Any

from governor._limits.pool_ceiling import put_ceiling
from governor._operator.state_folders.readings import Reading, count_held, longest_hold_s, pool_readings
from governor._policy.limits import CGROUP_LIMITS, checked_number
from governor._policy.quantities import format_time
from governor._pool import accounts, membership, queue_files, steering
from governor._state import live
from governor.cli import command_flags, tables
from governor.config import load_config
from governor.errors import SandboxPolicyError
from governor.pool import settings_of

Row = dict[str, Any]

_CEILING = tuple(field for field in CGROUP_LIMITS if field != "swap_bytes")
_FIELDS = (*_CEILING, "max_running")
_TITLES = (
    "POOL",
    "STATE",
    "RUNNING",
    "WAITING",
    "LONGEST",
    "HELD",
    "MEMORY",
    "RESERVED",
    "LENT",
    "TASKS",
    "CPUS",
    "QUEUE",
)
_SPARE = ("QUEUE", "CPUS", "TASKS", "LONGEST", "LENT", "RESERVED", "HELD")
_ACTIONS = {
    "list": "list the pools that are in use, drained or in the config file",
    "set": "change the limits of a pool that is in use, until it is removed",
    "drain": "let running work end, and have new work wait",
    "open": "admit work to a drained pool again",
}


def add_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    parser.set_defaults(action="list", json=False, config=None)
    actions = parser.add_subparsers(dest="action", metavar="ACTION")
    parsers = {name: actions.add_parser(name, help=text, allow_abbrev=False) for name, text in _ACTIONS.items()}
    for each in (parser, *parsers.values()):
        # With SUPPRESS, the action's parser doesn't overwrite a flag that was given before the action.
        each.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="print JSON")
        each.add_argument("--config", metavar="FILE", default=argparse.SUPPRESS, help="a TOML file of pools")
    for name in ("set", "drain", "open"):
        parsers[name].add_argument("name", metavar="NAME")
    command_flags.add_limit_flags(parsers["set"], _CEILING)
    parsers["set"].add_argument("--max-running", metavar="N", help="runs at once, over all processes; or `none`")


def run(args: argparse.Namespace) -> int:
    if args.action in (None, "list"):
        _print_list(_rows(args.config), args.json)
        return 0
    rows = _rows(args.config, for_name=args.name)
    if args.name not in rows:
        near = get_close_matches(args.name, rows, n=1)
        hint = f"Did you mean {near[0]!r}?" if near else "`governor pool` lists those that are."
        raise SandboxPolicyError(f"No pool {args.name!r:.80} is in use, drained or in the config file. {hint}")
    lines = (_set if args.action == "set" else _drain_or_open)(rows[args.name], args)
    if args.json:
        tables.print_json([row for name, row in _rows(args.config, for_name=args.name).items() if name == args.name])
    else:
        for line in lines:
            tables.print_line(f"pool {args.name!r}: {line}")
    return 0


def _set(row: Row, args: argparse.Namespace) -> list[str]:
    changes = command_flags.limits_from(args)
    if args.max_running is not None:
        changes["max_running"] = _max_running(args.max_running)
    if not changes:
        raise SandboxPolicyError("Say what to change, such as --max-running 4. `governor pool set --help` lists all.")
    if not row["in_use"]:
        raise SandboxPolicyError(
            f"Pool {args.name!r} is not in use, and a change lasts only while it is. Edit the config file instead."
        )
    unenforced: list[dict[str, str]] = []
    membership.change(
        args.name, changes, lambda pool_cgroup, ceiling: unenforced.append(put_ceiling(pool_cgroup, ceiling))
    )
    lines = []
    for field, value in changes.items():
        line = f"{field} {tables.limit_text(field, row['limits'][field])} -> {tables.limit_text(field, value)}"
        if why := next((whys[field] for whys in unenforced if field in whys), None):
            line += f" (not enforced: {why})"
        elif field in ("nproc", "cpu_cores") and value is not None and not unenforced:
            line += " (the pool has no cgroup now, so the kernel does not hold this)"
        lines.append(line)
    return lines


def _max_running(text: str) -> int | None:
    if text.strip().lower() in ("none", "unlimited"):
        return None
    if not text.isascii() or not text.isdigit() or len(text) > 10 or not int(text):
        raise SandboxPolicyError(
            f"--max-running takes a whole number from 1, or `none`, not {text!r:.80}. "
            "To admit nothing, use `governor pool drain`."
        )
    return int(checked_number("--max-running", int(text), 1, 10**9, whole=True))


def _drain_or_open(row: Row, args: argparse.Namespace) -> list[str]:
    steering.set_drained(args.name, args.action == "drain")
    if args.action == "drain":
        return [f"drained, with {row['running']:,} still running. New work waits until `governor pool open`."]
    return [f"open, with {row['waiting']:,} waiting." if row["drained"] else "it was open already."]


def _rows(config_file: str | None, for_name: str | None = None) -> dict[str, Row]:
    """Return a row for each pool, by name.

    The config file is not read if the pool `for_name` is known without it, so a broken file can't block a change.
    """
    shares, drained = queue_files.described(), steering.drained()
    up = {
        ceiling["name"]: (ceiling, pool_cgroups)
        for ceiling, pool_cgroups in membership.listed()
        if membership.is_up(ceiling["name"])
    }
    in_use = {*up, *(share["pool"] for share in shares)}
    configured = {} if for_name in (*in_use, *drained) else load_config(config_file).pools
    runs = [run.status for run in live.live_runs()] if up else []
    rows = {}
    for name in sorted({*in_use, *drained, *configured}):
        own = [share for share in shares if share["pool"] == name]
        asked = [share["settings"] for share in own] or [settings_of(pool) for pool in [configured.get(name)] if pool]
        ceiling, pool_cgroups = up.get(name, ({}, []))
        changes = membership.changes_in_force(name)
        # Each caller admits runs by its own settings, so the loosest of them tells how full the pool can get.
        settings = max(asked, key=lambda each: each["max_running"] or float("inf"), default={}) | ceiling | changes
        use = pool_readings(settings | {"name": name}, pool_cgroups, runs)
        members = [run for run in runs if run["pool"] == name]
        since = [waiter["waiting_since"] for share in own for waiter in share["waiters"]]
        is_shared = all(each["shared_queue"] for each in asked) if asked else None
        rows[name] = {
            "pool": name,
            "in_use": name in in_use,
            "drained": name in drained,
            "shared_queue": True if changes.get("max_running") else is_shared,
            "running": len(accounts.LedgerReader().of_pool(name)) + sum(share["starting"] for share in own),
            "waiting": len(since),
            "longest_wait_s": max(0.0, time.time() - min(since)) if since else None,
            "held": sum(map(count_held, members)),
            "longest_hold_s": longest_hold_s(members),
            "memory_bytes": use["memory"].used,
            "memory_reserved_bytes": use["reserved"].used,
            "memory_lent_bytes": use["lent"].used,
            "tasks": use["pids"].used,
            "limits": {field: settings.get(field) for field in _FIELDS},
            "changed": sorted(changes),
        }
    return rows


def _print_list(rows: dict[str, Row], as_json: bool) -> None:
    if as_json:
        tables.print_json(list(rows.values()))
    elif rows:
        tables.print_table(_TITLES, [_cells(row) for row in rows.values()], _SPARE)
    else:
        tables.print_line("No pool is in use, drained or in the config file.")


def _cells(row: Row) -> list[tables.Cell]:
    limits = row["limits"]
    state = "changed" if row["changed"] else "open" if row["in_use"] else "idle"
    return [
        row["pool"],
        ("drained", "yellow") if row["drained"] else state,
        f"{row['running']}" + (f" / {limits['max_running']}" if limits["max_running"] else ""),
        str(row["waiting"]),
        tables.UNKNOWN if row["longest_wait_s"] is None else format_time(row["longest_wait_s"]),
        tables.held_cell(row["held"], row["longest_hold_s"]) if row["held"] else "0",
        tables.use_cell("memory", Reading(row["memory_bytes"], limits["memory_bytes"])),
        *(tables.figure("memory", row[f"memory_{name}_bytes"]) for name in ("reserved", "lent")),
        tables.use_cell("pids", Reading(row["tasks"], limits["nproc"])),
        f"{limits['cpu_cores']:g}" if limits["cpu_cores"] else tables.UNKNOWN,
        {True: "shared", False: "per process", None: tables.UNKNOWN}[row["shared_queue"]],
    ]
