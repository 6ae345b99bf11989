"""The cards of a `Network`: a bridge in a namespace of its own, and a veth pair from there to each member.

The namespace has no address and no route, and lasts only as long as its netlink socket. So when the process that holds
that socket dies, the kernel removes the bridge and every member's card.
"""

from __future__ import annotations

import os
import socket
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Interface
from typing import NamedTuple

from governor._linux import calls, cards, netlink
from governor._linux.network_options import set_option
from governor._linux.user_ids import NEW_USERS
from governor._linux.waiting import Steps
from governor._network import sockets
from governor._network.gateway import explained

MOST_MEMBERS = 1000  # A bridge has at most 1,023 ports.

_BRIDGE_INDEX = 1_000_000  # The ports' indexes follow it, and must differ from those of their other ends.


class Port(NamedTuple):
    """One member's veth pair."""

    interface: IPv4Interface
    number: int  # No other port of the bridge has had it.
    to_member: socket.socket  # This is a netlink socket of the member's namespace.
    members_index: int  # This is the index of the pair's end in there.

    @property
    def own_index(self) -> int:
        return _BRIDGE_INDEX + 1 + self.number


def make_bridge() -> Steps[socket.socket]:
    """In a keeper, since a caller never forks. Return the netlink socket of the new namespace."""

    def make() -> list[socket.socket]:
        calls.unshare(calls.NEW_NETWORK if os.geteuid() == 0 else calls.NEW_NETWORK | NEW_USERS)
        set_option("ipv6/conf/default/disable_ipv6", "1")
        to_bridge = netlink.open_socket(netlink.ROUTING)
        netlink.send(to_bridge, [cards.new_bridge(_BRIDGE_INDEX, "bridge")])
        return [to_bridge]

    try:
        [to_bridge] = yield from sockets.made_inside({}, make)
    except OSError as error:
        raise explained(error, "A Network", "bridge") from None
    return to_bridge


def plug(to_bridge: socket.socket, port: Port, namespace_fd: int, others: Iterable[Port]) -> None:
    """Give a member its card, and make it and the other members known to each other."""
    own_hardware = _hardware_address(port.interface.ip)
    at_bridge = cards.VethEnd(port.own_index, f"port{port.number}", b"\x02\x02" + port.interface.ip.packed)
    in_member = cards.VethEnd(port.members_index, "eth%d", own_hardware)
    pair = cards.new_veth_pair(at_bridge, in_member, namespace_fd)
    netlink.send(to_bridge, [pair, *cards.plug_into_bridge(port.own_index, _BRIDGE_INDEX, own_hardware)])
    requests = [cards.bring_up(port.members_index), cards.new_address(port.members_index, port.interface)]
    for other in others:
        address = other.interface.ip
        requests.append(cards.new_neighbour(port.members_index, address, _hardware_address(address)))
        netlink.send(other.to_member, [cards.new_neighbour(other.members_index, port.interface.ip, own_hardware)])
    netlink.send(port.to_member, requests)


def unplug(to_bridge: socket.socket, port: Port, others: Iterable[Port]) -> None:
    """This also undoes a `plug` that failed half-way."""
    removals = [(to_bridge, cards.delete_card(port.own_index))]
    removals += [(other.to_member, cards.delete_neighbour(other.members_index, port.interface.ip)) for other in others]
    for sock, request in removals:
        try:
            netlink.send(sock, [request])
        except OSError:
            pass  # It was never made.


def _hardware_address(address: IPv4Address) -> bytes:
    return b"\x02\x01" + address.packed
