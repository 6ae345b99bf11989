"""The netlink requests that make network cards, and give them addresses, neighbours and routes.

The numbers are those of the kernel's `rtnetlink.h` and `if_link.h`. A card is named by its index, which we choose
ourselves, so that a whole list of requests can be sent with no need to read an answer in between.
"""

from __future__ import annotations

import socket
import struct
from ipaddress import IPv4Address, IPv4Interface, IPv6Address, IPv6Interface
from typing import NamedTuple

from governor._linux.netlink import ACKNOWLEDGE, Request, attribute, nested, text

LOOPBACK = 1  # The index of the loopback card, in every namespace.

_NEW_LINK, _DELETE_LINK, _SET_LINK = 16, 17, 19
_NEW_ADDRESS, _NEW_ROUTE = 20, 24
_NEW_NEIGHBOUR, _DELETE_NEIGHBOUR = 28, 29

_LINK_HARDWARE_ADDRESS, _LINK_NAME, _LINK_MTU, _LINK_MASTER = 1, 3, 4, 10
_LINK_PORT_SETTINGS, _LINK_INFO, _LINK_NAMESPACE_FD = 12, 18, 28
_LINK_SENDING_QUEUES, _LINK_RECEIVING_QUEUES = 31, 32
_INFO_KIND, _INFO_DATA, _VETH_PEER = 1, 2, 1
_PORT_LEARNS = 8
_BRIDGE_SNOOPS_MULTICAST = 23
_ADDRESS_PEER, _ADDRESS_LOCAL, _ADDRESS_BROADCAST = 1, 2, 4
_ROUTE_CARD, _ROUTE_GATEWAY = 4, 5
_NEIGHBOUR_ADDRESS, _NEIGHBOUR_HARDWARE_ADDRESS = 1, 2

_IS_UP = 0x1
_AF_BRIDGE = 7
_NO_DUPLICATE_CHECK = 0x2  # With the check, an IPv6 address can't be used for its first second.
_STATIC, _PERMANENT = 0x40, 0x80
_OF_THE_BRIDGE = 0x4
_MAIN_TABLE, _SET_BY_HAND = 254, 4
_SCOPE_ANYWHERE, _SCOPE_HOST = 0, 254
_UNICAST, _LOCAL = 1, 2
_LARGEST_MTU = 65535  # No packet meets a real wire, and few large ones cost less than many small ones.

Address = IPv4Address | IPv6Address


class VethEnd(NamedTuple):
    card_index: int
    name: str  # The kernel replaces a `%d` in it with the first number that is free.
    hardware_address: bytes


def new_veth_pair(here: VethEnd, there: VethEnd, their_namespace_fd: int) -> Request:
    """Make two cards that are joined as by a cable. Both are down."""
    peer = _veth_end(there) + _number(_LINK_NAMESPACE_FD, their_namespace_fd)
    info = nested(_LINK_INFO, text(_INFO_KIND, "veth"), nested(_INFO_DATA, attribute(_VETH_PEER, peer)))
    return Request(_NEW_LINK, _veth_end(here) + info)


def new_bridge(index: int, name: str) -> Request:
    settings = nested(_INFO_DATA, attribute(_BRIDGE_SNOOPS_MULTICAST, b"\0"))
    info = nested(_LINK_INFO, text(_INFO_KIND, "bridge"), settings)
    return Request(_NEW_LINK, _link(index, flags=_IS_UP) + text(_LINK_NAME, name) + info)


def plug_into_bridge(index: int, bridge_index: int, hardware_address: bytes) -> list[Request]:
    """Make the card a port of the bridge, and bring it up.

    The bridge is told which hardware address is behind the port. It learns none from the packets, where any can stand.
    """
    no_learning = nested(_LINK_PORT_SETTINGS, attribute(_PORT_LEARNS, b"\0"))
    entry = _neighbour(_AF_BRIDGE, index, _STATIC, _OF_THE_BRIDGE)
    return [
        Request(_SET_LINK, _link(index) + _number(_LINK_MASTER, bridge_index)),
        Request(_SET_LINK, _link(index, family=_AF_BRIDGE) + no_learning),
        bring_up(index),
        Request(_NEW_NEIGHBOUR, entry + attribute(_NEIGHBOUR_HARDWARE_ADDRESS, hardware_address)),
    ]


