"""The proxy's main loop. It serves the boxes that keepers hand it, and exits once it has had none for a while."""

from __future__ import annotations

import asyncio
import resource
import signal

from governor._network.proxy.box import ProxiedBox
from governor._protocol.connection import Connection

_IDLE_S = 30.0
_MOST_CONNECTIONS = 1024


def main(door: Connection) -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)  # Unlike send, splice has no flag that suppresses SIGPIPE.
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    # A connection takes two descriptors, and one box may use a quarter of the proxy's descriptors.
    asyncio.run(_Proxy(door, min(_MOST_CONNECTIONS, files // 8)).serve())


class _Proxy:
    def __init__(self, door: Connection, most_connections: int) -> None:
        self._door = door
        self._most_connections = most_connections
        self._boxes: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()

    async def serve(self) -> None:
        asyncio.get_running_loop().add_reader(self._door.fd, self._answer_door)
        while self._boxes or self._door.is_open:
            self._changed.clear()
            try:
                await asyncio.wait_for(self._changed.wait(), None if self._boxes else _IDLE_S)
            except TimeoutError:
                if not self._boxes:
                    break
        # A keeper that knocks from now on is served by the next proxy.
        asyncio.get_running_loop().remove_reader(self._door.fd)

    def _answer_door(self) -> None:
        try:
            self._door.receive()
        except OSError:
            return  # There was no descriptor to spare. The keeper that knocked sees its control socket close.
        for fd in self._door.take_fds(len(self._door.fds)):
            task = asyncio.create_task(self._serve_box(fd))
            self._boxes.add(task)
            task.add_done_callback(self._forget)
        if not self._door.is_open:
            asyncio.get_running_loop().remove_reader(self._door.fd)
        self._changed.set()

    async def _serve_box(self, control_fd: int) -> None:
        await ProxiedBox(control_fd, self._most_connections).serve()

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._boxes.remove(task)
        self._changed.set()
