"""A connection that has left HTTP, to carry a program's streams both ways."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import struct
import sys
import termios
import time
from collections.abc import AsyncIterator

from aiohttp import web

from governor._engine.program import Outlet, bytes_in

_FRAME_HEAD = struct.Struct(">BxxxI")
_BUFFER_BYTES = 1 << 20
_MOST_HEAD_WAIT_S = 10
_LINGER_S = 2


def framed(stream: int, data: bytes, has_terminal: bool) -> bytes:
    """A terminal's output goes as it is. Otherwise each piece says which stream it is from."""
    return data if has_terminal else _FRAME_HEAD.pack(stream, len(data)) + data


def stream_type(has_terminal: bool) -> str:
    return "application/vnd.docker.raw-stream" if has_terminal else "application/vnd.docker.multiplexed-stream"


class Hijacked(asyncio.Protocol, Outlet):
    """Output for a client that has left is dropped, so the program goes on as it would under Docker."""

    def __init__(self, transport: asyncio.Transport, has_terminal: bool, streams: set[int]) -> None:
        self.input = asyncio.StreamReader(_BUFFER_BYTES // 2)
        self.input.set_transport(transport)
        self.closed = asyncio.Event()
        self._transport = transport
        self._socket = transport.get_extra_info("socket")
        self._http = transport.get_protocol()
        self._has_terminal = has_terminal
        self._streams = streams
        self._has_room = asyncio.Event()
        self._has_room.set()
        self._holds_back = True
        self._has_read_head = False
        self._has_all_input = False
        self._is_ending = False

    async def send(self, stream: int, data: bytes) -> None:
        if stream not in self._streams:
            return
        await self._await_head_read()
        if not self._is_ending and not self._transport.is_closing():
            self._transport.write(framed(stream, data, self._has_terminal))
            await self._has_room.wait()

    async def send_from(self, stream: int, fd: int, count: int) -> None:
        """The kernel moves what the socket has room for. Only the rest passes through the engine's memory."""
        if stream not in self._streams or self._has_terminal or not self._is_clear():
            await super().send_from(stream, fd, count)
            return
        self._transport.write(_FRAME_HEAD.pack(stream, count))
        if sys.platform == "linux" and self._is_clear():
            with contextlib.suppress(OSError, AttributeError):  # The socket is full, or this Python has no splice.
                count -= os.splice(fd, self._socket.fileno(), count, flags=os.SPLICE_F_NONBLOCK)
        rest = os.read(fd, count) if count else b""
        if not self._transport.is_closing():
            self._transport.write(rest)
            await self._has_room.wait()

    def _is_clear(self) -> bool:
        """Whether something can be written to the socket itself, ahead of nothing that the transport holds."""
        is_open = self._has_read_head and not self._is_ending and not self._transport.is_closing()
        return is_open and not self._transport.get_write_buffer_size()

    def stop_holding_back(self) -> None:
        self._holds_back = False
        self._has_room.set()

    def close(self) -> None:
        """What has been sent still reaches the client.

        A socket that is closed with input unread gives its client a reset, so one that may still write gets a while.
        """
        if self._is_ending or self._transport.is_closing():
            return
        self._is_ending = True
        self._has_room.set()
        if self._has_all_input:
            self._transport.close()
            return
        self.input.feed_eof()
        self._transport.resume_reading()
        self._transport.write_eof()
        asyncio.get_running_loop().call_later(_LINGER_S, self._transport.close)

    async def _await_head_read(self) -> None:
        """docker-py reads the headers through a buffer and the rest from the socket, and loses what came with them."""
        began = time.monotonic()
        while not self._has_read_head and not self._transport.is_closing():
            waited_s = time.monotonic() - began
            if not bytes_in(self._socket.fileno(), termios.TIOCOUTQ) or waited_s > _MOST_HEAD_WAIT_S:
                self._has_read_head = True
            else:
                await asyncio.sleep(waited_s / 4)

    def data_received(self, data: bytes) -> None:
        if not self._is_ending:
            self.input.feed_data(data)

    def eof_received(self) -> bool:
        self.input.feed_eof()
        self._has_all_input = True
        return not self._is_ending  # The client has no more input, and may still read.

    def pause_writing(self) -> None:
        if self._holds_back:
            self._has_room.clear()

    def resume_writing(self) -> None:
        self._has_room.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.input.feed_eof()
        self._has_room.set()
        self.closed.set()
        self._http.connection_lost(exc)


@contextlib.asynccontextmanager
async def hijacked(request: web.Request, has_terminal: bool, streams: set[int]) -> AsyncIterator[Hijacked]:
    """Take the connection from the HTTP server, once the request's body has been read."""
    transport = request.transport
    if transport is None or transport.is_closing():
        raise ConnectionResetError("The client has left.")
    connection = Hijacked(transport, has_terminal, streams)
    transport.set_protocol(connection)
    transport.set_write_buffer_limits(0)
    transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
    transport.resume_reading()
    status = "101 UPGRADED\r\nConnection: Upgrade\r\nUpgrade: tcp" if "Upgrade" in request.headers else "200 OK"
    transport.write(f"HTTP/1.1 {status}\r\nContent-Type: {stream_type(has_terminal)}\r\n\r\n".encode())
    try:
        yield connection
        connection.close()
        await connection.closed.wait()
    finally:
        if not connection.closed.is_set():
            transport.abort()
