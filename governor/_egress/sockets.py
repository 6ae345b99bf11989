"""Sockets of a box's network namespace. A socket stays in the one that it was made in, whoever comes to hold it."""

from __future__ import annotations

import _socket
import errno

from governor._kernel import namespaces
from governor._kernel.aside import aside
from governor._protocol.connection import Connection
from governor._protocol.proxying import InnerSockets

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from governor._kernel.tree import Tree
    from governor._kernel.waiting import Steps

_BACKLOG = 1024
_BATCH = 64
_NO_IPV6 = (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)


def listener(port: int, family: int = _socket.AF_INET) -> _socket.socket:
    """On the loopback of the namespace that this process is in."""
    sock = _socket.socket(family)
    try:
        sock.bind(("127.0.0.1" if family == _socket.AF_INET else "::1", port))
        sock.listen(_BACKLOG)
    except OSError:
        sock.close()
        raise
    return sock


def listeners_inside(pid: int, ports: tuple[int, ...], tree: Tree) -> Steps[list[_socket.socket]]:
    """One for each port and each kind of loopback that the process `pid` has."""

    def make() -> list[_socket.socket]:
        made = [listener(port) for port in ports]
        try:
            return made + [listener(port, _socket.AF_INET6) for port in ports]
        except OSError as error:
            if error.errno not in _NO_IPV6:
                raise
            return made

    return _made_inside(pid, make, tree)


def unconnected_inside(pid: int, tree: Tree) -> Steps[list[_socket.socket]]:
    """A batch. Where the kernel has IPv6, each can connect to either kind of loopback."""

    def make() -> list[_socket.socket]:
        try:
            return [_socket.socket(_socket.AF_INET6) for _ in range(_BATCH)]
        except OSError:
            return [_socket.socket(_socket.AF_INET) for _ in range(_BATCH)]

    return _made_inside(pid, make, tree)


def _made_inside(pid: int, make: Callable[[], list[_socket.socket]], tree: Tree) -> Steps[list[_socket.socket]]:
    """A process can't leave a user namespace that it has joined, so a short-lived fork goes in."""
    ours, their_fd = Connection.pair()
    theirs = Connection.adopt(their_fd)

    def make_and_send() -> None:
        namespaces.join(pid, ("net",), stays_owner=True)
        made = make()
        theirs.tell_whole(InnerSockets(len(made)), [sock.fileno() for sock in made])

    try:
        yield from aside(make_and_send, tree)
        ours.hear()
        return [_socket.socket(fileno=fd) for fd in ours.take_fds(len(ours.fds))]
    finally:
        ours.close()
        theirs.close()
