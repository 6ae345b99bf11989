"""A keeper's side of the proxy, for one box: its rules, its gateway, its listeners and its published ports."""

from __future__ import annotations

import contextlib
import os
import select
import socket
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from governor import errors
from governor._linux.namespaces import Namespaces
from governor._linux.waiting import Steps, polled, until
from governor._network import sockets
from governor._network.addresses import MadeUpAddresses
from governor._network.door import door_of_own_proxy
from governor._network.gateway import Gateway, make_gateway
from governor._network.upstream import Upstreams
from governor._policy.masking import Span, Swaps
from governor._policy.secrets import Values, with_value
from governor._protocol.connection import Connection, Message
from governor._protocol.messages import Error
from governor._protocol.proxying import (
    CatchUp,
    Greeting,
    InnerSockets,
    Knock,
    ListenAtGateway,
    ListenInside,
    ListenOutside,
    Named,
    NeedSockets,
    NewValue,
    Refused,
    Rules,
    Unreached,
)
from governor._protocol.specs import BoxSpec

_START_S = 120
_CATCH_UP_S = 1.0  # A proxy that has been stopped must not hold up a result for longer.
_MOST_TRIES = 3
_MOST_PUBLISHED = 100
_MOST_READS = 16  # Together they take more than a control socket holds, and a flood can't prolong them.


class EventLoop(Protocol):
    """What a link needs of the keeper's loop."""

    def watch(self, fd: int, callback: Callable[[], object], mask: int) -> None: ...
    def forget(self, fd: int) -> None: ...
    def add(self, task: Steps[Any]) -> None: ...
    def stir(self) -> None: ...


