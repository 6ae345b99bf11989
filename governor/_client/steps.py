"""Whatever a caller waits for is written once, as steps, which either a thread or an event loop can take.

A step yields the descriptors to wait on, each with READABLE or WRITABLE, and is sent those that are ready. Or it
yields a `Call`. An interrupt or a cancellation is raised inside the steps, so that they clean up in one way for both.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Generator
from typing import Any, NamedTuple, TypeAlias, TypeVar

from governor._client.interrupts import Deferred, allowing, is_in_force
from governor._linux.green import READABLE, SIGNAL_LOOK_S, new_poller
from governor.errors import SandboxNotAvailable

T = TypeVar("T")


class Call(NamedTuple):
    """Something that blocks. An event loop awaits its twin or, if it has none, makes the call on a thread."""

    blocking: Callable[[], Any]
    awaited: Callable[[], Awaitable[Any]] | None = None


Steps: TypeAlias = Generator[dict[int, int] | Call, Any, T]


def drive(steps: Steps[T]) -> T:
    """Take the steps on this thread. What a signal handler raises reaches them only where they wait."""
    with Deferred():
        return _drive(steps)


def _drive(steps: Steps[T]) -> T:
    try:
        wish = next(steps)
        while True:
            try:
                answer = allowing(wish.blocking) if isinstance(wish, Call) else allowing(_wait, wish)
            except BaseException as error:
                wish = steps.throw(error)
            else:
                wish = steps.send(answer)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    finally:
        steps.close()


async def drive_async(steps: Steps[T]) -> T:
    """Take the steps on the running event loop, which they never block."""
    import asyncio

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        raise SandboxNotAvailable(
            "Governor's async calls need asyncio's event loop. Under trio, give the blocking twin to a thread: "
            "await trio.to_thread.run_sync(run_sandboxed, argv)."
        ) from None
    try:
        wish = _step(steps.send, None)
        while True:
            try:
                if isinstance(wish, Call):
                    answer = await (wish.awaited() if wish.awaited else asyncio.to_thread(wish.blocking))
                else:
                    answer = await _ready_async(wish)
            except (Exception, asyncio.CancelledError) as error:
                wish = _step(steps.throw, error)
            else:
                wish = _step(steps.send, answer)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    finally:
        steps.close()


def _step(resume: Callable[[Any], T], value: Any) -> T:
    """A signal handler runs only between two steps, where no `except` of ours can swallow what it raises."""
    with Deferred():
        return resume(value)


def _wait(wishes: dict[int, int]) -> list[int]:
    timeout_ms = SIGNAL_LOOK_S * 1000 if is_in_force() else None
    while True:
        ready = _ready(wishes, timeout_ms)
        if ready:
            return ready


def _ready(wishes: dict[int, int], timeout_ms: int | None) -> list[int]:
    poller = new_poller()
    for fd, wish in wishes.items():
        poller.register(fd, wish)
    return [fd for fd, _ in poller.poll(timeout_ms)]


async def _ready_async(wishes: dict[int, int]) -> list[int]:
    import asyncio

    ready = _ready(wishes, 0)  # In a flood, this first look saves registering for each read.
    if ready:
        await asyncio.sleep(0)
        return ready
    loop = asyncio.get_running_loop()
    woken = asyncio.Event()
    for fd, wish in wishes.items():
        if wish == READABLE:
            loop.add_reader(fd, woken.set)
        else:
            loop.add_writer(fd, woken.set)
    try:
        await woken.wait()
    finally:
        for fd, wish in wishes.items():
            if wish == READABLE:
                loop.remove_reader(fd)
            else:
                loop.remove_writer(fd)
    return _ready(wishes, 0)
