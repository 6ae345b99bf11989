"""The proxy's side of one box: its control socket, its listeners, and the bound on its connections."""

from __future__ import annotations

import asyncio
import errno
import functools
import socket
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NamedTuple

from governor._network.addresses import MadeUpAddresses
from governor._network.gateway import DNS_PORT
from governor._network.proxy import relay
from governor._network.proxy.heads import Endpoint, Failure
from governor._network.proxy.names import Resolver
from governor._network.proxy.outward import HTTP_PORT, Outward
from governor._network.proxy.routes import Routes, connect, dial
from governor._network.proxy.secrets import Secrets
from governor._network.proxy.streams import READ_BYTES, BoxTurns, Stream, tune
from governor._policy.hosts import GATEWAY_ADDRESS
from governor._protocol.connection import Connection, Message
from governor._protocol.messages import Error, Value
from governor._protocol.proxying import (
    CatchUp,
    Greeting,
    InnerSockets,
    ListenAtGateway,
    ListenInside,
    ListenOutside,
    NeedSockets,
    NewValue,
    Rules,
    Unreached,
)

_LOOPBACK = ("127.0.0.1", "::1")
_LAST_WORDS_S = 1.0
_OUT_OF_FILES_S = 0.1


class _Service(NamedTuple):
    """What is done with one connection, and whether the rules still allow that."""

    serve: Callable[[Stream], Awaitable[None]]
    is_allowed: Callable[[], bool] = lambda: True


class _Listener(NamedTuple):
    stream: Stream
    service_for: Callable[[Stream], _Service]
    host_port: int | None = None  # This is set if it leads to that port of the host's loopback.


