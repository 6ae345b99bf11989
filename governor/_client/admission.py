"""A first-come queue in front of a fixed capacity, for threads and event loops alike."""

from __future__ import annotations

import _thread
import os
from collections import deque

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    Amounts = tuple[float, ...]


class Ticket:
    """A place in the queue, and then a share of the capacity."""

    def __init__(self, queue: Admission, need: Amounts, capacity: Amounts | None = None) -> None:
        self.need = need
        self.capacity = capacity or queue.capacity  # how full the queue may be with it
        self._queue = queue
        self.wake: Callable[[], object] = lambda: None

    def wait(self) -> None:
        admitted = _thread.allocate_lock()
        admitted.acquire()
        self.wake = admitted.release
        self._queue.enter(self)
        admitted.acquire()

    async def wait_async(self) -> None:
        import asyncio

        loop, admitted = asyncio.get_running_loop(), asyncio.Event()
        self.wake = lambda: loop.call_soon_threadsafe(admitted.set)
        if not self._queue.enter(self):
            await admitted.wait()

    def resize(self, need: Amounts) -> None:
        self._queue.resize(self, need)

    def leave(self) -> None:
        """Safe to call at any point, and more than once."""
        self._queue.leave(self)


class Admission:
    _used: Amounts

    def __init__(self, capacity: Amounts) -> None:
        self.capacity = capacity
        self._reset()

    def enter(self, ticket: Ticket) -> bool:
        """True if it is admitted at once. Either way `wake` is called when it is."""
        with self._guard():
            self._waiting.append(ticket)
            self._admit()
            return ticket in self._admitted

    def resize(self, ticket: Ticket, need: Amounts) -> None:
        with self._guard():
            if ticket in self._admitted:
                self._count(ticket.need, -1)
                self._count(need, 1)
            ticket.need = need
            self._admit()

    def leave(self, ticket: Ticket) -> None:
        with self._guard():
            if ticket in self._admitted:
                self._admitted.remove(ticket)
                self._count(ticket.need, -1)
            elif ticket in self._waiting:
                self._waiting.remove(ticket)
            self._admit()

    def _admit(self) -> None:
        while self._waiting and all(
            used + need <= most
            for used, need, most in zip(self._used, self._waiting[0].need, self._waiting[0].capacity, strict=True)
        ):
            ticket = self._waiting.popleft()
            try:
                ticket.wake()
            except RuntimeError:
                continue  # its event loop has been closed
            self._admitted.add(ticket)
            self._count(ticket.need, 1)

    def _count(self, need: Amounts, sign: int) -> None:
        self._used = tuple(used + sign * amount for used, amount in zip(self._used, need, strict=True))

    def _guard(self) -> _thread.RLock:
        if self._pid != os.getpid():  # a fork: those runs, and maybe the lock, are the parent's
            self._reset()
        return self._lock

    def _reset(self) -> None:
        self._lock = _thread.RLock()
        self._waiting: deque[Ticket] = deque()
        self._admitted: set[Ticket] = set()
        self._used = (0,) * len(self.capacity)
        self._pid = os.getpid()
