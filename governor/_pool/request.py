"""How a run enters a pool: the check that it can ever fit, and its ticket for the right queue."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from governor._policy.limits import Ceiling
from governor._pool.capacity import Settings, ceiling_of, refusal_of
from governor._pool.private_queue import PrivateQueue, PrivateTicket
from governor.policy import SandboxPolicy

if TYPE_CHECKING or sys.platform != "win32":
    from governor._pool.membership import changes_in_force
    from governor._pool.queue import PoolQueue
    from governor._pool.tickets import PoolTicket
if sys.platform == "linux":
    from governor._state.nesting import enclosing_pools

_Queue = TypeVar("_Queue", "PoolQueue", PrivateQueue)

# Pools of one name share one queue, since a process has one share of a pool, however many objects name it.
_queues: weakref.WeakValueDictionary[str, PoolQueue] = weakref.WeakValueDictionary()
_private_queues: weakref.WeakValueDictionary[str, PrivateQueue] = weakref.WeakValueDictionary()
_queues_lock = threading.Lock()


class PoolRequest(NamedTuple):
    """A pool as one run or sandbox asks for it."""

    name: str
    settings: Settings
    # For a fork, this is the id of the sandbox that waits for it, and that therefore can't make room for it.
    parent: str | None = None

    @property
    def ceiling(self) -> Ceiling:
        return ceiling_of(self.name, self.settings)

    def check(self, policy: SandboxPolicy) -> None:
        """Raise if a run with this policy could never fit."""
        if not refusal_of(self.name, policy, self.settings, {}):
            return  # If an operator has taken room away, the queue finds that out itself.
        changes = {} if sys.platform == "win32" else changes_in_force(self.name)
        refusal = refusal_of(self.name, policy, self.settings, changes)
        if refusal:
            raise refusal

    def ticket(self, policy: SandboxPolicy, run_id: str, agent: str, argv: list[bytes]) -> PoolTicket | PrivateTicket:
        self.check(policy)
        ticket: PoolTicket | PrivateTicket
        if sys.platform == "win32" or _is_inside(self.name):
            # A run around us has a place already, and would wait for us for ever if we waited for it.
            ticket = PrivateTicket(_queue_of(self.name, PrivateQueue, _private_queues), policy, self.settings, run_id)
        else:
            ticket = PoolTicket(_queue_of(self.name, PoolQueue, _queues), policy, self.settings, run_id, agent, argv)
        ticket.parent = self.parent
        return ticket


def _queue_of(name: str, kind: type[_Queue], known: weakref.WeakValueDictionary[str, _Queue]) -> _Queue:
    queue = known.get(name)
    if queue is None:
        queue = kind(name)
    with _queues_lock:
        return known.setdefault(name, queue)


def _is_inside(name: str) -> bool:
    if sys.platform == "linux":
        return name in enclosing_pools()
    return False


def _renew_lock() -> None:
    global _queues_lock
    _queues_lock = threading.Lock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_renew_lock)
