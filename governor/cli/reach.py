"""The state folders that an operator's command covers: the caller's own or, for root, other users' too."""

from __future__ import annotations

import argparse
import heapq
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from governor._operator.state_folders.base import Page, StateFolder, StateSurvey
from governor._operator.state_folders.errands import Errands
from governor._operator.state_folders.own import OwnFolder
from governor._operator.state_folders.readings import Reading, Status, with_commands
from governor._policy.quantities import format_size
from governor._state.history import HistoryCursor, Record
from governor._state.location import other_owner, state_dir
from governor._text.names import printable
from governor.cli import complain
from governor.errors import SandboxNotAvailable

if TYPE_CHECKING:
    from governor._operator.state_folders.location import StateLocation
    from governor._operator.state_folders.others import OtherFolders

_PATIENCE_S = 4  # This is longer than a survey waits for a stopped keeper.
_MOST_HISTORY_BYTES = 128 << 20  # With --all-users, at most this much of each folder's history is read.


def add_all_users(parser: argparse.ArgumentParser, meaning: str = "every user's runs, not only root's own") -> None:
    parser.add_argument("--all-users", action="store_true", help=f"for root: {meaning}")


def check_all_users(args: argparse.Namespace) -> None:
    if args.all_users and os.geteuid() != 0:
        raise SandboxNotAvailable("--all-users is for root. Use sudo, or leave it out for your own runs.")


class Target(NamedTuple):
    """A run, a sandbox, one of its commands or a waiter, and the folder through which it is reached."""

    status: Status
    folder: StateFolder

    def ask(self, verb: str, argument: object = None, timeout_s: float = 60) -> Any:
        if self.status["state"] == "lost":
            raise OSError("It is lost: its keeper has died. `governor kill` ends what is left of it.")
        return self.folder.ask(self.status["run_id"], verb, argument, timeout_s)


class PoolUse(NamedTuple):
    name: str
    user: str | None
    readings: dict[str, Reading]
    is_drained: bool
    folder: StateFolder


