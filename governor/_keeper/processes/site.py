"""What a keeper lends to one box after another: its loop, its peers, its entry in the state folder and the history."""

from __future__ import annotations

from governor._keeper.processes.loop import Loop
from governor._keeper.processes.peers import Peers
from governor._linux.stop_signal import StopSignal
from governor._protocol.connection import Connection
from governor._state import journal, live


class Site:
    def __init__(self, keeper_name: str, callers: Connection, caller_ended_fd: int | None, door: Connection) -> None:
        self.loop = Loop()
        self.peers = Peers(self.loop, callers, caller_ended_fd)
        self.entry = live.LiveEntry(keeper_name, self._listen)
        self.history = journal.Journal()
        self.stop_signal = StopSignal()
        self.door = door  # The way to the proxy.
        self.loop.watch(door.fd, self._note_door_closed)

    def _note_door_closed(self) -> None:
        """Nothing is ever sent this way, so the template has died and no proxy is left."""
        self.loop.forget(self.door.fd)
        self.door.is_open = False

    def _listen(self, fd: int, is_open: bool) -> None:
        if is_open:
            self.loop.watch(fd, self._accept)
        else:
            self.loop.forget(fd)

    def _accept(self) -> None:
        connection = self.entry.accept()
        if connection:
            self.peers.add(connection)
