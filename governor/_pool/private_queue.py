"""The queue for runs that are started inside another run of the same pool. It knows only of this process."""

from __future__ import annotations

from collections.abc import Collection

from governor._pool.admission import Admission, Amounts, Ticket, fits
from governor._pool.capacity import UNBOUNDED, Settings, capacity_of, late_s_of, refusal_of_fork
from governor._pool.forks import Waiter, who_is_refused
from governor.policy import SandboxPolicy


class PrivateTicket(Ticket):
    """Nothing is lent to the runs of a private queue, so each counts with its whole ceiling, and none is held."""

    overcommit = 1.0
    max_hold_seconds = None

    def __init__(self, queue: PrivateQueue, policy: SandboxPolicy, settings: Settings, run_id: str) -> None:
        need = _whole_need_of(policy)
        capacity = tuple(map(max, capacity_of(settings), need))
        super().__init__(queue, need, capacity, late_s_of(policy))
        self.run_id = run_id

    def follow(self, policy: SandboxPolicy) -> None:
        """Take up as much of the pool as the run needs after a live change."""
        self.resize(_whole_need_of(policy))


def _whole_need_of(policy: SandboxPolicy) -> Amounts:
    return policy.memory_bytes or 0, policy.nproc or 0, 1


class PrivateQueue(Admission[Ticket]):
    def __init__(self, name: str) -> None:
        super().__init__((UNBOUNDED,) * 3)
        self._name = name

    def enter(self, ticket: Ticket) -> bool:
        with self._guard():
            if super().enter(ticket):
                return True
            while ticket.parent:
                fork = self._stuck_fork()
                if fork is None:
                    break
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
