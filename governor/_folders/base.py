"""What can be asked of a state folder."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

from governor._folders.readings import Reading, Status
from governor._state.history import Cursor, Record

PAGE_RECORDS = 500


class Survey(NamedTuple):
    """What is live now."""

    entries: list[Status]  # one for each live run and each sandbox, oldest first
    waiters: list[Status]  # in pools' queues
    pools: dict[str, dict[str, Reading]]
    drained: list[str]  # the names of the pools that admit nothing


class Lost(NamedTuple):
    """A run whose keeper is dead, and that no sweep has reached yet."""

    status: Status
    records: list[Record]  # those that the sweep will write


class Page(NamedTuple):
    """A stretch of the history."""

    records: list[Record]
    cursor: Cursor  # after the last of them
    missed: int
    damaged: int
    is_last: bool


class Folder(Protocol):
    """Each method raises OSError if the folder can't be read."""

    def survey(self, with_pools: bool) -> Survey: ...

    def lost(self) -> list[Lost]: ...

    def page(self, cursor: Cursor) -> Page: ...

    def start_of_newest(self, most_bytes: int) -> Cursor | None:
        """Where to start for no more than this much of the history. None if all of it fits."""

    def ask(self, run_id: str, verb: str, argument: object, timeout_s: float) -> Any:
        """As `LiveRun.ask`, of a run, a sandbox or a command that the last survey listed."""

    def sweep(self) -> None: ...

    def close(self) -> None: ...
