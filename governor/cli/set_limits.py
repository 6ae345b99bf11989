"""`governor set`."""

from __future__ import annotations

import argparse

from governor._operator.state_folders.readings import Status
from governor._policy.limits import CHANGEABLE
from governor.cli import flags, selection, tables
from governor.cli.reach import Reach, Target
from governor.errors import SandboxPolicyError


def add_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    selection.add_targets(parser)
    flags.add_limit_flags(parser, CHANGEABLE)


def run(args: argparse.Namespace) -> int:
    changes = flags.limits_from(args)
    if not changes:
        raise SandboxPolicyError("Say what to change, such as --memory 1G. `governor set --help` lists the limits.")

    def change(live: Target) -> Status:
        live.ask("update", changes)
        try:
            status: Status = live.status | live.ask("status")
        except ProcessLookupError:  # The new limit may have ended the run.
            status = live.status | {"state": "ended", "limits": live.status["limits"] | changes}
        return status

    with Reach(args) as reach:
        done, all_well = selection.ask_each(selection.targets(reach, args), change)
    all_well &= selection.is_whole(reach, args)
    if args.json:
        tables.print_json([status for _, status in done])
        return 0 if all_well else 1
    for live, status in done:
        for field in changes:
            old, new = (tables.limit_text(field, run["limits"].get(field)) for run in (live.status, status))
            unenforced = changes[field] is not None and status.get("enforced", {}).get(field) == "none"
            note = " (this backend can't enforce it)" if unenforced else ""
            tables.print_line(f"{selection.named(status)}: {field} {old} -> {new}{note}")
    return 0 if all_well else 1
