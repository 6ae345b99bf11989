"""`governor kill`, `pause` and `resume`."""

from __future__ import annotations

import argparse

from governor.cli import selection, tables
from governor.cli.reach import Reach, Target

_DONE = {"kill": "stopped", "pause": "paused", "resume": "resumed"}
_CLEAN_UP_S = 60


def add_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    selection.add_targets(parser)
    if command == "kill":
        parser.add_argument("--now", action="store_true", help="SIGKILL at once, without SIGTERM and the grace")


def run(args: argparse.Namespace) -> int:
    def ask(live: Target) -> None:
        if args.command == "kill" and live.status["state"] == "lost":
            live.folder.sweep()
        elif args.command == "kill":
            timeout_s = live.status["limits"].get("grace_seconds", 0) + _CLEAN_UP_S
            live.ask("kill" if args.now else "terminate", "an operator (governor kill)", timeout_s)
        else:
            live.ask(args.command)

    with Reach(args) as reach:
        done, all_well = selection.ask_each(selection.targets(reach, args), ask)
    all_well &= selection.is_whole(reach, args)
    if args.json:
        keys = ("run_id", "agent", "pool", *["user"] * args.all_users)
        tables.print_json([{key: live.status[key] for key in keys} for live, _ in done])
    else:
        for live, _ in done:
            tables.print_line(f"{_DONE[args.command]} {selection.named(live.status)}")
    return 0 if all_well else 1
