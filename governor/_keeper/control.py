"""Control connections, from a handle or an operator: one request and one answer each."""

from __future__ import annotations

from governor import errors

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from governor._protocol.wire import Channel, Message


class Control:
    def __init__(self, run_id: str) -> None:
        self._run_id = run_id
        self.connections: dict[int, Channel] = {}  # those whose request has yet to come
        self._awaiting_end: list[Channel] = []

    def add(self, connection: Channel) -> None:
        self.connections[connection.fd] = connection

    def serve(self, fd: int, obey: Callable[[str, Any], Any]) -> None:
        connection = self.connections[fd]
        requests = connection.receive()
        if not requests and connection.is_open:
            return
        del self.connections[fd]
        if not requests or requests[0][1] != self._run_id:  # meant for this keeper's last run
            connection.close()
            return
        verb, _, argument = requests[0]
        try:
            value = obey(verb, argument)
        except errors.EXPECTED as error:
            _answer(connection, ("error", errors.pack(error)))
            return
        if verb in ("terminate", "kill"):
            self._awaiting_end.append(connection)
        else:
            _answer(connection, ("value", value))

    def close(self) -> None:
        """The run is gone and recorded."""
        for connection in self._awaiting_end:
            _answer(connection, ("value", None))
        for connection in self.connections.values():
            connection.close()


def _answer(connection: Channel, reply: Message) -> None:
    try:
        connection.post(reply)
    except OSError:
        pass  # it gave up
    connection.close()