def bring_up(index: int) -> Request:
    return Request(_SET_LINK, _link(index, flags=_IS_UP))


def delete_card(index: int) -> Request:
    """Deleting one end of a veth pair deletes the other."""
    return Request(_DELETE_LINK, _link(index), ACKNOWLEDGE)


def new_address(index: int, interface: IPv4Interface | IPv6Interface) -> Request:
    head = struct.pack("=BBBBI", _family(interface), interface.network.prefixlen, _NO_DUPLICATE_CHECK, 0, index)
    body = head + attribute(_ADDRESS_LOCAL, interface.ip.packed) + attribute(_ADDRESS_PEER, interface.ip.packed)
    if interface.version == 4:
        body += attribute(_ADDRESS_BROADCAST, interface.network.broadcast_address.packed)
    return Request(_NEW_ADDRESS, body)


def new_neighbour(index: int, address: Address, hardware_address: bytes) -> Request:
    """Say for good which card has an address.

    The entries that the kernel learns by itself are in one table for the whole host, which usually holds only 1,024.
    """
    body = _neighbour(_family(address), index, _PERMANENT) + attribute(_NEIGHBOUR_ADDRESS, address.packed)
    return Request(_NEW_NEIGHBOUR, body + attribute(_NEIGHBOUR_HARDWARE_ADDRESS, hardware_address))


def delete_neighbour(index: int, address: Address) -> Request:
    body = _neighbour(_family(address), index, _PERMANENT) + attribute(_NEIGHBOUR_ADDRESS, address.packed)
    return Request(_DELETE_NEIGHBOUR, body, ACKNOWLEDGE)


def new_default_route(index: int, gateway: Address) -> Request:
    body = _default_route(_family(gateway), _SCOPE_ANYWHERE, _UNICAST) + _number(_ROUTE_CARD, index)
    return Request(_NEW_ROUTE, body + attribute(_ROUTE_GATEWAY, gateway.packed))


def claim_all_addresses(family: int) -> Request:
    """Make every address that has no route of its own a local one of this namespace."""
    return Request(_NEW_ROUTE, _default_route(family, _SCOPE_HOST, _LOCAL) + _number(_ROUTE_CARD, LOOPBACK))


def _veth_end(end: VethEnd) -> bytes:
    # Left to itself, the kernel makes a queue for each CPU, with its own files in sysfs.
    queues = _number(_LINK_SENDING_QUEUES, 1) + _number(_LINK_RECEIVING_QUEUES, 1)
    names = text(_LINK_NAME, end.name) + attribute(_LINK_HARDWARE_ADDRESS, end.hardware_address)
    return _link(end.card_index) + names + _number(_LINK_MTU, _LARGEST_MTU) + queues


def _link(index: int, flags: int = 0, family: int = 0) -> bytes:
    """The last field says which flags are to change."""
    return struct.pack("=BxHiII", family, 0, index, flags, flags)


def _neighbour(family: int, index: int, state: int, flags: int = 0) -> bytes:
    return struct.pack("=BxxxiHBB", family, index, state, flags, 0)


def _default_route(family: int, scope: int, kind: int) -> bytes:
    return struct.pack("=BBBBBBBBI", family, 0, 0, 0, _MAIN_TABLE, _SET_BY_HAND, scope, kind, 0)


def _number(kind: int, value: int) -> bytes:
    return attribute(kind, struct.pack("=I", value))


def _family(address: Address) -> int:
    return socket.AF_INET if address.version == 4 else socket.AF_INET6
