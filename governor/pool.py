"""A ceiling over many agents."""

from __future__ import annotations

import os
import sys
import threading
import weakref

from governor._client.exchange import Exchange
from governor._client.settings import backend_name
from governor._client.steps import Steps, drive, drive_async
from governor._policy import limits
from governor._policy.quantities import parse_time
from governor._pool.admission import Admission, Ticket
from governor._pool.private_queue import PrivateQueue
from governor._pool.tickets import PoolTicket, Settings, capacity_of, late_s_of, refusal_of
from governor._text.names import escaped
from governor.errors import SandboxPolicyError
from governor.policy import SandboxPolicy

_MOST_NAME_BYTES = 200  # escaped; a unit's name may have 255

# Pools of one name share one queue, since a process has one share of a pool, however many objects name it.
_queues: weakref.WeakValueDictionary[tuple[str, bool], Admission] = weakref.WeakValueDictionary()
_queues_lock = threading.Lock()


class Pool:
    """A slice or a parent cgroup that all of one user's processes share by name, with a queue in front of it.

    A run waits its turn until its reservation of memory and its `nproc` fit beside those of the running ones. It may
    then borrow up to its `memory_bytes`, and is held, for `max_hold_seconds` at most, while there is nothing to lend.
    The runs of all the user's processes count, or with `shared_queue=False` only those of this one.
    The ceiling stands while a `with` block or a run uses it, and the last one out removes it.
    """

    def __init__(
        self,
        name: str,
        *,
        memory_bytes: int | None = None,
        nproc: int | None = None,
        cpu_cores: float | None = None,
        max_running: int | None = None,
        overcommit: float = 1.0,
        shared_queue: bool = True,
        max_hold_seconds: float | str = 300,
    ) -> None:
        if not isinstance(name, str) or "\0" in name or not 0 < len(escaped(name)) <= _MOST_NAME_BYTES:
            raise SandboxPolicyError(
                f"A pool's name must be text of 1 to {_MOST_NAME_BYTES} letters and digits, where any other byte "
                f"counts as three, not {name!r:.80}."
            )
        self.name = name.encode(errors="backslashreplace").decode()
        self.memory_bytes: int | None = limits.checked("memory_bytes", memory_bytes)
        self.nproc: int | None = limits.checked("nproc", nproc)
        self.cpu_cores: float | None = limits.checked("cpu_cores", cpu_cores)
        self.max_running = max_running
        if max_running is not None:
            self.max_running = int(limits.checked_number("max_running", max_running, 1, 10**9, whole=True))
        self.overcommit = limits.checked_number("overcommit", overcommit, 0.01, 10**6, whole=False)
        self._ceiling = {name: getattr(self, name) for name in ("name", "memory_bytes", "nproc", "cpu_cores")}
        if not isinstance(shared_queue, bool):
            raise SandboxPolicyError(f"shared_queue must be true or false, not {shared_queue!r:.80}.")
        self.shared_queue = shared_queue
        if isinstance(max_hold_seconds, str):
            try:
                max_hold_seconds = parse_time(max_hold_seconds)
            except SandboxPolicyError as error:
                raise SandboxPolicyError(f"max_hold_seconds: {error}") from None
        self.max_hold_seconds = limits.checked_number("max_hold_seconds", max_hold_seconds, 0, 10**9, whole=False)
        self._holds: list[Exchange] = []
        self._parent: str | None = None  # See `_for_fork_of`.

    def __repr__(self) -> str:
        given = ", ".join(f"{name}={value}" for name, value in self._settings().items() if value)
        return f"Pool({self.name!r}, {given})"

    def __reduce__(self) -> tuple[object, ...]:
        return _rebuilt, (self.name, self._settings())

    def __enter__(self) -> Pool:
        if sys.platform != "win32":
            drive(self._hold())
        return self

    def __exit__(self, *error: object) -> None:
        if self._holds:
            drive(self._let_go())

    async def __aenter__(self) -> Pool:
        if sys.platform != "win32":
            await drive_async(self._hold())
        return self

    async def __aexit__(self, *error: object) -> None:
        if self._holds:
            await drive_async(self._let_go())

    def _settings(self) -> Settings:
        names = ("memory_bytes", "nproc", "cpu_cores", "max_running", "overcommit", "shared_queue", "max_hold_seconds")
        return {name: getattr(self, name) for name in names}

    def _with_shared_queue(self) -> Pool:
        return _rebuilt(self.name, self._settings() | {"shared_queue": True})

    def _for_fork_of(self, sandbox_id: str) -> Pool:
        """The same pool, for a sandbox that this one waits for, and so can't make room for."""
        pool = _rebuilt(self.name, self._settings())
        pool._parent = sandbox_id
        return pool

    def _check(self, policy: SandboxPolicy) -> None:
        """Raises if a run with this policy could never fit."""
        # Only an operator can have made room for it. A queue itself finds out if one has taken room away.
        if refusal_of(self.name, policy, self._settings(), {}) and (
            refusal := refusal_of(self.name, policy, self._settings(), _operators_changes(self.name))
        ):
            raise refusal

    def _ticket(self, policy: SandboxPolicy, run_id: str, agent: str, argv: list[bytes]) -> Ticket:
        self._check(policy)
        ticket: Ticket
        if sys.platform != "win32" and not _is_inside(self.name):
            ticket = PoolTicket(_queue_of(self.name, is_private=False), policy, self._settings(), run_id, agent, argv)
        else:
            # A run around us has a place already, and would wait for us for ever if we waited for it. Nothing is lent
            # to these, so each counts with its whole ceiling.
            need = (policy.memory_bytes or 0, policy.nproc or 0, 1)
            capacity = tuple(map(max, capacity_of(self._settings()), need))
            ticket = Ticket(_queue_of(self.name, is_private=True), need, capacity, late_s_of(policy))
            ticket.run_id = run_id
        ticket.parent = self._parent
        return ticket

    def _hold(self) -> Steps[None]:
        exchange = Exchange(backend_name(None))
        yield from exchange.hold(self._ceiling)
        self._holds.append(exchange)

    def _let_go(self) -> Steps[None]:
        return self._holds.pop().let_go()


def _rebuilt(name: str, settings: Settings) -> Pool:
    return Pool(name, **settings)


def _queue_of(name: str, is_private: bool) -> Admission:
    """A private queue knows nothing of other processes, or of operators."""
    if (queue := _queues.get((name, is_private))) is None:
        if is_private or sys.platform == "win32":
            queue = PrivateQueue(name)
        else:
            from governor._pool.queue import PoolQueue

            queue = PoolQueue(name)
    with _queues_lock:
        return _queues.setdefault((name, is_private), queue)


def _operators_changes(name: str) -> Settings:
    if sys.platform == "win32":
        return {}
    from governor._pool.membership import changes_in_force

    return changes_in_force(name)


def _is_inside(name: str) -> bool:
    if sys.platform != "linux":
        return False
    from governor._state.nesting import enclosing_pools

    return name in enclosing_pools()


def _renew_lock() -> None:
    global _queues_lock
    _queues_lock = threading.Lock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_renew_lock)
