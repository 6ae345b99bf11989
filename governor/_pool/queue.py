"""One process's queue for a pool, which takes turns with the user's other processes and obeys `governor pool`.

There is no lock between processes. To admit a run, a process (1) sees that no earlier waiter is ahead and that the run
fits, (2) publishes the run's need as used, and (3) looks again, and takes that back if the run no longer fits. Of two
that do so at once, at least one sees the other, and the earlier waiter wins the next try.

A run is in its process's share only until it starts. From then on its keeper has an account in the pool's ledger, so
its place is free as soon as it ends, even if this process is stopped.

While a run waits, a thread listens for the other processes. It also polls, since one that dies says nothing.
"""

from __future__ import annotations

import _thread
import os
import time
import weakref
from collections.abc import Collection

from governor._linux.green import READABLE, new_poller
from governor._pool import accounts, membership, queue_files, steering
from governor._pool.admission import Admission, Amounts, fits, total
from governor._pool.capacity import UNBOUNDED, Settings, capacity_of, refusal_of, refusal_of_fork
from governor._pool.forks import Waiter, who_is_refused, worth_weighing
from governor._pool.lending import Account, may_admit
from governor._pool.tickets import PoolTicket
from governor._text.warnings import warn_of

_LOOK_WHEN_FIRST_S = 0.2
_LOOK_WHEN_BEHIND_S = 1.0
_DESCRIBED_AT_ONCE = 32  # A longer list of waiters is written by the thread, and not at each change.
_NOTHING = ((0, 0, 0), 0, None)

_all: weakref.WeakSet[PoolQueue] = weakref.WeakSet()


