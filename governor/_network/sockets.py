"""Sockets in a box's network namespace. A socket stays in the namespace where it was made, whoever holds it."""

from __future__ import annotations

import errno
import socket
from collections.abc import Callable, Collection

from governor._linux import namespaces
from governor._linux.aside import aside
from governor._linux.namespaces import Namespaces
from governor._linux.waiting import Steps
from governor._protocol.connection import Connection
from governor._protocol.proxying import InnerSockets
from governor.errors import SandboxNotAvailable, SandboxPolicyError

BACKLOG = 1024
_BATCH = 64
_NO_IPV6 = (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)


def listener(port: int, family: int = socket.AF_INET) -> socket.socket:
    """Listen on the loopback of the network namespace that this process is in."""
    sock = socket.socket(family)
    try:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # Its old connections may still be closing.
        sock.bind(("127.0.0.1" if family == socket.AF_INET else "::1", port))
        sock.listen(BACKLOG)
    except OSError:
        sock.close()
        raise
    return sock


def listener_on_host(port: int) -> socket.socket:
    """Listen on a port that the user has chosen, or with 0 on a free one."""
    obstacles = {errno.EADDRINUSE: "is in use", errno.EACCES: "is one that only root may listen on"}
    try:
        return listener(port)
    except OSError as error:
        if not port or error.errno not in obstacles:
            raise
        raise SandboxPolicyError(
            f"The host's port {port} {obstacles[error.errno]}. Choose another, or leave it out to get a free one."
        ) from None


def listeners_inside(view: Namespaces, ports: Collection[int]) -> Steps[dict[int, list[socket.socket]]]:
    """Make listeners in the box's network for each port: on IPv4 loopback, and on IPv6 if the box has it."""

    def make() -> list[socket.socket]:
        made = []
        for port in ports:
            for family in (socket.AF_INET, socket.AF_INET6):
                try:
                    made.append(listener(port, family))
                except OSError as error:
                    if error.errno == errno.EADDRINUSE:
                        raise SandboxPolicyError(
                            f"host_ports can't have {port}, since a program in the sandbox listens there. "
                            "End that program first."
                        ) from None
                    if family == socket.AF_INET or error.errno not in _NO_IPV6:
                        raise
        return made

    if not ports:
        return {}
    try:
        made = yield from made_inside(view, make)
    except OSError as error:
        raise SandboxNotAvailable(
            f"host_ports need a listener in the sandbox's network, and none could be made: {error.strerror}. "
            "They need room for more processes and open files."
        ) from None
    by_port: dict[int, list[socket.socket]] = {}
    for sock in made:
        by_port.setdefault(sock.getsockname()[1], []).append(sock)
    return by_port


def unconnected_inside(view: Namespaces) -> Steps[list[socket.socket]]:
    """Make a batch of unconnected sockets in the box's network.

    Where the kernel has IPv6, each can connect to both the IPv4 and the IPv6 loopback.
    """

    def make() -> list[socket.socket]:
        try:
            return [socket.socket(socket.AF_INET6) for _ in range(_BATCH)]
        except OSError:
            return [socket.socket(socket.AF_INET) for _ in range(_BATCH)]

    return made_inside(view, make)


def made_inside(view: Namespaces, make: Callable[[], list[socket.socket]]) -> Steps[list[socket.socket]]:
    """Call `make` in the box's network namespace, and return its sockets.

    A process can't leave a user namespace that it has joined, so a short-lived fork does the work.
    """
    ours, their_fd = Connection.pair()
    theirs = Connection.adopt(their_fd)

    def make_and_send() -> None:
        namespaces.join(view, ("net",))
        made = make()
        theirs.tell_whole(InnerSockets(len(made)), [sock.fileno() for sock in made])

    try:
        yield from aside(make_and_send)
        ours.hear()
        return [socket.socket(fileno=fd) for fd in ours.take_fds(len(ours.fds))]
    finally:
        ours.close()
        theirs.close()
