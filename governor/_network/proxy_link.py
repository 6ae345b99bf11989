"""A keeper's side of the proxy, for one box: its listeners, its published ports, and the count of its refusals."""

from __future__ import annotations

import os
import select
import socket
from collections.abc import Callable
from typing import Any, Protocol

from governor import errors
from governor._linux.host_port import chosen_listener
from governor._linux.namespaces import Namespaces
from governor._linux.waiting import Steps, polled, until
from governor._network import sockets
from governor._policy.hosts import proxy_port
from governor._policy.masking import Span, Swaps
from governor._policy.secrets import Values, with_value
from governor._protocol.connection import Connection, Message
from governor._protocol.messages import Error
from governor._protocol.proxying import (
    InnerSockets,
    Knock,
    ListenInside,
    ListenOutside,
    NeedSockets,
    NewValue,
    Refused,
    Rules,
)
from governor._protocol.specs import BoxSpec

_START_S = 120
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
    """It keeps a copy of each listener, so that a new proxy can take over from one that has died.

    A knock on `door` reaches the proxy, and starts one if need be. `view` has the box's namespaces.
    """

    def __init__(
        self, spec: BoxSpec, loop: EventLoop, door: Connection, view: Namespaces, on_refusal: Callable[[str, int], None]
    ) -> None:
        self._spec = spec
        self._door = door
        self._loop = loop
        self._view = view
        self._on_refusal = on_refusal
        self._control: Connection | None = None
        self._answer: Message | None = None
        self._is_connecting = False
        self._is_closed = False
        self._inside: list[socket.socket] = []
        self._published: dict[int, socket.socket] = {}
        self._new_denials = 0
        self._values = spec.secrets or []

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
        self._hand_over(self._inside, self._published)

    def listen(self) -> Steps[None]:
        """Open the policy's ports in the box's network namespace."""
        host_ports = self._spec.policy.host_ports
        try:
            ports = (proxy_port(host_ports), *host_ports)
            made = yield from sockets.listeners_inside(self._view, ports)
        except OSError as error:
            raise errors.SandboxNotAvailable(
                f"allow_hosts and host_ports need a listener in the sandbox's network, and none could be made: "
                f"{error.strerror}. They need room for more processes and open files."
            ) from None
        yield from self.connect()  # The proxy may have died meanwhile.
        self._inside = made
        self._hand_over(self._inside, {})

    def publish(self, port: int, host_port: int = 0) -> Steps[int]:
        yield from self.connect()
        if port not in self._published:
            if len(self._published) >= _MOST_PUBLISHED:
                raise errors.SandboxPolicyError(f"A sandbox can publish at most {_MOST_PUBLISHED} ports.")
            self._published[port] = chosen_listener(host_port) if host_port else sockets.listener(0)
            self._hand_over([], {port: self._published[port]})
        actual = int(self._published[port].getsockname()[1])
        if host_port not in (0, actual):
            raise errors.SandboxPolicyError(f"Port {port} is published already, as the host's port {actual}. Use that.")
        return actual

    def set_secret(self, name: str, value: bytes) -> Steps[None]:
        """Until the proxy has it. If that dies meanwhile, the next one gets the value with its rules."""
        yield from self.connect()
        self._values = with_value(self._values, name, value)
        self._answer = None
        self._tell(NewValue(name, value))
        if not (yield from until(lambda: self._answer, _START_S)):
            raise errors.SandboxNotAvailable("Governor's proxy did not answer. Try it again.")

    def find_secrets(self, text: bytes, callers_values: Values) -> list[Span]:
        return Swaps.hiding(callers_values + self._values).spans(text)

    def catch_up(self) -> None:
        """Read the refusals so far. Call it before a command joins the box, and before one is judged."""
        for _ in range(_MOST_READS):
            if not self._attend():
                break

    def take_new_denials(self) -> int:
        """How many refusals there have been since the last call, whatever commands they were charged to."""
        count = self._new_denials
        self._new_denials = 0
        return count

    def close(self) -> None:
        self._is_closed = True
        self.catch_up()
        self._hang_up()
        self._close_listeners()

    def _knock(self) -> Steps[bool]:
        """False if it is worth another try."""
        door = self._door
        spec = self._spec
        secrets = (spec.policy.secrets, self._values, spec.authority, spec.trusted)
        control, their_fd = Connection.pair()
        self._control = control
        self._answer = None
        try:
            self._tell(Rules(spec.policy.reachable, spec.callers_proxies or {}, *secrets))
            door.tell(Knock(), [their_fd])
            yield from polled(door.flush, _START_S)
        except ConnectionError:
            return True
        finally:
            os.close(their_fd)
        is_in_time = yield from until(lambda: self._answer or not self._control, _START_S)
        return bool(self._answer) or not is_in_time

    def _hand_over(self, inside: list[socket.socket], published: dict[int, socket.socket]) -> None:
        if inside:
            host_ports = self._spec.policy.host_ports
            ports = [sock.getsockname()[1] for sock in inside]
            self._tell(ListenInside([port if port in host_ports else None for port in ports]), inside)
        for port, listener in published.items():
            self._tell(ListenOutside(port), [listener])

    def _tell(self, message: Message, socks: list[socket.socket] | None = None) -> None:
        if self._control:
            try:
                self._control.tell(message, [sock.fileno() for sock in socks or ()])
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
            if isinstance(message, Refused):
                self._new_denials += 1
                self._on_refusal(message.host, message.port)
            elif not isinstance(message, NeedSockets):
                self._answer = message
            elif not self._is_closed:
                self._loop.add(self._send_sockets())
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
        except errors.EXPECTED:
            self._close_listeners()  # Otherwise clients would wait on them for ever.

    def _hang_up(self) -> None:
        if self._control:
            self._loop.forget(self._control.fd)
            self._control.close()
            self._control = None

    def _close_listeners(self) -> None:
        while self._published:
            listener = self._published.popitem()[1]
            listener.shutdown(socket.SHUT_RDWR)  # This stops the proxy's copy too, and at once.
            listener.close()
        while self._inside:
            self._inside.pop().close()
