"""What a keeper and the proxy say to each other. `governor._network` gives the order."""

from typing import NamedTuple

from governor._protocol.connection import message


@message
class Knock(NamedTuple):
    """Through the door, with a box's control socket."""


@message
class Greeting(NamedTuple):
    """The first message on a control socket. `Rules` follows it."""

    secrets: tuple[tuple[str, tuple[str, ...]], ...]
    values: list[tuple[str, bytes]]  # Each replaces the earlier ones of its name, which a reply may still repeat.
    authority: tuple[bytes, bytes] | None
    trusted: bytes
    addresses: list[tuple[str, str]]  # Those that an earlier proxy made up, each after its name.


@message
class Rules(NamedTuple):
    """It replaces the earlier rules, and gets a Value once each connection that it doesn't allow is closed."""

    reachable: tuple[str, ...]
    host_ports: tuple[int, ...]
    callers_proxies: dict[str, str]
    members: dict[str, list[str]]  # The addresses of each name on the box's private networks.


@message
class NewValue(NamedTuple):
    """For a secret. It gets a Value."""

    name: str
    value: bytes


@message
class ListenAtGateway(NamedTuple):
    """With the gateway's listener and its resolver's socket."""


@message
class ListenInside(NamedTuple):
    """With listeners on the box's loopback that are to lead to this port of the host's."""

    port: int
    number: int


@message
class ListenOutside(NamedTuple):
    """With a listener on the host that is to lead to this port in the box."""

    port: int


@message
class NeedSockets(NamedTuple):
    """The proxy has run out of those for a published port."""


@message
class InnerSockets(NamedTuple):
    """With sockets that were made in another network namespace."""

    number: int


@message
class Named(NamedTuple):
    """The proxy has made up an address for a name."""

    name: str
    address: str


@message
class Refused(NamedTuple):
    host: str
    port: int


@message
class Unreached(NamedTuple):
    """An allowed connection has failed. Its client sees only a reset, so this sentence says why."""

    why: str


@message
class CatchUp(NamedTuple):
    """The proxy sends it back once it has reported the refusal of each connection that was waiting for it."""

    number: int
