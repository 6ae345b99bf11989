"""`governor set`."""

from __future__ import annotations

import argparse

from governor._operator.state_folders.readings import Status
from governor._policy.hosts import are_same_entry, checked_hosts
from governor._policy.limits import CHANGEABLE
from governor._text.names import quoted
from governor.cli import command_flags, flags, selection, tables
from governor.cli.reach import Reach, Target
from governor.errors import SandboxPolicyError


def add_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    selection.add_targets(parser)
    command_flags.add_limit_flags(parser, CHANGEABLE)
    add = parser.add_argument_group("network", "Each takes entries as `governor run --allow-host` does.").add_argument
    add("--allow-host", action="append", default=[], metavar="NAME[:PORT],...", help="add these to allow_hosts")
    add("--deny-host", action="append", default=[], metavar="NAME[:PORT],...", help="take these out of allow_hosts")


def run(args: argparse.Namespace) -> int:
    changes = command_flags.limits_from(args)
    added = checked_hosts(tuple(flags.words_in(args.allow_host)))
    removed = checked_hosts(tuple(flags.words_in(args.deny_host)))
    if not (changes or added or removed):
        raise SandboxPolicyError(
            "Say what to change, such as --memory 1G or --allow-host NAME. `governor set --help` lists the limits."
        )

    def change(live: Target) -> Status:
        hosts = {"allow_hosts": _changed_hosts(live.ask("status"), added, removed)} if added or removed else {}
        live.ask("update", changes | hosts)
        try:
            status: Status = live.status | live.ask("status")
        except ProcessLookupError:  # The new limit may have ended the run.
            status = live.status | hosts | {"state": "ended", "limits": live.status["limits"] | changes}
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
        if added or removed:
            tables.print_line(
                f"{selection.named(status)}: allow_hosts is {', '.join(status['allow_hosts']) or 'empty'}"
            )
    return 0 if all_well else 1


def _changed_hosts(status: Status, added: tuple[str, ...], removed: tuple[str, ...]) -> tuple[str, ...]:
    hosts: list[str] = status["allow_hosts"]
    for entry in removed:
        if not any(are_same_entry(entry, host) for host in hosts):
            raise SandboxPolicyError(
                f"--deny-host takes an entry out of allow_hosts, and {quoted(entry)} is not one. "
                f"The entries are: {', '.join(hosts) or 'none'}."
            )
        hosts = [host for host in hosts if not are_same_entry(entry, host)]
    for entry in added:
        if not any(are_same_entry(entry, host) for host in hosts):
            hosts.append(entry)
    return tuple(hosts)
