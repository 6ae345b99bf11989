"""Which runs an operator means: a prefix of an id, an agent or a pool."""

from __future__ import annotations

import argparse
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

from governor._service.readings import Status
from governor._state.folder import state_dir
from governor._state.live import LiveRun, live_runs
from governor._values.names import printable
from governor.cli import complain
from governor.errors import EXPECTED, SandboxPolicyError

_Answer = TypeVar("_Answer")
_AT_ONCE = 200  # each takes a thread and a descriptor


def add_filters(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--agent", metavar="NAME", help="only this agent's runs")
    parser.add_argument("--pool", metavar="NAME", help="only the runs in this pool")
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_targets(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", nargs="?", metavar="RUN", help="a run's id, or a prefix that no other live run has")
    add_filters(parser)


def passes_filters(run: Status, args: argparse.Namespace) -> bool:
    """A name matches as it was given, and as the tables spell it."""
    return all(
        wanted is None or (name is not None and wanted in (name, printable(name)))
        for wanted, name in ((args.agent, run["agent"]), (args.pool, run["pool"]))
    )


def with_prefix(prefix: str, runs: Iterable[Status]) -> Status | None:
    """The one run whose id starts so. Of two entries for one run, the later."""
    start = prefix.strip().lower()
    if not start:  # an unset shell variable must not come to mean the only run
        raise SandboxPolicyError("The run's id is empty. `governor ps` lists the ids.")
    found = {run["run_id"]: run for run in runs if run["run_id"].startswith(start)}
    if len(found) > 1:
        some = ", ".join(map(named, list(found.values())[-5:])) + (", ..." if len(found) > 5 else "")
        raise SandboxPolicyError(f"{prefix!r} starts the ids of {len(found)} runs: {some}. Give more of the id.")
    return next(iter(found.values()), None)


def targets(args: argparse.Namespace) -> list[LiveRun]:
    """At least one live run, or an error that says why not."""
    if args.run is None and args.agent is None and args.pool is None:
        raise SandboxPolicyError(f"Say which runs to {args.command}: RUN, --agent NAME or --pool NAME.")
    runs = [run for run in live_runs() if passes_filters(run.status, args)]
    if args.run is not None:
        status = with_prefix(args.run, (run.status for run in runs))
        runs = [run for run in runs if run.status is status]
    if not runs:
        raise ProcessLookupError(_why_none(args))
    return runs


def ask_each(runs: list[LiveRun], ask: Callable[[LiveRun], _Answer]) -> tuple[list[tuple[LiveRun, _Answer]], bool]:
    """The runs that did as asked, with their answers, and whether all went well. The others are complained of.

    They are asked side by side, so that a hundred graces take as long as one.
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
        threading.Thread(target=work, daemon=True).start()  # an executor would make Ctrl-C wait out the graces
    done, all_well = [], True
    for run, answer in zip(runs, answers, strict=True):
        try:
            done.append((run, answer.result()))
        except EXPECTED as error:
            complain(f"{named(run.status)}: {error}")
            # One of many that ends by itself meanwhile is no failure.
            all_well &= isinstance(error, ProcessLookupError) and len(runs) > 1
    return done, all_well


def named(run: Status) -> str:
    return printable(f"{run['run_id']} ({run['agent']})")


def where_looked() -> str:
    return f"Only this user's runs are seen, in {printable(state_dir())}."


def _why_none(args: argparse.Namespace) -> str:
    if args.run is not None:
        from governor._state.history import Reader

        start = args.run.strip().lower()
        past = [record for record in Reader() if record["run_id"].startswith(start)]
        if len(past) == 1:
            return f"Run {named(past[0])} has ended already. `governor show {start}` says how."
    asked = (("the id", args.run), ("the agent", args.agent), ("the pool", args.pool))
    wanted = " and ".join(f"{what} {value!r}" for what, value in asked if value is not None)
    return f"No live run has {wanted}. `governor ps` lists them. {where_looked()}"
