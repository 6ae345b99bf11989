"""`governor snapshot`, `restore`, `snapshots` and `prune`."""

from __future__ import annotations

import argparse

from governor._changes.pruning import prune
from governor._engine.sweeping import sweep_engines
from governor._policy.quantities import format_size, parse_time
from governor._state.location import store_dir
from governor._store.store import Store
from governor._sweep import sweep
from governor._text.warnings import redirect
from governor.cli import complain, tables
from governor.cli.work_ids import sandbox_named
from governor.snapshot import Snapshot

_TITLES = ("SNAPSHOT", "NAME", "MADE", "AGENT", "SIZE", "FOLDERS")
_KEYS = ("id", "name", "created_at", "agent", "size_bytes", "bind_cow")


def add_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    add = parser.add_argument
    if command in ("snapshot", "restore"):
        add("id", metavar="ID", help="a live id, a prefix that no other has, or last")
    if command == "snapshot":
        add("--name", help="a name to find it by, which also keeps `governor prune` from removing it")
    elif command == "restore":
        add("snapshot", metavar="SNAPSHOT", help="its name or its id")
    elif command == "snapshots":
        add("--json", action="store_true", help="print JSON")
    else:
        add("--older-than", metavar="TIME", help="also remove the snapshots of this age, such as 7d, that have no name")


def run(args: argparse.Namespace) -> int:
    redirect(complain)
    if args.command == "snapshots":
        _print_list(Snapshot.list(), args.json)
    elif args.command == "prune":
        age_s = None if args.older_than is None else parse_time(args.older_than)
        sweep()
        sweep_engines()
        removed, size_bytes = prune(Store(store_dir()), age_s)
        print(f"Removed {tables.counted(len(removed), 'snapshot')}, and {format_size(size_bytes)} of files.")
        _name_damage()
    elif args.command == "snapshot":
        print(sandbox_named(args.id).snapshot(args.name).id)
    else:
        sandbox_named(args.id).restore(args.snapshot)
    return 0


def _name_damage() -> None:
    for message in Store(store_dir()).damage():
        complain(message)


def _print_list(snapshots: list[Snapshot], as_json: bool) -> None:
    rows = [
        [
            *(one.id, one.name or tables.UNKNOWN, tables.local_time(one.created_at, "%m-%d %H:%M:%S")),
            *(one.agent, format_size(one.size_bytes), ", ".join(one.bind_cow) or tables.UNKNOWN),
        ]
        for one in snapshots
    ]
    if as_json:
        tables.print_json([{key: getattr(one, key) for key in _KEYS} for one in snapshots])
    elif rows:
        tables.print_table(_TITLES, rows, spare=("AGENT", "FOLDERS"))
    else:
        tables.print_line(f"There is no snapshot in {store_dir()}.")
