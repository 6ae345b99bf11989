"""A private network as the process that made it keeps it: its members, their addresses and their names.

1. To join, a box's keeper is sent `Join` on a connection that is used for nothing else. It answers with the box's
   network namespace and, for the first member, with a new bridge's.
2. We make the member's card (`_network/bridge.py`), and tell every member's keeper the names, for its resolver.
3. The box is a member until that connection closes. A thread waits for that, since the box can end at any time.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import socket
import threading
import weakref
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Interface, IPv4Network
from typing import NamedTuple

from governor._client.interrupts import Deferred
from governor._client.lease import Lease
from governor._client.steps import drive
from governor._client.talking import replies_on
from governor._network import addresses, bridge
from governor._network.gateway import explained
from governor._policy.hosts import checked_name
from governor._protocol.connection import Connection
from governor._protocol.messages import Join, Members
from governor._text.names import quoted
from governor.errors import EXPECTED, SandboxGone, SandboxPolicyError

_MOST_ALIASES = 100
_UNUSABLE = (
    *map(IPv4Network, ("0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/3")),
    addresses.BOX.network,
    addresses.FOR_NAMES,
)
_USUAL_SUBNETS = 1024  # They are the /22s of 10.208.0.0/12.
# The start is random, so that two programs are unlikely to put one sandbox on two networks with the same subnet.
_subnet_numbers = itertools.count(int.from_bytes(os.urandom(2)))


class _Member(NamedTuple):
    lease: Lease
    connection: Connection
    port: bridge.Port
    names: tuple[str, ...]


class NetworkCore:
    """Every method blocks, and any thread may call one."""

    def __init__(self, subnet: str | None) -> None:
        self.subnet = _usual_subnet() if subnet is None else _checked_subnet(subnet)
        self._id = os.urandom(8).hex()
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._to_bridge: socket.socket | None = None  # The first member's keeper makes it.
        self._members: dict[str, _Member] = {}  # The key is the sandbox's id.
        self._port_numbers = itertools.count()
        self._is_closed = False
        _NETWORKS.add(self)

    def connect(self, lease: Lease, aliases: Iterable[str], address: str | None) -> str:
        opened = lease.opened
        own_names = [opened.id, opened.policy.hostname.lower()] if opened.policy.hostname else [opened.id]
        names = tuple(dict.fromkeys(own_names + _checked_aliases(aliases)))
        self._check_process()
        with self._lock, Deferred():
            if self._is_closed:
                raise SandboxGone("The network has been closed. Make another.")
            self._drop_those_gone()
            if opened.id in self._members:
                raise SandboxPolicyError(f"The sandbox {opened.id} is on this network already. Disconnect it first.")
            interface = IPv4Interface((self._free_address(address), self.subnet.prefixlen))
            member = self._join(lease, interface, names)
            self._members[opened.id] = member
            threading.Thread(target=self._await_end, args=[member], daemon=True).start()
            try:
                self._tell_names()
            except BaseException:
                self._remove(member)
                raise
        return str(interface.ip)

    def disconnect(self, lease: Lease) -> None:
        self._check_process()
        with self._lock, Deferred():
            member = self._members.get(lease.opened.id)
            if member:
                self._remove(member)
                self._tell_names()

    def close(self) -> None:
        if self._pid != os.getpid():
            return
        with self._lock, Deferred():
            self._is_closed = True
            for member in list(self._members.values()):
                self._remove(member)
            if self._to_bridge:
                self._to_bridge.close()
                self._to_bridge = None

    def let_go_after_fork(self) -> None:
        """A fork's copies of these descriptors would keep the network up after its maker's end."""
        for member in self._members.values():
            member.connection.close()
            member.port.to_member.close()
        if self._to_bridge:
            self._to_bridge.close()

    def _check_process(self) -> None:
        if self._pid != os.getpid():
            raise SandboxPolicyError("A network belongs to the process that made it. Make another in this one.")

    def _free_address(self, wanted: str | None) -> IPv4Address:
        taken = {member.port.interface.ip for member in self._members.values()}
        if len(taken) >= bridge.MOST_MEMBERS:
            raise SandboxPolicyError(f"A network has at most {bridge.MOST_MEMBERS} members. Disconnect one first.")
        if wanted is None:
            # Elsewhere the first address is a gateway's, so programs and people expect no host to have it.
            for address in itertools.islice(self.subnet.hosts(), 1, None):
                if address not in taken:
                    return address
            raise SandboxPolicyError(f"No address of {self.subnet} is free. Make a network with a larger subnet.")
        try:
            address = IPv4Address(str(wanted))
        except ValueError:
            raise SandboxPolicyError(f"address takes an IPv4 address in {self.subnet}, not {quoted(wanted)}.") from None
        if not self.subnet.network_address < address < self.subnet.broadcast_address:
            raise SandboxPolicyError(f"{address} is not a host's address in {self.subnet}. Choose one that is.")
        if address in taken:
            raise SandboxPolicyError(f"Another member has the address {address}. Choose another, or leave it out.")
        return address

    def _join(self, lease: Lease, interface: IPv4Interface, names: tuple[str, ...]) -> _Member:
        connection = drive(lease.connect())
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(connection.close)
            answer = drive(lease.ask_on(connection, Join(self._id, str(self.subnet), self._to_bridge is None)))
            namespace_fd, to_member_fd, *bridge_fds = connection.take_fds(len(connection.fds))
            try:
                to_member = on_failure.enter_context(_adopted(to_member_fd))
                self._to_bridge = self._to_bridge or _adopted(bridge_fds[0])
                port = bridge.Port(interface, next(self._port_numbers), to_member, answer.value)
                on_failure.callback(bridge.unplug, self._to_bridge, port, self._ports())
                bridge.plug(self._to_bridge, port, namespace_fd, self._ports())
            except OSError as error:
                raise explained(error, "The sandbox's card on the Network", "veth bridge") from None
            finally:
                os.close(namespace_fd)
            on_failure.pop_all()
        return _Member(lease, connection, port, names)

    def _ports(self) -> list[bridge.Port]:
        return [member.port for member in self._members.values()]

    def _remove(self, member: _Member) -> None:
        """The member's thread closes the connection, once the keeper has closed its end."""
        assert self._to_bridge
        del self._members[member.lease.opened.id]
        bridge.unplug(self._to_bridge, member.port, self._ports())
        member.port.to_member.close()
        with contextlib.suppress(*EXPECTED):
            _tell(member, Members(self._id, None))
        with contextlib.suppress(OSError):
            member.connection.finish_sending()

    def _drop_those_gone(self) -> None:
        """A sandbox that has just been closed frees its address at once, though its thread has yet to see that."""
        for member in list(self._members.values()):
            if member.lease.why_gone:
                self._remove(member)
                self._tell_names()

    def _tell_names(self) -> None:
        members: dict[str, list[str]] = {}
        for member in self._members.values():
            for name in member.names:
                members.setdefault(name, []).append(str(member.port.interface.ip))
        for member in self._members.values():
            _tell(member, Members(self._id, members))

    def _await_end(self, member: _Member) -> None:
        with contextlib.suppress(OSError):
            while drive(replies_on(member.connection)):
                pass
        with self._lock, contextlib.closing(member.connection), contextlib.suppress(*EXPECTED):
            if self._members.get(member.lease.opened.id) is member:
                self._remove(member)
                self._tell_names()