class PoolQueue(Admission[PoolTicket]):
    def __init__(self, name: str) -> None:
        self._name = name
        self._share = queue_files.Share(name)
        super().__init__((UNBOUNDED,) * 3)
        _all.add(self)

    def _reset(self) -> None:
        self._share.forget()
        self._settings: Settings = {}  # These are a recent ticket's, for `governor pool` to show.
        self._files: list[str] = []
        self._changes: Settings = {}
        self._checked_changes: Settings = {}
        self._published: tuple[Amounts, float, float | None] = _NOTHING
        self._ledger = accounts.LedgerReader()
        self._running: dict[str, Account] = {}  # This is the ledger, as it was last read.
        self._described: list[PoolTicket] | None = None
        self._owes_ring = False
        self._behind: str | None = None  # This is the share of the waiter that is just ahead of our first.
        self._listener: object = None  # This token stands for the one thread that is to listen.
        super()._reset()

    def enter(self, ticket: PoolTicket) -> bool:
        with self._guard():
            if not self._waiting:
                # This also drops the changes to a pool that has gone, before our share could keep them alive.
                self._changes = membership.changes_in_force(self._name)
                self._checked_changes = self._changes
                self._settings = ticket.settings
            refusal = self._refusal_of(ticket)
            if refusal:
                raise refusal
            return super().enter(ticket)

    def _settle(self, may_advance: bool = True) -> None:
        if not self._waiting and not self._admitted:
            self._withdraw()
            return
        if may_advance:
            self._open_share()
            self._files = queue_files.files_of(self._name)
            self._changes = steering.changes_in(self._files)
            self._turn_away()
            super()._settle()
            if not self._waiting and self._starting():
                self._read_ledger()
            self._publish()
            if self._owes_ring:
                queue_files.ring_first(queue_files.files_of(self._name), but=self._share.path)
                self._owes_ring = False
        if len(self._waiting) <= _DESCRIBED_AT_ONCE:
            self._describe()
        if self._waiting and self._listener is None:
            token = object()
            self._listener = token
            try:
                _thread.start_new_thread(self._listen, (token,))
            except BaseException:
                self._listener = None
                raise

    def _may_start(self, ticket: PoolTicket) -> bool:
        if steering.is_drained(self._files):
            return False
        if not self._takes_turns(ticket):
            self._read_ledger()
            own = [self._running.get(one.run_id) or one.account() for one in self._admitted]
            return self._has_room(ticket, own, len(own))
        turn = (ticket.turn_at, self._share.path)
        # Most waiters are behind another, and watching that one alone keeps a long queue cheap.
        ahead = queue_files.summary_of(self._behind) if self._behind else None
        if ahead and (ahead.turn or turn) < turn:
            return False
        others = self._others()
        turns = [other.turn for other in others]
        earlier = [other_turn for other_turn in turns if other_turn and other_turn < turn]
        if earlier:
            _, self._behind = max(earlier)
            self._read_ledger()
            return False
        self._behind = None
        if not self._fits_beside(ticket, others):
            return False
        self._publish(ticket)
        return self._fits_beside(ticket, self._others())

    def _fits_beside(self, ticket: PoolTicket, shares: list[queue_files.QueueSummary]) -> bool:
        self._read_ledger()
        known = [*self._running.values(), *self._starting()]
        runs = len(known) + sum(one.used[2] for one in shares)
        return self._has_room(ticket, known + accounts.starting(shares), runs)

    def _has_room(self, ticket: PoolTicket, others: list[Account], runs: float) -> bool:
        capacity = capacity_of(ticket.settings | self._changes)
        return _fits_in(capacity, ticket.account(), others, runs)

    def _turn_away_stuck_forks(self) -> None:
        while True:
            forks = [ticket for ticket in self._waiting if ticket.parent]
            if not forks:
                return
            self._read_ledger()
            own = self._waiters()
            others = []
            if any(map(self._takes_turns, forks)):
                others = queue_files.line_in([path for path in self._files if path != self._share.path])
            refused = who_is_refused([*own, *others], self._fits_beside_parents)
            if refused is None or refused not in own:
                return
            own[refused].refusal = refusal_of_fork(self._name)
            self._send_off(own[refused])
            self._settle()

    def _fits_beside_parents(self, waiter: Waiter, ids: Collection[str]) -> bool:
        """A parent counts without what it is expected to give back."""
        known = [*self._running.values(), *self._starting()]
        parents = [one._replace(grant=one.kept, wanted=0) for one in known if one.id in ids]
        new = accounts.expected("", int(waiter.need[0]), waiter.ceiling, int(waiter.need[1]))
        return not parents or _fits_in(waiter.capacity, new, parents, len(parents))

    def _waiters(self) -> dict[Waiter, PoolTicket]:
        return {ticket.waiter(self._changes): ticket for ticket in self._waiting}

    def _read_ledger(self) -> None:
        self._running = {account.id: account for account in self._ledger.of_pool(self._name)}

    def _starting(self) -> list[Account]:
        """Return the expected accounts of this process's admitted runs that are not in the ledger yet."""
        return [one.account() for one in self._admitted if one.run_id not in self._running]

    def _takes_turns(self, ticket: PoolTicket) -> bool:
        """An operator's `max_running` is meant for the whole pool, whatever its callers asked for."""
        return bool(ticket.settings["shared_queue"] or self._changes.get("max_running"))

    def _others(self) -> list[queue_files.QueueSummary]:
        return queue_files.summaries([path for path in queue_files.files_of(self._name) if path != self._share.path])

    def _turn_away(self) -> None:
        """Refuse the waiters for which an operator's new limits have no room. They would block the queue for ever."""
        if self._changes != self._checked_changes:
            for ticket in [ticket for ticket in self._waiting if ticket not in self._admitted]:
                ticket.refusal = self._refusal_of(ticket)
                if ticket.refusal:
                    self._send_off(ticket)
            self._checked_changes = self._changes

    def _refusal_of(self, ticket: PoolTicket) -> Exception | None:
        return refusal_of(self._name, ticket.policy, ticket.settings, self._changes)

    def _open_share(self) -> None:
        try:
            if not self._share.is_open:
                self._described = None
                self._share.open()
        except OSError as error:
            if self._settings["shared_queue"] and not self._share.is_open:
                why = f"the state folder takes no file ({error.strerror}). Run `governor doctor`."
                warn_of({"shared_queue": f"Other processes can't count this one's runs in pool {self._name!r}: {why}"})

    def _publish(self, candidate: PoolTicket | None = None) -> None:
        first = self._first()
        starting = self._starting()
        if candidate:
            starting.append(candidate.account())
        used = total((0, 0, 0), *[(one.reserved, one.tasks, 1) for one in starting])
        size = capacity_of(self._settings | self._changes)[0]
        headroom_bytes = max((one.headroom(size) for one in starting), default=0)
        first_at = first.turn_at if first and self._takes_turns(first) else None
        summary = (used, headroom_bytes, first_at)
        was_used, _, was_first_at = self._published
        has_freed_room = not fits(used, was_used)
        has_given_up_turn = was_first_at not in (None, first_at)
        if has_freed_room or has_given_up_turn:
            self._owes_ring = True
        if summary != self._published or first or self._described is None:  # Each write shows that a waiter is awake.
            try:
                self._share.summarize(*summary)
            except OSError:
                self._share.close()
            self._published = summary

    def _describe(self) -> None:
        waiting = list(self._waiting)
        if waiting != self._described:
            descriptions = [ticket.description() for ticket in waiting]
            line = worth_weighing(waiter for waiter, ticket in self._waiters().items() if self._takes_turns(ticket))
            try:
                self._share.describe(self._settings, descriptions, line)
            except OSError:
                return  # Operators miss the list, but the queue works without it.
            self._described = waiting

    def _withdraw(self) -> None:
        if self._listener:
            queue_files.ring(self._share.path)
        self._listener = None
        self._behind = None
        self._published = _NOTHING
        self._share.close()
        files = queue_files.files_of(self._name)
        if files:
            queue_files.ring_first(files, but="")
            membership.changes_in_force(self._name)  # If we were the last in the pool, this drops them.

    def _listen(self, token: object) -> None:
        described_at = 0.0
        try:
            while True:
                poller = new_poller()
                with self._lock:
                    if self._listener is not token:
                        return
                    self._open_share()
                    bell = self._share.silenced_bell()
                    self._settle()
                    if time.monotonic() > described_at + _LOOK_WHEN_FIRST_S:
                        self._turn_away_stuck_forks()
                        self._describe()
                        described_at = time.monotonic()
                    if not self._waiting:
                        self._listener = None
                        return
                    if bell is not None:
                        poller.register(bell, READABLE)
                poller.poll(1000 * (_LOOK_WHEN_BEHIND_S if self._behind else _LOOK_WHEN_FIRST_S))
        finally:
            with self._lock:
                if self._listener is token:
                    self._listener = None


def _fits_in(capacity: Amounts, new: Account, others: list[Account], runs: float) -> bool:
    room_bytes, room_tasks, most_runs = capacity
    has_tasks = sum(other.tasks for other in others) + new.tasks <= room_tasks
    return has_tasks and runs < most_runs and may_admit(room_bytes, others, new)


def _forget_all() -> None:
    """A fork that kept its parent's share open would keep the parent's places after its death."""
    for queue in _all:
        queue._reset()


os.register_at_fork(after_in_child=_forget_all)
