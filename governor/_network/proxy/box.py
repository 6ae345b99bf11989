"""The proxy's side of one box: its control socket, its listeners, and the bound on its connections."""

from __future__ import annotations

import asyncio
import errno
import functools
import socket
from collections.abc import Awaitable, Callable, Sequence

from governor._network.proxy import relay
from governor._network.proxy.conversation import converse
from governor._network.proxy.heads import Failure, Refusal
from governor._network.proxy.routes import Routes, connect, dial
from governor._network.proxy.secrets import Secrets
from governor._network.proxy.streams import READ_BYTES, BoxTurns, Stream, tune
from governor._network.upstream import Upstreams
from governor._policy.hosts import AllowList
from governor._protocol.connection import Connection, Message
from governor._protocol.messages import Error, Value
from governor._protocol.proxying import InnerSockets, ListenInside, ListenOutside, NeedSockets, NewValue, Refused, Rules

Handler = Callable[[Stream], Awaitable[None]]

_LOOPBACK = ("127.0.0.1", "::1")
_LAST_WORDS_S = 1.0
_OUT_OF_FILES_S = 0.1


class ProxiedBox:
    _routes: Routes
    _secrets: Secrets

    def __init__(self, control_fd: int, most_connections: int) -> None:
        self._channel = Connection.adopt(control_fd)
        self._most_connections = most_connections
        self._share = BoxTurns()
        self._loop = self._share.loop
        self._listeners: dict[asyncio.Task[None], tuple[Stream, Handler]] = {}
        self._connections: set[asyncio.Task[None]] = set()
        self._inner_sockets: list[socket.socket] = []
        self._has_sockets_answer = asyncio.Event()
        self._socket_queue = asyncio.Lock()
        self._has_no_backlog = asyncio.Event()
        self._is_over = asyncio.Event()

    async def serve(self) -> None:
        """Until the keeper closes the control socket, or dies."""
        self._loop.add_reader(self._channel.fd, self._read_control)
        try:
            await self._is_over.wait()
            await self._wind_down()
        finally:
            tasks = [*self._listeners, *self._connections]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            self._share.close()
            for sock in self._inner_sockets:
                sock.close()
            self._loop.remove_reader(self._channel.fd)
            self._loop.remove_writer(self._channel.fd)
            self._channel.close()

    async def _wind_down(self) -> None:
        """A program may write to a socket and exit at once, and what it wrote must still arrive."""
        for task, (listener, handler) in self._listeners.items():
            task.cancel()
            try:
                while len(self._connections) < self._most_connections:
                    self._accept(listener, handler)
            except OSError:
                listener.close()
        if self._connections:
            await asyncio.wait(self._connections, timeout=_LAST_WORDS_S)

    def _read_control(self) -> None:
        try:
            for message in self._channel.hear():
                self._obey(message)
        except Exception as error:
            self._tell(Error.of(error))
            self._channel.is_open = False
        if not self._channel.is_open:
            self._loop.remove_reader(self._channel.fd)
            self._is_over.set()

    def _obey(self, message: Message) -> None:
        if isinstance(message, Rules):
            allowed, upstreams = AllowList(message.allow_hosts), Upstreams(message.callers_proxies)
            self._routes, self._secrets = Routes(self._share, allowed, upstreams, self._dial_inside), Secrets(message)
            self._tell(Value())
        elif isinstance(message, NewValue):
            self._secrets.replace(message.name, message.value)
            self._tell(Value())
        elif isinstance(message, ListenInside):
            for port in message.host_ports:
                self._listen(self._converse if port is None else functools.partial(self._relay_outward, port))
        elif isinstance(message, ListenOutside):
            self._listen(functools.partial(self._relay_inward, message.port))
        elif isinstance(message, InnerSockets):
            self._inner_sockets += [socket.socket(fileno=fd) for fd in self._channel.take_fds(message.number)]
            self._has_sockets_answer.set()

    def _tell(self, message: Message) -> None:
        try:
            self._channel.tell(message)
        except OSError:
            pass  # The keeper has gone, which reading will show.
        self._flush()

    def _flush(self) -> None:
        try:
            is_sent = self._channel.flush()
        except OSError:
            is_sent = True
        if is_sent:
            self._loop.remove_writer(self._channel.fd)
            self._has_no_backlog.set()
        else:
            self._loop.add_writer(self._channel.fd, self._flush)
            self._has_no_backlog.clear()

    async def _report(self, refusal: Refusal) -> None:
        self._tell(Refused(refusal.host, refusal.port))
        await self._has_no_backlog.wait()

    def _listen(self, handler: Handler) -> None:
        listener = Stream(self._share, tune(socket.socket(fileno=self._channel.take_fds(1)[0])))
        self._listeners[self._loop.create_task(self._accept_all(listener, handler))] = (listener, handler)

    async def _accept_all(self, listener: Stream, handler: Handler) -> None:
        while True:
            await listener.readable()
            try:
                self._accept(listener, handler)
            except (BlockingIOError, ConnectionAbortedError):
                pass
            except OSError as error:
                if error.errno == errno.EINVAL:  # The keeper has shut a published port.
                    return
                await asyncio.sleep(_OUT_OF_FILES_S)

    def _accept(self, listener: Stream, handler: Handler) -> None:
        stream = Stream(self._share, listener.socket.accept()[0])
        if len(self._connections) >= self._most_connections:
            with stream:
                self._turn_away(stream, speaks_http=handler == self._converse)
            return
        task = self._loop.create_task(_handle(stream, handler))
        self._connections.add(task)
        task.add_done_callback(self._connections.discard)

    def _turn_away(self, stream: Stream, speaks_http: bool) -> None:
        if not speaks_http:
            stream.reset_on_close()
            return
        text = f"This sandbox has {self._most_connections} connections open, which is the most. Close some."
        try:
            stream.socket.send(Failure(503, text).reply())
            stream.socket.recv(READ_BYTES)
        except OSError:
            pass

    async def _converse(self, near: Stream) -> None:
        await converse(near, self._routes, self._secrets, self._report)

    async def _relay_outward(self, port: int, near: Stream) -> None:
        with await dial(self._share, _LOOPBACK, port) as far:
            await relay.tunnel(near, far)

    async def _relay_inward(self, port: int, near: Stream) -> None:
        # A server that was told "localhost" may listen on ::1 alone.
        with await self._dial_inside(_LOOPBACK, port) as far:
            await relay.tunnel(near, far)

    async def _dial_inside(self, addresses: Sequence[str], port: int) -> Stream:
        """Connect to the first of these addresses of the box's own loopback that answers."""
        for address in addresses:
            sock = await self._inner_socket()
            if sock.family == socket.AF_INET6 and ":" not in address:
                address = f"::ffff:{address}"
            try:
                return await connect(self._share, sock, address, port)
            except OSError:
                continue
        raise ConnectionRefusedError

    async def _inner_socket(self) -> socket.socket:
        """An unconnected socket of the box's namespace. Only the keeper can get those, and it sends them in batches."""
        async with self._socket_queue:
            if not self._inner_sockets:
                self._has_sockets_answer.clear()
                self._tell(NeedSockets())
                await self._has_sockets_answer.wait()
            if not self._inner_sockets:
                raise ConnectionResetError
            return self._inner_sockets.pop()


async def _handle(stream: Stream, handler: Handler) -> None:
    with stream:
        try:
            await handler(stream)
        except OSError:
            stream.reset_on_close()
