"""The state folder of this process, read with this process's rights."""

from __future__ import annotations

import copy
import fcntl
import os
import threading
from itertools import islice
from typing import Any, cast

from governor._operator.state_folders.base import PAGE_RECORDS, Lost, Page, StateSurvey
from governor._operator.state_folders.readings import Reading, Status, pool_readings, with_commands
from governor._policy.limits import Ceiling, PoolCgroup
from governor._policy.quantities import format_size
from governor._pool import membership, queue_files, steering
from governor._protocol.messages import Action
from governor._state import journal, live
from governor._state.history import HistoryCursor, HistoryReader
from governor._state.location import subfolder


class OwnFolder:
    """A `Folder` that is safe to call from several threads."""

    def __init__(self) -> None:
        self._reachable: dict[str, tuple[live.LiveRun, Status]] = {}
        self._pools: list[tuple[Ceiling, list[PoolCgroup]]] = []
        # Closing a pool's file drops this process's POSIX locks on it, so one must not be read during a sweep.
        self._pool_files = threading.Lock()

    def survey(self, with_pools: bool) -> StateSurvey:
        # The queues are read first, so that a waiter that is admitted meanwhile is in both lists rather than in
        # neither.
        waiters = queue_files.waiting()
        runs = live.live_runs()
        entries = [_with_state(run.status) for run in runs]
        self._reachable = {status["run_id"]: (run, status) for run in runs for status in with_commands([run.status])}
        waiters = [waiter for waiter in waiters if waiter["run_id"] not in self._reachable]
        if not with_pools:
            return StateSurvey(entries, waiters, {}, [])
        return StateSurvey(entries, waiters, self._pool_readings(entries), steering.drained())

    def lost(self) -> list[Lost]:
        found = []
        for stem in live.stems():
            if _is_unlocked(stem + ".run") and (description := live.read_description(stem)):
                from governor._sweep import lost_report

                runs = live.runs_in(description)
                records = [journal.run_record(run, lost_report(run)) for run in runs]
                for run, record in zip(runs, records, strict=True):
                    run["duration_s"] = record["duration_s"]
                found.append(Lost(_with_state(description | {"state": "lost"}), records))
        return found

    def page(self, cursor: HistoryCursor) -> Page:
        reader = HistoryReader(cursor)
        records = list(islice(reader, PAGE_RECORDS))
        return Page(records, reader.cursor, reader.missed, reader.damaged, len(records) < PAGE_RECORDS)

    def start_of_newest(self, most_bytes: int) -> HistoryCursor | None:
        start, size_bytes = None, 0
        for first, path in reversed(journal.segments(subfolder("history"))):
            try:
                size_bytes += os.path.getsize(path)
            except FileNotFoundError:
                break
            if size_bytes > most_bytes:
                if start is None:
                    raise OSError(f"The newest file of its history is over {format_size(most_bytes)}")
                return start
            start = HistoryCursor(segment=first)
        return None

    def ask(self, run_id: str, verb: str, argument: object, timeout_s: float) -> Any:
        if run_id not in self._reachable:
            raise ProcessLookupError(f"Run {run_id} has ended.")
        entry, status = self._reachable[run_id]
        run = copy.copy(entry)  # A sandbox's keeper answers for its commands too.
        run.status = status
        return run.ask(cast("Action", verb), argument, timeout_s)

    def sweep(self) -> None:
        from governor._sweep import sweep

        with self._pool_files:
            sweep()

    def close(self) -> None:
        pass

    def _pool_readings(self, entries: list[Status]) -> dict[str, dict[str, Reading]]:
        """Return each pool's use. While a long sweep holds the pools' files, the previous list of pools is used."""
        if self._pool_files.acquire(timeout=0.5):
            try:
                self._pools = sorted(membership.listed(), key=lambda pool: pool[0]["name"])
            finally:
                self._pool_files.release()
        members: dict[str, list[Status]] = {}
        for entry in entries:
            members.setdefault(entry["pool"], []).append(entry)
        return {
            ceiling["name"]: pool_readings(ceiling, pool_cgroups, members.get(ceiling["name"], []))
            for ceiling, pool_cgroups in self._pools
        }


def _with_state(entry: Status) -> Status:
    """Give a sandbox's state to those of its commands that have none.

    When the keeper is dead or doesn't answer, the commands are known only from its file, which has no states.
    """
    for command in entry.get("commands", ()):
        command.setdefault("state", entry["state"])
    return entry


def _is_unlocked(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
