"""Sockets that take turns box by box, so that a box with a thousand busy connections counts as one."""

from __future__ import annotations

import asyncio
import contextlib
import os
import select
import socket
import struct
from typing import Self

from governor._linux.constants import TCP_NOTSENT_LOWAT

READ_BYTES = 16 << 10
_EVENTS_PER_TURN = 4
_LINGER_S = 2.0
_UNSENT_BYTES = 512 << 10  # Without this bound the kernel queues megabytes for each peer that doesn't read.
_BROKEN = select.EPOLLERR | select.EPOLLHUP
_OPTIONS = (
    (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
    (socket.IPPROTO_TCP, TCP_NOTSENT_LOWAT, _UNSENT_BYTES),
    # A quiet stream may last for hours, so only keep-alive probes can tell that its peer has gone.
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60),
)


def tune(sock: socket.socket) -> socket.socket:
    """Set the options of a relayed connection. Connections that a listener accepts inherit the listener's."""
    for option in _OPTIONS:
        sock.setsockopt(*option)
    return sock


class BoxTurns:
    """One box's share of the proxy. Its sockets are in an epoll of their own, which is one event to the loop."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.epoll = select.epoll()
        self.streams: dict[int, Stream] = {}
        self.held_bytes = 0
        self._queue = asyncio.Lock()
        self.loop.add_reader(self.epoll.fileno(), self._take_turn)

    async def next_turn(self) -> None:
        """Wait for the box's turn, before work that needs no read.

        One waiting task goes on in each round of the loop.
        """
        async with self._queue:
            await asyncio.sleep(0)

    def close(self) -> None:
        for stream in list(self.streams.values()):
            stream.close()
        self.loop.remove_reader(self.epoll.fileno())
        self.epoll.close()

    def _take_turn(self) -> None:
        for fd, events in self.epoll.poll(0, _EVENTS_PER_TURN):
            self.streams[fd].wake(events)


class Stream:
    """A non-blocking socket. Every read first waits for the box's turn, even when there is data."""

    def __init__(self, share: BoxTurns, sock: socket.socket) -> None:
        sock.setblocking(False)
        self.share = share
        self.socket = sock
        self.fd = sock.fileno()
        self._waiters: dict[int, asyncio.Future[None]] = {}
        self._is_registered = False
        share.streams[self.fd] = self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def readable(self) -> asyncio.Future[None]:
        return self._wait(select.EPOLLIN)

    def writable(self) -> asyncio.Future[None]:
        return self._wait(select.EPOLLOUT)

    def peer_finished(self) -> asyncio.Future[None]:
        """Done when the peer will send no more, whether or not all that it sent has been read."""
        return self._wait(select.EPOLLRDHUP)

    def ended(self) -> asyncio.Future[None]:
        """Done when both directions are shut, or the connection is broken."""
        return self._wait(select.EPOLLHUP)

    async def connect(self, address: tuple[str, int], timeout_s: float) -> None:
        try:
            self.socket.connect(address)
        except BlockingIOError:
            async with asyncio.timeout(timeout_s):
                await self.writable()
            if code := self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise OSError(code, os.strerror(code)) from None

    async def read(self, most_bytes: int = READ_BYTES) -> bytes:
        while True:
            await self.readable()
            try:
                return self.socket.recv(most_bytes)
            except BlockingIOError:
                pass

    async def write(self, data: bytes) -> None:
        rest = memoryview(data)
        self.share.held_bytes += len(data)
        try:
            while rest:
                try:
                    rest = rest[self.socket.send(rest) :]
                except BlockingIOError:
                    await self.writable()
        finally:
            self.share.held_bytes -= len(data)

    def finish(self) -> None:
        """Tell the peer that nothing more will come."""
        try:
            self.socket.shutdown(socket.SHUT_WR)
        except OSError:
            pass

    async def linger(self) -> None:
        """Call this after the last reply.

        Closing with unread data resets the connection, and a client that is still sending would miss that reply.
        """
        self.finish()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_S):
                while await self.read():
                    pass

    def reset_on_close(self) -> None:
        """Make `close` reset the connection, so that the peer can't take a cut-off stream for a complete one."""
        if self.share.streams.get(self.fd) is self:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def close(self) -> None:
        if self.share.streams.get(self.fd) is not self:
            return
        del self.share.streams[self.fd]
        # Closing a listener would not remove it from the epoll, because the keeper holds a copy of it.
        if self._is_registered:
            self.share.epoll.unregister(self.fd)
        self.socket.close()
        while self._waiters:
            self._waiters.popitem()[1].cancel()

    def wake(self, events: int) -> None:
        for event in list(self._waiters):
            if events & (event | _BROKEN) and not (waiter := self._waiters.pop(event)).done():
                waiter.set_result(None)
        if self._waiters:
            self._arm()

    def _wait(self, event: int) -> asyncio.Future[None]:
        waiter = self._waiters[event] = self.share.loop.create_future()
        self._arm()
        return waiter

    def _arm(self) -> None:
        arm = self.share.epoll.modify if self._is_registered else self.share.epoll.register
        arm(self.fd, sum(self._waiters) | select.EPOLLONESHOT)
        self._is_registered = True
