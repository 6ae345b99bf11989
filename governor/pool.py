"""A ceiling over many agents."""

from __future__ import annotations

import sys

from governor._client.exchange import Exchange
from governor._client.settings import backend_name
from governor._client.steps import Steps, drive, drive_async
from governor._policy import limits
from governor._policy.quantities import parse_time
from governor._pool.capacity import Settings, ceiling_of
from governor._text.names import escaped
from governor.errors import SandboxPolicyError

_MOST_NAME_BYTES = 200  # This is counted after escaping. The name of a systemd unit may have 255.
_SETTINGS = ("memory_bytes", "nproc", "cpu_cores", "max_running", "overcommit", "shared_queue", "max_hold_seconds")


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

    def __repr__(self) -> str:
        given = ", ".join(f"{name}={value}" for name, value in settings_of(self).items() if value)
        return f"Pool({self.name!r}, {given})"

    def __reduce__(self) -> tuple[object, ...]:
        return _rebuilt, (self.name, settings_of(self))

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

    def _hold(self, backend: str | None = None) -> Steps[None]:
        exchange = Exchange(backend_name(backend))
        yield from exchange.hold(ceiling_of(self.name, settings_of(self)))
        self._holds.append(exchange)

    def _let_go(self) -> Steps[None]:
        return self._holds.pop().let_go()


def _rebuilt(name: str, settings: Settings) -> Pool:
    return Pool(name, **settings)


def settings_of(pool: Pool) -> Settings:
    return {name: getattr(pool, name) for name in _SETTINGS}


async def enter_on(pool: Pool, backend: str | None) -> None:
    """Begin the pool's `async with` block, on this backend and not on the default one."""
    await drive_async(pool._hold(backend))


def with_shared_queue(pool: Pool) -> Pool:
    return _rebuilt(pool.name, settings_of(pool) | {"shared_queue": True})
