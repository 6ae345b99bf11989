"""What a keeper and the proxy say to each other. `governor._network` gives the order."""

from typing import NamedTuple

from governor._protocol.connection import message


@message
class Knock(NamedTuple):
    """Through the door, with a box's control socket."""


@message
class Rules(NamedTuple):
    """The first message on a control socket. It gets a Value or an Error."""

    allow_hosts: tuple[str, ...]
    callers_proxies: dict[str, str]
    secrets: tuple[tuple[str, tuple[str, ...]], ...]
    values: list[tuple[str, bytes]]  # Each replaces the earlier ones of its name, which a reply may still repeat.
    authority: tuple[bytes, bytes] | None
    trusted: bytes


@message
class NewValue(NamedTuple):
    """For a secret. It gets a Value."""

    name: str
    value: bytes


@message
class ListenInside(NamedTuple):
    """With a listener of the box's namespace for each port of the host that one leads to. None is the HTTP proxy."""

    host_ports: list[int | None]


@message
class ListenOutside(NamedTuple):
    """With a listener on the host that is to lead to this port in the box."""

    port: int


@message
class NeedSockets(NamedTuple):
    """The proxy has run out of those for a published port."""


@message
class InnerSockets(NamedTuple):
    """With unconnected sockets of the box's namespace."""

    number: int


@message
class Refused(NamedTuple):
    host: str
    port: int
