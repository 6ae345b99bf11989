"""A ceiling over many agents."""

from __future__ import annotations

import sys
import threading
import weakref

from governor import errors
from governor._client.admission import Admission, Ticket
from governor._client.exchange import Exchange, drive, drive_async, replies_on
from governor._client.settings import backend_name
from governor._values import limits
from governor._values.names import escaped
from governor._values.quantities import format_size
from governor.errors import SandboxPolicyError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from governor._client.admission import Amounts
    from governor._client.exchange import Steps

_MOST_NAME_BYTES = 200  # escaped; a unit's name may have 255
_UNBOUNDED = float("inf")

# Pools of one name share one queue, since admission is per process and not per object.
_queues: weakref.WeakValueDictionary[str, Admission] = weakref.WeakValueDictionary()
_queues_lock = threading.Lock()


class Pool:
    """A slice or a parent cgroup that all of one user's processes share by name, with a queue in each process.

    A run waits, first come first served, until its `memory_bytes` and `nproc` fit beside those of the running ones.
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
        self._capacity = (
            (self.memory_bytes or _UNBOUNDED) * self.overcommit,
            (self.nproc or _UNBOUNDED) * self.overcommit,
            self.max_running or _UNBOUNDED,
        )
        with _queues_lock:
            self._queue = _queues.setdefault(self.name, Admission(self._capacity))
        self._holds: list[Exchange] = []

    def __repr__(self) -> str:
        given = ", ".join(f"{name}={value}" for name, value in self._settings().items() if value is not None)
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

    def _settings(self) -> dict[str, float | None]:
        names = ("memory_bytes", "nproc", "cpu_cores", "max_running", "overcommit")
        return {name: getattr(self, name) for name in names}

    def _need(self, memory_bytes: int | None, nproc: int | None) -> Amounts:
        """What a run with these limits takes of the pool. Raises if that could never fit."""
        room_bytes, room_tasks, _ = self._capacity
        if (memory_bytes or 0) > room_bytes:
            asked = f"memory_bytes of {format_size(memory_bytes or 0)}, and it has {format_size(room_bytes)}"
        elif (nproc or 0) > room_tasks:
            asked = f"nproc of {nproc}, and it has {room_tasks:g}"
        else:
            return (memory_bytes or 0, nproc or 0, 1)
        raise SandboxPolicyError(
            f"This run can never fit in pool {self.name!r}: it asks for {asked}. "
            "Lower the run's limit, or raise the pool's limit or its overcommit."
        )

    def _ticket(self, memory_bytes: int | None, nproc: int | None) -> Ticket:
        return Ticket(self._queue, self._need(memory_bytes, nproc), self._capacity)

    def _hold(self) -> Steps[None]:
        """A keeper is the member for us, so that the pool is removed even if this process is killed."""
        exchange = Exchange(backend_name(None))
        try:
            for kind, *details in (yield from exchange.begin(lambda _: (("hold", self._ceiling), ()), lambda: None)):
                if kind == "error":
                    raise errors.unpack(details[0])
        except BaseException:
            exchange.close(reusable=False)
            raise
        self._holds.append(exchange)

    def _let_go(self) -> Steps[None]:
        exchange, replies = self._holds.pop(), []
        try:
            assert exchange.keeper
            exchange.keeper.channel.send(("release",))
            replies = yield from replies_on(exchange.keeper.channel)
        except OSError:
            pass  # it has died, and its template has left the pool for it
        finally:
            exchange.close(reusable=replies == [("done",)])


def _rebuilt(name: str, settings: dict[str, int]) -> Pool:
    return Pool(name, **settings)
