"""Handing a request to a keeper, written as steps so that a thread or an event loop can do the waiting."""

from __future__ import annotations

import errno
import select
import sys

from governor._client import keepers
from governor._client.pump import READABLE, WRITABLE
from governor.errors import SandboxNotAvailable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Generator, Sequence
    from typing import TypeAlias, TypeVar

    from governor._client.keepers import Keeper
    from governor._protocol.wire import Channel, Message

    T = TypeVar("T")
    Steps: TypeAlias = Generator[tuple[int, int], None, T]  # each yields a descriptor, and what to await on it

_TRIES = 4


class Exchange:
    """It holds its keeper from `begin` until `close`."""

    def __init__(self, backend: str) -> None:
        self._backend = backend
        self.keeper: Keeper | None = None

    def begin(
        self, compose: Callable[[Keeper], tuple[Message, Sequence[int]]], sent: Callable[[], None]
    ) -> Steps[list[Message]]:
        """Send a request, and return the first replies: none if the keeper died with it in hand."""
        failures = 0
        while failures < _TRIES:
            self.close(reusable=False)
            try:
                keeper = self.keeper = keepers.acquire(self._backend)
                failures += not keeper.is_ready  # an idle one that has retired doesn't count
                if not (keeper.is_ready or (yield from _greeting(keeper))):
                    continue
                is_sent = keeper.channel.post(*compose(keeper))
                while not is_sent:
                    yield keeper.channel.fd, WRITABLE
                    is_sent = keeper.channel.flush()
            except ConnectionError:
                failures += self.keeper is None
                continue
            except OSError as error:
                raise _explained(error) from None
            sent()
            replies = yield from replies_on(keeper.channel)
            if replies or not keeper.channel.was_reset:  # a reset proves that the request was never read
                return replies
        raise SandboxNotAvailable(
            "Governor's helper process died as it started. To see why, run: "
            f"{sys.executable} -c 'import governor._keeper.template'"
        )

    def close(self, reusable: bool) -> None:
        keeper, self.keeper = self.keeper, None
        if keeper is not None:
            keepers.release(keeper, reusable and keeper.backend is not None)


def replies_on(channel: Channel) -> Steps[list[Message]]:
    """The next messages; none at the end of the stream."""
    while channel.is_open:
        yield channel.fd, READABLE
        if messages := channel.receive():
            return messages
    return []


def drive(steps: Steps[T]) -> T:
    """Take the steps on this thread."""
    try:
        while True:
            poller = select.poll()
            poller.register(*next(steps))
            poller.poll()
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]


async def drive_async(steps: Steps[T]) -> T:
    """Take the steps on the running event loop."""
    import asyncio

    loop = asyncio.get_running_loop()
    try:
        while True:
            fd, wish = next(steps)
            ready = asyncio.Event()
            (loop.add_reader if wish == READABLE else loop.add_writer)(fd, ready.set)
            try:
                await ready.wait()
            finally:
                (loop.remove_reader if wish == READABLE else loop.remove_writer)(fd)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]


def _greeting(keeper: Keeper) -> Steps[bool]:
    for kind, *details in (yield from replies_on(keeper.channel)):
        if kind == "unborn":
            raise SandboxNotAvailable(
                f"Governor's helper could not fork: {details[0]}. Raise this user's or service's limit on processes."
            )
        if kind == "ready":
            keeper.is_ready, (keeper.backend, keeper.reason) = True, details
    return keeper.is_ready


def _explained(error: OSError) -> OSError:
    if error.errno not in (errno.EMFILE, errno.ETOOMANYREFS):
        return error
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return OSError(
        errno.EMFILE,
        f"Too many open files: each live run holds up to 4, and RLIMIT_NOFILE is {limit}. "
        "Raise it (`ulimit -n`), or queue runs in a Pool with max_running",
    )
