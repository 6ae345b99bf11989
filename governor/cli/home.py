"""`governor home`."""

from __future__ import annotations

import argparse

from governor._policy.quantities import format_size
from governor._store import homes
from governor.cli import complain, tables
from governor.errors import EXPECTED

_TITLES = ("HOME", "LAST USED", "SIZE")


def add_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    actions.add_parser("list", help="list the lasting homes").add_argument("--json", action="store_true")
    remove = actions.add_parser("rm", help="remove homes, with the logins and conversations in them")
    remove.add_argument("names", nargs="+", metavar="NAME")


def run(args: argparse.Namespace) -> int:
    if args.action == "list":
        _print_list(args.json)
        return 0
    status = 0
    for name in args.names:
        try:
            homes.remove(name)
        except EXPECTED as error:
            complain(error)
            status = 1
    return status


def _print_list(as_json: bool) -> None:
    listed = homes.listed()
    if as_json:
        tables.print_json([home._asdict() for home in listed])
    elif listed:
        tables.print_table(_TITLES, [[home.name, _last_use(home), format_size(home.size_bytes)] for home in listed])
    else:
        tables.print_line("There is no lasting home. A run with --home NAME makes one.")


def _last_use(home: homes.Home) -> str:
    return "in use" if home.in_use else tables.local_time(home.used_at)
