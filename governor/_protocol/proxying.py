"""What a keeper and the proxy say to each other. `governor._egress` gives the order."""

from __future__ import annotations

from governor._protocol.connection import Message


class Knock(Message):
    """Through the door, with a box's control socket."""


class Rules(Message):
    """The first message on a control socket. It gets a Value or an Error."""

    allow_hosts: tuple[str, ...]
    callers_proxies: dict[str, str]


class ListenInside(Message):
    """With a listener of the box's namespace for each port of the host that one leads to. None is the HTTP proxy."""

    host_ports: list[int | None]


class ListenOutside(Message):
    """With a listener on the host that is to lead to this port in the box."""

    port: int


class NeedSockets(Message):
    pass


class InnerSockets(Message):
    """With unconnected sockets of the box's namespace."""

    count: int


class Refused(Message):
    host: str
    port: int
