"""Making a box's gateway: the network namespace at the other end of the box's card.

Nothing runs in a gateway, and it lasts for as long as one of its sockets is open. It holds no rule about what is
allowed. It only makes every TCP connection of the box, and every DNS query, arrive at the proxy.
"""

from __future__ import annotations

import errno
import os
import socket
from ipaddress import IPv4Interface, IPv6Interface
from typing import NamedTuple

from governor._linux import calls, cards, netlink, nftables
from governor._linux.constants import IP_PKTINFO, IP_TRANSPARENT
from governor._linux.namespaces import Namespaces
from governor._linux.network_options import keep_to_itself, set_option
from governor._linux.waiting import Steps
from governor._network import addresses, sockets
from governor.errors import SandboxNotAvailable

CARD_INDEX = 100  # Some kernels give each new namespace a few cards for tunnels, which take the low numbers.
DNS_PORT = 53

_LISTENER_PORT = 1
_GATEWAYS_INDEX = 99  # The kernel takes up to a second to see that a pair is up if its ends have the same index.
_GATEWAYS_END = cards.VethEnd(_GATEWAYS_INDEX, "box", bytes.fromhex("020000000001"))
_BOXS_END = cards.VethEnd(CARD_INDEX, "eth%d", bytes.fromhex("020000000002"))
_LACKS_MODULE = (errno.EOPNOTSUPP, errno.ENOENT, errno.EPROTONOSUPPORT, errno.EAFNOSUPPORT)


class Gateway(NamedTuple):
    listener: socket.socket
    resolver: socket.socket
    to_box: socket.socket  # This is a netlink socket of the box's own namespace.


def make_gateway(view: Namespaces) -> Steps[Gateway]:
    try:
        return Gateway(*(yield from sockets.made_inside(view, _wire)))
    except OSError as error:
        raise explained(error, "A gateway for the sandbox", "veth nf_tables nft_tproxy") from None


def explained(error: OSError, what: str, modules: str) -> SandboxNotAvailable:
    if error.errno in _LACKS_MODULE:
        fix = f"The kernel lacks a module, or won't load one by itself. As root, run: modprobe -a {modules}"
    elif error.errno == errno.ENOSPC:
        fix = "Raise user.max_net_namespaces and user.max_user_namespaces with sysctl."
    elif error.errno in (errno.EPERM, errno.EACCES, errno.EROFS):
        fix = "This host doesn't let Governor set up a network namespace. `governor doctor` prints the fix."
    else:
        fix = "It needs room for more processes and open files."
    return SandboxNotAvailable(f"{what} could not be made: {error.strerror}. {fix}")


def _wire() -> list[socket.socket]:
    """This starts in the box's network namespace, and leaves it for the new one."""
    keep_to_itself()
    to_box = netlink.open_socket(netlink.ROUTING)
    box_fd = os.open("/proc/self/ns/net", os.O_RDONLY)

    calls.unshare(calls.NEW_NETWORK)
    keep_to_itself()
    # Since every address is the gateway's own, it would answer a ping to any host, whether or not that host is up.
    set_option("ipv4/icmp_echo_ignore_all", "1")
    set_option("ipv6/icmp/echo_ignore_all", "1")
    to_gateway = netlink.open_socket(netlink.ROUTING)
    pair = cards.new_veth_pair(_GATEWAYS_END, _BOXS_END, box_fd)
    netlink.send(to_gateway, [pair, cards.bring_up(cards.LOOPBACK), cards.bring_up(_GATEWAYS_INDEX)])
    netlink.send(to_box, [cards.bring_up(CARD_INDEX)])
    _route(to_gateway, to_box, socket.AF_INET, addresses.GATEWAY, addresses.BOX)
    try:
        _route(to_gateway, to_box, socket.AF_INET6, addresses.GATEWAY_V6, addresses.BOX_V6)
        family = socket.AF_INET6  # Such a listener takes IPv4 too.
    except OSError:  # The kernel has no IPv6, or has it turned off.
        family = socket.AF_INET
    netlink.send(netlink.open_socket(netlink.NETFILTER), nftables.divert_tcp_to(_LISTENER_PORT))

    listener = _for_any_address(family, socket.SOCK_STREAM, _LISTENER_PORT)
    listener.listen(sockets.BACKLOG)
    resolver = _for_any_address(socket.AF_INET, socket.SOCK_DGRAM, DNS_PORT)
    resolver.setsockopt(socket.IPPROTO_IP, IP_PKTINFO, 1)  # A reply must come from the address that was asked.
    return [listener, resolver, to_box]


def _route(
    to_gateway: socket.socket,
    to_box: socket.socket,
    family: int,
    gateway: IPv4Interface | IPv6Interface,
    box: IPv4Interface | IPv6Interface,
) -> None:
    in_gateway = [
        cards.new_address(_GATEWAYS_INDEX, gateway),
        cards.new_neighbour(_GATEWAYS_INDEX, box.ip, _BOXS_END.hardware_address),
        cards.claim_all_addresses(family),
    ]
    in_box = [
        cards.new_address(CARD_INDEX, box),
        cards.new_neighbour(CARD_INDEX, gateway.ip, _GATEWAYS_END.hardware_address),
        cards.new_default_route(CARD_INDEX, gateway.ip),
    ]
    netlink.send(to_gateway, in_gateway)
    netlink.send(to_box, in_box)


def _for_any_address(family: int, kind: int, port: int) -> socket.socket:
    sock = socket.socket(family, kind)
    sock.setsockopt(socket.IPPROTO_IP, IP_TRANSPARENT, 1)
    sock.bind(("", port))
    return sock
