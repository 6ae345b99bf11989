"""Which runs an operator means: a prefix of an id, a unit's name, an agent or a pool."""

from __future__ import annotations

import argparse
import re
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

from governor._operator.state_folders.readings import Status, with_commands
from governor._state import live
from governor._text.names import printable, quoted
from governor.cli import complain
from governor.cli.last import live_id
from governor.cli.reach import Reach, Target, add_all_users
from governor.errors import EXPECTED, SandboxPolicyError

_Answer = TypeVar("_Answer")
_AT_ONCE = 200  # Each request takes a thread and a descriptor.
_IDS = ("run_id", "sandbox")
RUN_HELP = "the id of a run, a sandbox or a command in one, a prefix that no other has, a unit's name, or last"


def add_filters(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--agent", metavar="NAME", help="only this agent's runs; GROUP/ means every GROUP/NAME")
    parser.add_argument("--pool", metavar="NAME", help="only the runs in this pool")
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_all_users(parser)


def add_targets(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", nargs="?", metavar="RUN", help=RUN_HELP)
    add_filters(parser)


def passes_filters(run: Status, args: argparse.Namespace) -> bool:
    """Whether a run matches --agent and --pool."""
    agent = run["agent"]
    if agent is not None and (args.agent or "").endswith("/") and _is_named(_group_of(agent), args.agent):
        return _is_named(run["pool"], args.pool)
    return _is_named(agent, args.agent) and _is_named(run["pool"], args.pool)


def _is_named(name: str | None, wanted: str | None) -> bool:
    """A name matches as it is, or escaped as the tables print it."""
    return wanted is None or (name is not None and wanted in (name, printable(name)))


def _group_of(agent: str) -> str | None:
    """Return an agent's name up to and with its first slash. A compose project's containers have that in common."""
    group, slash, _ = agent.partition("/")
    return group + slash if slash else None


def grouped(runs: list[Status]) -> list[Status]:
    """Keep the order, but move the later runs of each group up to its first."""
    groups: dict[str | int, list[Status]] = {}
    for index, run in enumerate(runs):
        groups.setdefault(_group_of(run["agent"] or "") or index, []).append(run)
    return [run for group in groups.values() for run in group]


def start_of_id(word: str) -> str:
    """Return the prefix of an id that the operator gave, alone or within a unit's name or a cgroup's path."""
    start = word.strip().lower()
    if unit := re.search(r"(?:^|/)governor-([0-9a-f]+)(?:\.scope)?(?:/|$)", start):
        return unit[1]
    if not start:  # An empty prefix matches every run, so an unset shell variable could otherwise select the only one.
        raise SandboxPolicyError("The run's id is empty. `governor ps` lists the ids.")
    return start


def with_prefix(prefix: str, runs: Iterable[Status]) -> Status | None:
    """Return the one run whose id has this prefix, or None. If a run is listed twice, the later entry wins."""
    start = start_of_id(prefix)
    found = {(run["run_id"], run.get("user")): run for run in runs if (run["run_id"] or "").startswith(start)}
    if len(found) > 1:
        some = ", ".join(map(named, list(found.values())[-5:])) + (", ..." if len(found) > 5 else "")
        raise SandboxPolicyError(f"{quoted(prefix)} starts the ids of {len(found)} runs: {some}. Give more of the id.")
    return next(iter(found.values()), None)


def check_attachable(run: Status) -> None:
    """Raise unless this is a sandbox or an isolated run, into which a command can reach."""
    if run.get("sandbox") not in (None, run["run_id"]):
        raise SandboxPolicyError(f"{run['run_id']} is a command, not a sandbox. Give {run['sandbox']}, where it runs.")
    if not live.attachable_id(run):
        raise SandboxPolicyError(
            f"The run {run['run_id']} is not isolated, so its files and ports are the host's own. "
            "Start it with --isolate or --cow to give it its own."
        )


def targets(reach: Reach, args: argparse.Namespace) -> list[Target]:
    """Return the runs that the arguments select, or raise an error that says why there is none.

    --agent and --pool select whole sandboxes, and not the commands in them.
    """
    if args.run is None and args.agent is None and args.pool is None:
        raise SandboxPolicyError(f"Say which runs to {args.command}: RUN, --agent NAME or --pool NAME.")
    if args.run is not None:
        args.run = live_id(args.run)
    found = [target for target in reach.present()[0] if passes_filters(target.status, args)]
    entries = [target.status for target in found]
    if args.run is not None:
        found = [Target(status, target.folder) for target in found for status in with_commands([target.status])]
        status = with_prefix(args.run, (target.status for target in found))
        found = [target for target in found if target.status is status]
    if started := [target for target in found if target.status["state"] != "waiting"]:
        return started
    if found:
        raise ProcessLookupError(
            f"{named(found[0].status)} has yet to start: it waits in the queue of the pool "
            f"{quoted(found[0].status['pool'])}. To take it out, end its caller, pid {found[0].status['caller_pid']}."
        )
    raise ProcessLookupError(_why_none(reach, args, entries))


def is_whole(reach: Reach, args: argparse.Namespace) -> bool:
    """False if a folder that could not be read may hold more of the runs that were meant."""
    return args.run is not None or not reach.troubles


def ask_each(runs: list[Target], ask: Callable[[Target], _Answer]) -> tuple[list[tuple[Target, _Answer]], bool]:
    """Ask each run, and return those that did as asked, with their answers, and whether all went well.

    Failures are reported on standard error. The runs are asked side by side, so that their grace periods overlap.
    """
    from concurrent.futures import Future

    answers: list[Future[_Answer]] = [Future() for _ in runs]
    waiting = iter(list(zip(runs, answers, strict=True)))

    def work() -> None:
        for run, answer in waiting:
            try:
                answer.set_result(ask(run))
            except Exception as error:
                answer.set_exception(error)

    for _ in runs[:_AT_ONCE]:
        # These are daemon threads, because an executor would make Ctrl-C wait for the grace periods to end.
        threading.Thread(target=work, daemon=True).start()
    done, all_well = [], True
    for run, answer in zip(runs, answers, strict=True):
        try:
            done.append((run, answer.result()))
        except EXPECTED as error:
            complain(f"{named(run.status)}: {getattr(error, 'strerror', None) or error}")
            # When several runs were selected, one that ends by itself meanwhile is not a failure.
            all_well &= isinstance(error, ProcessLookupError) and len(runs) > 1
    return done, all_well


def named(run: Status) -> str:
    whose = ", ".join(name for name in (run["agent"], run.get("user")) if name is not None)
    return printable(f"{run['run_id'] or 'A run'} ({whose})")


def _why_none(reach: Reach, args: argparse.Namespace, entries: list[Status]) -> str:
    if args.run is not None:
        start = start_of_id(args.run)
        for entry in entries:
            if pids := [str(one["pid"]) for one in entry.get("background", ()) if one["run_id"].startswith(start)]:
                return (
                    f"That command has ended, and left pid {', '.join(pids[:10])} in the background. Signal that, or "
                    f"{args.command} its whole sandbox, {named(entry)}."
                )
        past = [run for run in reach.records() if any((run.get(key) or "").startswith(start) for key in _IDS)]
        if len(past) == 1 and past[0]["run_id"].startswith(start):
            return f"Run {named(past[0])} has ended already. `governor show {start}` says how."
        if past and len(sandboxes := {run.get("sandbox") for run in past}) == 1 and None not in sandboxes:
            return f"Sandbox {printable(past[0]['sandbox'])} has ended. `governor show {start}` lists its commands."
    asked = (("the id", args.run), ("the agent", args.agent), ("the pool", args.pool))
    wanted = " and ".join(f"{what} {quoted(value)}" for what, value in asked if value is not None)
    return f"No live run has {wanted}. `governor ps` lists them. {reach.where()}"
