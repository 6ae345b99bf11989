"""What can be asked of a state folder."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

from governor._operator.state_folders.readings import Reading, Status
from governor._state.history import HistoryCursor, Record

PAGE_RECORDS = 500


class StateSurvey(NamedTuple):
    """What is live now."""

    entries: list[Status]  # There is one for each live run and each sandbox, oldest first.
    waiters: list[Status]  # These wait in the queues of pools.
    pools: dict[str, dict[str, Reading]]
    drained: list[str]  # These are the names of the pools that admit nothing.


class Lost(NamedTuple):
    """A run whose keeper is dead, and that no sweep has reached yet."""

    status: Status
    records: list[Record]  # These are the history records that the sweep will write.


class Page(NamedTuple):
    """A stretch of the history."""

    records: list[Record]
    cursor: HistoryCursor  # The cursor points just after the last record.
    missed: int
    damaged: int
    is_last: bool


class StateFolder(Protocol):
    """A state folder. Each method raises OSError if the folder can't be read."""

    def survey(self, with_pools: bool) -> StateSurvey: ...

    def lost(self) -> list[Lost]: ...

    def page(self, cursor: HistoryCursor) -> Page: ...

    def start_of_newest(self, most_bytes: int) -> HistoryCursor | None:
        """Return the cursor from which at most `most_bytes` of history remain, or None if the whole history fits."""

    def ask(self, run_id: str, verb: str, argument: object, timeout_s: float) -> Any:
        """Do what `LiveRun.ask` does, for a run, a sandbox or a command that the last survey listed."""

    def sweep(self) -> None: ...

    def close(self) -> None: ...
