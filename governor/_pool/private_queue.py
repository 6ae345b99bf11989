"""The queue for runs that are started inside another run of the same pool. It knows only of this process."""

from __future__ import annotations

from collections.abc import Collection

from governor._pool.admission import Admission, Ticket, fits
from governor._pool.forks import Waiter, who_is_refused
from governor._pool.tickets import UNBOUNDED, refusal_of_fork


class PrivateQueue(Admission):
    def __init__(self, name: str) -> None:
        super().__init__((UNBOUNDED,) * 3)
        self._name = name

    def enter(self, ticket: Ticket) -> bool:
        with self._guard():
            if super().enter(ticket):
                return True
            while ticket.parent and (fork := self._stuck_fork()):
                fork.refusal = refusal_of_fork(self._name)
                self._send_off(fork)
            return False

    def _stuck_fork(self) -> Ticket | None:
        waiters = {
            Waiter(one.turn_at, one.entered_at, one.parent, one.need, 0, one.capacity): one for one in self._waiting
        }
        refused = who_is_refused(waiters, self._fits_beside)
        return waiters[refused] if refused else None

    def _fits_beside(self, waiter: Waiter, parents: Collection[str]) -> bool:
        return fits(waiter.capacity, waiter.need, *(one.need for one in self._admitted if one.run_id in parents))
