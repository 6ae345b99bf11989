"""Those who talk to a keeper: its caller, the connections of a sandbox's commands, and operators."""

from __future__ import annotations

import select
from collections.abc import Sequence

from governor._keeper.processes.loop import Loop
from governor._protocol.connection import Connection, Message
from governor._protocol.messages import Connect
from governor.errors import SandboxNotAvailable


class Peer:
    def __init__(self, connection: Connection, peers: Peers) -> None:
        self.connection = connection
        self._peers = peers
        self.is_there = True  # Once it is not, it may still read: a caller that gives up waits for the result.
        self._is_flushing = False
        self._watch()

    def tell(self, message: Message, fds: Sequence[int] = ()) -> None:
        """Never blocks, so a peer that doesn't read can't delay enforcement. What doesn't fit goes out later."""
        try:
            if not self.connection.tell(message, fds):
                self._watch()
        except OSError:
            self.leave()

    def attend(self) -> None:
        connection = self.connection
        try:
            self._peers.inbox += [(self, message) for message in connection.hear()]
            if self._is_flushing and connection.flush():
                self._watch()
        except (OSError, ValueError, EOFError, TypeError, SandboxNotAvailable):  # It has gone, or sent nonsense.
            self.leave()
        if not connection.is_open:
            self.leave()

    def leave(self) -> None:
        if self.is_there:
            self.is_there = False
            self._peers.loop.forget(self.connection.fd)
            self._peers.loop.stir()
            self._peers.have_left.append(self)

    def _watch(self) -> None:
        self._is_flushing = bool(self.connection.backlog_bytes)
        if self.is_there:
            events = select.POLLIN | select.POLLOUT if self._is_flushing else select.POLLIN
            self._peers.loop.watch(self.connection.fd, self.attend, events)


class Peers:
    def __init__(self, loop: Loop, callers: Connection, caller_ended_fd: int | None) -> None:
        self.loop = loop
        self.inbox: list[tuple[Peer, Message]] = []
        self.have_left: list[Peer] = []
        self.caller = Peer(callers, self)
        self.others: set[Peer] = set()
        if caller_ended_fd is not None:

            def note_death() -> None:
                loop.forget(caller_ended_fd)
                self.caller.leave()

            loop.watch(caller_ended_fd, note_death)

    def add(self, connection: Connection) -> None:
        self.others.add(Peer(connection, self))

    def take(self) -> tuple[Peer, Message] | None:
        """The next message that is not about the connections themselves."""
        while self.inbox:
            peer, message = self.inbox.pop(0)
            if not isinstance(message, Connect):
                return peer, message
            self.add(Connection.adopt(peer.connection.take_fds(1)[0]))
        return None

    def close(self, peer: Peer) -> None:
        if peer in self.others:
            peer.leave()
            self.others.remove(peer)
            peer.connection.close()

    def close_others(self) -> None:
        for peer in list(self.others):
            self.close(peer)
        self.inbox = [(peer, message) for peer, message in self.inbox if peer is self.caller]
        self.have_left.clear()