_NETWORKS: weakref.WeakSet[NetworkCore] = weakref.WeakSet()


def _let_go_after_fork() -> None:
    for network in _NETWORKS:
        network.let_go_after_fork()


os.register_at_fork(after_in_child=_let_go_after_fork)


def _tell(member: _Member, message: Members) -> None:
    try:
        if member.connection.is_open:
            drive(member.lease.ask(message))
    except SandboxGone:
        pass  # Its thread is about to see that too.


def _adopted(fd: int) -> socket.socket:
    sock = socket.socket(fileno=fd)
    sock.setblocking(False)
    return sock


def _usual_subnet() -> IPv4Network:
    first = IPv4Address("10.208.0.0") + (next(_subnet_numbers) % _USUAL_SUBNETS << 10)
    return IPv4Network((first, 22))


def _checked_subnet(text: object) -> IPv4Network:
    try:
        subnet = IPv4Network(str(text))
    except ValueError as error:
        why = "Its address must end in zeros. " if "host bits" in str(error) else ""
        raise SandboxPolicyError(
            f"subnet takes a range of IPv4 addresses, such as '172.20.0.0/24', not {quoted(text)}. {why}".strip()
        ) from None
    if subnet.prefixlen > 30:
        raise SandboxPolicyError(f"The subnet {subnet} has no room for two members. Give a larger one, such as a /24.")
    for unusable in _UNUSABLE:
        if subnet.overlaps(unusable):
            raise SandboxPolicyError(
                f"The subnet {subnet} overlaps {unusable}, which has another use in a sandbox. "
                "Choose a private range, such as '172.20.0.0/24'."
            )
    return subnet


def _checked_aliases(aliases: Iterable[str]) -> list[str]:
    if isinstance(aliases, (str, bytes)) or not hasattr(aliases, "__iter__"):
        raise SandboxPolicyError(f"aliases must be a list, not {quoted(aliases)}. For one, write [{quoted(aliases)}].")
    names = [checked_name("aliases", alias).lower() for alias in itertools.islice(aliases, _MOST_ALIASES + 1)]
    if len(names) > _MOST_ALIASES:
        raise SandboxPolicyError(f"A member has at most {_MOST_ALIASES} aliases.")
    return names