class Reach:
    """The state folders that one command reads.

    With --all-users every row gains `user`, and a folder that can't be read is reported and left out.
    """

    def __init__(self, args: argparse.Namespace) -> None:
        check_all_users(args)
        self.all_users: bool = args.all_users
        self.troubles: list[str] = []
        self.complain: Callable[[str], None] = complain
        self.damaged = 0  # This counts the lines of history that were skipped.
        self._surveys: Errands[StateLocation | None, StateSurvey] = Errands(_PATIENCE_S)
        self._folders: dict[StateLocation | None, StateFolder] = {None: OwnFolder()}
        self._others: OtherFolders | None = None
        if self.all_users or (os.geteuid() == 0 and other_owner() is not None):
            from governor._operator.state_folders import (
                others,  # This is imported late, since it would slow every `governor ps`.
            )

            self._others = others.OtherFolders(self.all_users)

    def __enter__(self) -> Reach:
        self.look_for_folders()
        return self

    def __exit__(self, *_: object) -> None:
        if self._others:
            self._others.close()

    def look_for_folders(self) -> None:
        if self._others:
            for trouble in self._others.update():
                self._report(trouble)
            self._folders = dict(self._others.by_site.items())
            self._surveys.patience_s = _PATIENCE_S * self._others.slowness

    def where(self) -> str:
        if self.all_users:
            return f"Every user's runs are seen, in {len(self._folders)} state folder(s)."
        hint = " --all-users sees everyone's." if os.geteuid() == 0 else ""
        return f"Only this user's runs are seen, in {printable(state_dir())}.{hint}"

    def present(self, with_pools: bool = False) -> tuple[list[Target], list[PoolUse]]:
        """Return the targets and the pools.

        Runs and sandboxes, live or lost, come before waiters, each oldest first.
        """

        def survey(folder: StateFolder) -> StateSurvey:
            live = folder.survey(with_pools)
            ids = {entry["run_id"] for entry in live.entries}
            lost = [run.status for run in folder.lost() if run.status["run_id"] not in ids]
            return live._replace(entries=live.entries + lost)

        targets, pools = [], []
        for site, seen in self._ask_all(self._surveys, {site: partial(survey, f) for site, f in self._folders.items()}):
            folder, user = self._folders[site], self._user(site)
            statuses = [*seen.entries, *map(_waiter_status, seen.waiters)]
            for status in with_commands(statuses):
                status |= user
            targets += [Target(status, folder) for status in statuses]
            for name, readings in seen.pools.items():
                pools.append(PoolUse(name, user.get("user"), readings, name in seen.drained, folder))
        targets.sort(key=lambda target: (target.status["state"] == "waiting", target.status["started_at"]))
        return targets, pools

    def records(self, with_sandboxes: bool = False) -> Iterator[Record]:
        """The history, in the order in which the runs ended, and then the lost runs that no sweep has recorded yet."""

        def begin(site: StateLocation | None) -> tuple[list[Record], bool, Page | None]:
            folder = self._folders[site]
            # Lost runs are read before the history, so that none is missed if a sweep records it in between.
            lost = [record for run in folder.lost() for record in run.records]
            if site and not site.has_history:
                return lost, False, None
            start = folder.start_of_newest(_MOST_HISTORY_BYTES) if self.all_users else None
            return lost, start is not None, folder.page(start or HistoryCursor())

        streams = []
        calls = {site: partial(begin, site) for site in self._folders}
        for site, (lost, is_cut, page) in self._ask_all(Errands(self._surveys.patience_s), calls):
            if site and is_cut:
                self._report(
                    f"{_named(site)} is read only for the newest {format_size(_MOST_HISTORY_BYTES)} of history."
                )
            streams.append(self._records_of(site, page, {record["run_id"]: record for record in lost}))
        merged = heapq.merge(*streams, key=lambda record: record["started_at"] + duration_s(record))
        return (record for record in merged if with_sandboxes or record["kind"] != "sandbox")

    def _records_of(self, site: StateLocation | None, page: Page | None, lost: dict[str, Record]) -> Iterator[Record]:
        user = self._user(site)
        while page:
            self.damaged += page.damaged
            for record in page.records:
                lost.pop(record["run_id"], None)
                record |= user
                yield record
            try:
                page = None if page.is_last else self._folders[site].page(page.cursor)
            except OSError as error:
                self._fail(site, error)
                break
        yield from (record | user for record in lost.values())

    def _ask_all(
        self, errands: Errands[StateLocation | None, Any], calls: Mapping[StateLocation | None, Callable[[], Any]]
    ) -> Iterator[tuple[StateLocation | None, Any]]:
        results = errands.run(calls) if self.all_users else {site: call() for site, call in calls.items()}
        for site in calls:
            result = results.get(site, TimeoutError(f"It gave no answer in {errands.patience_s:.0f} s"))
            if isinstance(result, Exception):
                self._fail(site, result)
            else:
                yield site, result

    def _fail(self, site: StateLocation | None, error: Exception) -> None:
        if not (self.all_users and site):
            raise error
        self._report(f"{_named(site)} is left out. {error}.")

    def _report(self, trouble: str) -> None:
        if (text := printable(trouble)) not in self.troubles:
            self.troubles.append(text)
            self.complain(text)

    def _user(self, site: StateLocation | None) -> dict[str, str]:
        return {"user": site.user} if self.all_users and site else {}


def _named(site: StateLocation) -> str:
    return f"{site.user}'s state folder {site.path}"


def duration_s(record: Record) -> float:
    return 0 if record["kind"] == "start_failure" else float(record["duration_s"])


def _waiter_status(waiter: Status) -> Status:
    """Return a waiter's status, with every key that a live run is sure to have.

    A run's `pid` is its program's. A waiter has no program yet, so its `pid` becomes `caller_pid`.
    """
    unknown = dict.fromkeys(("backend", "unit", "cgroup", "keeper_pid", "pid"))
    return waiter | unknown | {"started_at": waiter["waiting_since"], "caller_pid": waiter["pid"]}
