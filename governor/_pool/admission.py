"""A queue in front of a fixed capacity, for threads and event loops alike.

A KeyboardInterrupt can arrive between any two steps. So nothing is counted as it goes: what is in use is summed from
the admitted tickets, and each change is made in a way that can be repeated.
"""

from __future__ import annotations

import _thread
import heapq
import itertools
import os
import time
from collections.abc import Callable
from operator import le
from typing import Any, Generic, TypeVar

from governor._linux.green import SIGNAL_LOOK_S

T = TypeVar("T", bound="Ticket")
Amounts = tuple[float, ...]


class Ticket:
    """A place in the queue, and then a share of the capacity."""

    def __init__(
        self, queue: Admission[Any], need: Amounts, capacity: Amounts | None = None, late_s: float = 0
    ) -> None:
        self.need = need
        self.late_s = late_s  # Its turn is as if it had come this much later.
        self.capacity = capacity or queue.capacity  # This is how much may be in use, with this ticket included.
        self._queue = queue
        self.wake: Callable[[], object] = lambda: None
        self.entered_at = 0.0  # This is on the monotonic clock, which all of a host's processes share.
        self.waited_s = 0.0
        self.refusal: Exception | None = None  # This is set if the ticket was woken only to be turned away.
        self.run_id = ""
        self.parent: str | None = None  # For a fork, this is the id of the sandbox that it is made from.

    @property
    def turn_at(self) -> float:
        return self.entered_at + self.late_s

    def wait(self) -> None:
        """If this raises, the ticket has left."""
        woken = _thread.allocate_lock()
        woken.acquire()
        self.wake = lambda: woken.release() if woken.locked() else None
        try:
            if not self._queue.enter(self):
                while not woken.acquire(timeout=SIGNAL_LOOK_S):
                    pass
                self._end_wait()
        except BaseException:
            self.leave()
            raise

    async def wait_async(self) -> None:
        import asyncio

        loop = asyncio.get_running_loop()
        woken = asyncio.Event()
        self.wake = lambda: loop.call_soon_threadsafe(woken.set)
        try:
            if not self._queue.enter(self):
                await woken.wait()
                self._end_wait()
        except GeneratorExit:
            raise  # The collector is closing a task of a dead loop, perhaps in the middle of a change to the queue.
        except BaseException:
            self.leave()
            raise

    def resize(self, need: Amounts) -> None:
        self._queue.resize(self, need)

    def note_start(self) -> None:
        """Tell the queue that the run has started, and so is counted in the pool's ledger from now on."""
        self.resize(self.need)

    def leave(self) -> None:
        """Safe to call at any point, and more than once."""
        try:
            self._queue.leave(self)
        except BaseException:
            self._queue.leave(self)
            raise

    def _end_wait(self) -> None:
        self.waited_s = time.monotonic() - self.entered_at
        if self.refusal:
            raise self.refusal


class Admission(Generic[T]):
    """Admits tickets in the order of their turns, each as soon as its need fits beside those of the admitted ones."""

    def __init__(self, capacity: Amounts) -> None:
        self.capacity = capacity
        self._reset()

    def enter(self, ticket: T) -> bool:
        """Return whether the ticket is admitted at once. Either way, its `wake` is called when it is admitted."""
        with self._guard():
            ticket.entered_at = time.monotonic()
            heapq.heappush(self._turns, (ticket.turn_at, next(self._arrivals), ticket))
            self._waiting[ticket] = None
            self._settle(may_advance=ticket is self._first())
            return ticket in self._admitted

    def resize(self, ticket: T, need: Amounts) -> None:
        with self._guard():
            try:
                ticket.need = need
                self._settle()
            except BaseException:
                self._settle()
                raise

    def leave(self, ticket: T) -> None:
        with self._guard():
            was_behind = ticket in self._waiting and ticket is not self._first()
            self._waiting.pop(ticket, None)
            self._admitted.discard(ticket)
            self._settle(may_advance=not was_behind)

    def _settle(self, may_advance: bool = True) -> None:
        """Admit the waiters that fit after a change. A change at the back of the queue can't let anybody in."""
        while may_advance:
            ticket = self._first()
            if ticket is None:
                return
            if ticket not in self._admitted and not self._may_start(ticket):
                return
            self._admitted.add(ticket)
            self._send_off(ticket)

    def _may_start(self, ticket: T) -> bool:
        return fits(ticket.capacity, self._used(), ticket.need)

    def _send_off(self, ticket: T) -> None:
        try:
            ticket.wake()
        except RuntimeError:  # Its event loop has been closed.
            self._admitted.discard(ticket)
        del self._waiting[ticket]

    def _first(self) -> T | None:
        while self._turns and self._turns[0][2] not in self._waiting:
            heapq.heappop(self._turns)
        return self._turns[0][2] if self._turns else None

    def _used(self) -> Amounts:
        return total((0,) * len(self.capacity), *[ticket.need for ticket in self._admitted])

    def _guard(self) -> _thread.RLock:
        if self._pid != os.getpid():  # After a fork those runs, and maybe the lock, are the parent's.
            self._reset()
        return self._lock

    def _reset(self) -> None:
        self._lock = _thread.RLock()
        self._waiting: dict[T, None] = {}
        self._turns: list[tuple[float, int, T]] = []  # A heap, which may still hold tickets that have left.
        self._arrivals = itertools.count()
        self._admitted: set[T] = set()
        self._pid = os.getpid()


def total(*amounts: Amounts) -> Amounts:
    return tuple(map(sum, zip(*amounts, strict=True)))


def fits(capacity: Amounts, *amounts: Amounts) -> bool:
    return all(map(le, total(*amounts), capacity))