class ProxyLink:
    """It keeps a copy of each socket and of each made-up address, so that a new proxy can take over from a dead one.

    A knock on `door` reaches the proxy, and starts one if need be. `view` has the box's namespaces, once they exist.
    """

    def __init__(
        self,
        spec: BoxSpec,
        loop: EventLoop,
        door: Connection,
        view: Namespaces,
        on_report: Callable[[Refused | Unreached], None],
    ) -> None:
        self.rules = Rules(reachable=(), host_ports=(), callers_proxies={}, members={})
        self._spec = spec
        self._door = door
        self._loop = loop
        self._view = view
        self._on_report = on_report
        self._control: Connection | None = None
        self._answer: Message | None = None
        self._is_connecting = False
        self._is_closed = False
        self._gateway: Gateway | None = None
        self._inside: dict[int, list[socket.socket]] = {}  # These are the listeners for each of `host_ports`.
        self._published: dict[int, socket.socket] = {}
        self._addresses = MadeUpAddresses()
        self._values = spec.secrets or []
        self._catch_ups_sent = 0
        self._catch_ups_answered = 0

    def connect(self) -> Steps[None]:
        """Until the proxy has accepted the rules. It is started if need be."""
        yield from until(lambda: not self._is_connecting)
        if self._control:
            return
        self._is_connecting = True
        try:
            for _ in range(_MOST_TRIES):  # A proxy that is just being killed may still take the knock.
                if (yield from self._knock()):
                    break
            if self._answer is None:
                raise errors.SandboxNotAvailable("Governor's proxy died, or did not answer. Try it again.")
            if isinstance(self._answer, Error):
                raise self._answer.exception()
        except BaseException:
            self._hang_up()
            raise
        finally:
            self._is_connecting = False
            self._loop.stir()
        if self._gateway:
            self._tell(ListenAtGateway(), [self._gateway.listener, self._gateway.resolver])
        for port, listeners in self._inside.items():
            self._tell(ListenInside(port, len(listeners)), listeners)
        for port, listener in self._published.items():
            self._tell(ListenOutside(port), [listener])

    def opened_gateway(self) -> Steps[Gateway]:
        if not self._gateway:
            gateway = yield from make_gateway(self._view)
            self._gateway = gateway
            self._tell(ListenAtGateway(), [gateway.listener, gateway.resolver])
        return self._gateway

    def change(self, rules: Rules, alongside: Steps[None] | None = None) -> Steps[None]:
        """Put new rules in force. If they can't be, or if the steps `alongside` raise, the old ones stay.

        A proxy that is too slow to confirm them raises too. They are then in `rules`, and it will follow them.
        """
        Upstreams(rules.callers_proxies)  # This raises for a proxy that can't be used.
        yield from self.connect()
        if rules.reachable or rules.host_ports:
            yield from self.opened_gateway()
        on_loopback = set() if self._spec.furnishing else set(rules.host_ports)
        added = yield from sockets.listeners_inside(self._view, on_loopback - self._inside.keys())
        try:
            if alongside:
                yield from alongside
        except BaseException:
            for listeners in added.values():
                _close_all(listeners)
            raise
        self.rules = rules
        for port in self._inside.keys() - on_loopback:
            _close_all(self._inside.pop(port))
        for port, listeners in added.items():
            self._inside[port] = listeners
            self._tell(ListenInside(port, len(listeners)), listeners)
        yield from self._ask(rules)

    def publish(self, port: int, host_port: int = 0) -> Steps[int]:
        yield from self.connect()
        if port not in self._published:
            if len(self._published) >= _MOST_PUBLISHED:
                raise errors.SandboxPolicyError(f"A sandbox can publish at most {_MOST_PUBLISHED} ports.")
            self._published[port] = sockets.listener_on_host(host_port)
            self._tell(ListenOutside(port), [self._published[port]])
        actual = int(self._published[port].getsockname()[1])
        if host_port not in (0, actual):
            raise errors.SandboxPolicyError(f"Port {port} is published already, as the host's port {actual}. Use that.")
        return actual

    def set_secret(self, name: str, value: bytes) -> Steps[None]:
        self._values = with_value(self._values, name, value)
        return self._ask(NewValue(name, value))

    def find_secrets(self, text: bytes, callers_values: Values) -> list[Span]:
        return Swaps.hiding(callers_values + self._values).spans(text)

    def read_reports(self) -> None:
        """Read what the proxy has reported so far."""
        for _ in range(_MOST_READS):
            if not self._attend():
                break

    def catch_up(self) -> Steps[None]:
        """Wait for the proxy's reports. A program can connect and exit before the proxy has seen its connection."""
        if self._gateway and self._control:
            self._catch_ups_sent += 1
            number = self._catch_ups_sent
            self._tell(CatchUp(number))
            yield from until(lambda: self._catch_ups_answered >= number, _CATCH_UP_S)

    def close(self) -> None:
        self._is_closed = True
        self.read_reports()
        self._hang_up()
        self._close_sockets()

    def _ask(self, request: Rules | NewValue) -> Steps[None]:
        """Until the proxy has done it. If that dies meanwhile, the next one is told the same as it is greeted."""
        yield from self.connect()
        self._answer = None
        self._tell(request)
        if not (yield from until(lambda: self._answer, _START_S)):
            raise errors.SandboxNotAvailable(
                "Governor's proxy has been sent the change, and has not confirmed it. See whether it has been stopped."
            )
        if isinstance(self._answer, Error):
            raise self._answer.exception()

    def _knock(self) -> Steps[bool]:
        """False if it is worth another try."""
        spec = self._spec
        control, their_fd = Connection.pair()
        self._control = control
        self._answer = None
        try:
            addresses = self._addresses.entries()
            self._tell(Greeting(spec.policy.secrets, self._values, spec.authority, spec.trusted, addresses))
            self._tell(self.rules)
            try:
                yield from _knock_on(self._door, their_fd)
            except ConnectionError:  # The template has died, and no proxy of its is left.
                with contextlib.closing(door_of_own_proxy()) as door:
                    yield from _knock_on(door, their_fd)
        finally:
            os.close(their_fd)
        is_in_time = yield from until(lambda: self._answer or not self._control, _START_S)
        return bool(self._answer) or not is_in_time

    def _tell(self, message: Message, socks: Sequence[socket.socket] = ()) -> None:
        """A proxy that is being greeted gets no socket yet, since `connect` then hands it all of them."""
        if self._control and not (socks and self._is_connecting):
            try:
                self._control.tell(message, [sock.fileno() for sock in socks])
            except OSError:
                pass  # The proxy has died, which reading will show.
            self._watch(self._control)

    def _watch(self, control: Connection) -> None:
        events = select.POLLIN | select.POLLOUT if control.backlog_bytes else select.POLLIN
        self._loop.watch(control.fd, self._attend, events)

    def _attend(self) -> bool:
        """True if a message came."""
        control = self._control
        if not control:
            return False
        messages = control.hear()
        for message in messages:
            self._take(message)
        if not control.is_open:
            self._hang_up()
            if not self._is_connecting and not self._is_closed:
                self._loop.add(self._reconnect())
        elif control.backlog_bytes:
            try:
                control.flush()
            except OSError:
                pass
            self._watch(control)
        return bool(messages)

    def _take(self, message: Message) -> None:
        if isinstance(message, (Refused, Unreached)):
            self._on_report(message)
        elif isinstance(message, Named):
            self._addresses.add(message.name, message.address)
        elif isinstance(message, CatchUp):
            self._catch_ups_answered = message.number
        elif not isinstance(message, NeedSockets):
            self._answer = message
        elif not self._is_closed:
            self._loop.add(self._send_sockets())

    def _send_sockets(self) -> Steps[None]:
        try:
            made = yield from sockets.unconnected_inside(self._view)
        except errors.EXPECTED:
            made = []
        self._tell(InnerSockets(len(made)), made)
        for sock in made:
            sock.close()

    def _reconnect(self) -> Steps[None]:
        try:
            yield from self.connect()
        except errors.EXPECTED as error:
            self._answer = Error.of(error)
            self._close_sockets()  # Otherwise clients would wait on them for ever.

    def _hang_up(self) -> None:
        self._catch_ups_answered = self._catch_ups_sent
        if self._control:
            self._loop.forget(self._control.fd)
            self._control.close()
            self._control = None

    def _close_sockets(self) -> None:
        while self._published:
            listener = self._published.popitem()[1]
            listener.shutdown(socket.SHUT_RDWR)  # This stops the proxy's copy too, and at once.
            listener.close()
        while self._inside:
            _close_all(self._inside.popitem()[1])
        if self._gateway:
            _close_all(self._gateway)
            self._gateway = None


def _knock_on(door: Connection, control_fd: int) -> Steps[None]:
    door.tell(Knock(), [control_fd])
    yield from polled(door.flush, _START_S)


def _close_all(socks: Sequence[socket.socket]) -> None:
    for sock in socks:
        sock.close()