class ProxiedBox:
    _secrets: Secrets  # The greeting sets it.

    def __init__(self, control_fd: int, most_connections: int) -> None:
        self._channel = Connection.adopt(control_fd)
        self._most_connections = most_connections
        self._share = BoxTurns()
        self._loop = self._share.loop
        self._has_no_backlog = asyncio.Event()
        self._is_over = asyncio.Event()
        self._routes = Routes(self._share)
        self._addresses = MadeUpAddresses()
        self._resolver = Resolver(self._routes, self._addresses, self._tell, self._has_no_backlog)
        self._host_ports: tuple[int, ...] = ()
        self._listeners: dict[asyncio.Task[None], _Listener] = {}
        self._connections: dict[asyncio.Task[None], tuple[Stream, _Service]] = {}
        self._other_tasks: set[asyncio.Task[None]] = set()
        self._inner_sockets: list[socket.socket] = []
        self._has_sockets_answer = asyncio.Event()
        self._socket_queue = asyncio.Lock()

    async def serve(self) -> None:
        """Until the keeper closes the control socket, or dies."""
        self._loop.add_reader(self._channel.fd, self._read_control)
        try:
            await self._is_over.wait()
            await self._wind_down()
        finally:
            await _cancel([*self._listeners, *self._connections, *self._other_tasks])
            self._share.close()
            for sock in self._inner_sockets:
                sock.close()
            self._loop.remove_reader(self._channel.fd)
            self._loop.remove_writer(self._channel.fd)
            self._channel.close()

    async def _wind_down(self) -> None:
        """A program may write to a socket and exit at once, and what it wrote must still arrive."""
        self._accept_those_waiting()
        for task in self._listeners:
            task.cancel()
        if self._connections:
            await asyncio.wait(self._connections, timeout=_LAST_WORDS_S)

    # The control socket.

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
        if isinstance(message, CatchUp):
            self._accept_those_waiting()
            self._loop.call_soon(self._tell, message)  # By then each new connection's task has had its first step.
        elif isinstance(message, Greeting):
            self._secrets = Secrets(message)
            for name, address in message.addresses:
                self._addresses.add(name, address)
        elif isinstance(message, Rules):
            self._routes.follow(message)
            self._resolver.members = message.members
            self._host_ports = message.host_ports
            self._start(self._close_what_is_not_allowed())
        elif isinstance(message, NewValue):
            self._secrets.replace(message.name, message.value)
            self._tell(Value())
        elif isinstance(message, ListenAtGateway):
            self._listen(self._for_gateway)
            self._start(self._resolver.serve_udp(Stream(self._share, self._take_socket())))
        elif isinstance(message, ListenInside):
            for _ in range(message.number):
                self._listen(functools.partial(self._for_host_port, message.port), message.port)
        elif isinstance(message, ListenOutside):
            inward = _Service(functools.partial(self._relay_inward, message.port))
            self._listen(lambda _: inward)
        elif isinstance(message, InnerSockets):
            self._inner_sockets += [self._take_socket() for _ in range(message.number)]
            self._has_sockets_answer.set()

    def _take_socket(self) -> socket.socket:
        return socket.socket(fileno=self._channel.take_fds(1)[0])

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(work)
        self._other_tasks.add(task)
        task.add_done_callback(self._other_tasks.discard)

    async def _close_what_is_not_allowed(self) -> None:
        doomed = []
        for task, listener in list(self._listeners.items()):
            if listener.host_port and listener.host_port not in self._host_ports:
                del self._listeners[task]
                listener.stream.close()
                doomed.append(task)
        for task, (stream, service) in self._connections.items():
            if not task.done() and not service.is_allowed():
                stream.reset_on_close()
                doomed.append(task)
        await _cancel(doomed)
        self._tell(Value())

    def _tell(self, message: Message) -> None:
        if not self._channel.is_open and not isinstance(message, Error):
            self._has_no_backlog.set()
            return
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

    # Accepting connections.

    def _listen(self, service_for: Callable[[Stream], _Service], host_port: int | None = None) -> None:
        listener = _Listener(Stream(self._share, tune(self._take_socket())), service_for, host_port)
        self._listeners[self._loop.create_task(self._accept_all(listener))] = listener

    async def _accept_all(self, listener: _Listener) -> None:
        while True:
            await listener.stream.readable()
            try:
                self._accept(listener)
            except (BlockingIOError, ConnectionAbortedError):
                pass
            except OSError as error:
                if error.errno == errno.EINVAL:  # The keeper has shut a published port.
                    return
                await asyncio.sleep(_OUT_OF_FILES_S)

    def _accept_those_waiting(self) -> None:
        for listener in self._listeners.values():
            try:
                while len(self._connections) < self._most_connections:
                    self._accept(listener)
            except OSError:
                pass  # None is left.

    def _accept(self, listener: _Listener) -> None:
        stream = Stream(self._share, listener.stream.socket.accept()[0])
        if len(self._connections) >= self._most_connections:
            with stream:
                self._turn_away(stream)
            return
        service = listener.service_for(stream)
        task = self._loop.create_task(_serve(stream, service))
        self._connections[task] = (stream, service)
        task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Task[None]) -> None:
        stream, _ = self._connections.pop(task)
        stream.close()

    def _turn_away(self, stream: Stream) -> None:
        text = f"This sandbox has {self._most_connections} connections open, which is the most. Close some."
        if self._has_no_backlog.is_set():
            self._tell(Unreached(text))
        if stream.socket.getsockname()[1] != HTTP_PORT:
            stream.reset_on_close()
            return
        try:
            stream.socket.send(Failure(503, text).reply())
            stream.socket.recv(READ_BYTES)
        except OSError:
            pass

    # The three kinds of connection.

    def _for_gateway(self, near: Stream) -> _Service:
        address, port = near.socket.getsockname()[:2]
        if "." in address:
            address = address.removeprefix("::ffff:")
        if (address, port) == (GATEWAY_ADDRESS, DNS_PORT):
            return _Service(self._resolver.serve_tcp)
        if address == GATEWAY_ADDRESS and port in self._host_ports:
            return self._for_host_port(port, near)
        target = Endpoint(self._addresses.name_at(address) or address, port)
        outward = Outward(target, self._routes, self._secrets, self._tell, self._has_no_backlog)
        return _Service(outward.serve, outward.is_allowed)

    def _for_host_port(self, port: int, _: Stream) -> _Service:
        return _Service(functools.partial(self._relay_to_host, port), lambda: port in self._host_ports)

    async def _relay_to_host(self, port: int, near: Stream) -> None:
        with await dial(self._share, _LOOPBACK, port) as far:
            await relay.tunnel(near, far)

    async def _relay_inward(self, port: int, near: Stream) -> None:
        with await self._dial_inside(port) as far:
            await relay.tunnel(near, far)

    async def _dial_inside(self, port: int) -> Stream:
        """Connect to the box's own loopback. A server that was told "localhost" may listen on ::1 alone."""
        for address in _LOOPBACK:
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


async def _serve(stream: Stream, service: _Service) -> None:
    try:
        await service.serve(stream)
    except OSError:
        stream.reset_on_close()


async def _cancel(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
