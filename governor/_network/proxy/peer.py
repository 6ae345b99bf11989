"""One side of one HTTP exchange: a stream, and the h11 parser that reads it."""

from __future__ import annotations

import re
from typing import Generic, Protocol, TypeVar

import h11

from governor._network.proxy.heads import MOST_HEAD_BYTES, MOST_HEADERS
from governor._network.proxy.streams import BoxTurns

_END_OF_HEAD = re.compile(rb"\n\r?\n")
_EVENTS_PER_TURN = 32


class _Carrier(Protocol):
    share: BoxTurns

    async def read(self) -> bytes: ...
    async def write(self, data: bytes) -> None: ...


_Stream = TypeVar("_Stream", bound=_Carrier)


class HttpSide(Generic[_Stream]):
    def __init__(self, stream: _Stream, our_role: type[h11.CLIENT | h11.SERVER], unread: bytes = b"") -> None:
        self.stream = stream
        self.parser = h11.Connection(our_role, max_incomplete_event_size=MOST_HEAD_BYTES)
        self._events = 0
        if unread:
            self.parser.receive_data(unread)

    @property
    def unread(self) -> bytes:
        """What has come but is not parsed, such as the next request or the start of a tunnel."""
        return self.parser.trailing_data[0]

    async def receive(self) -> object:
        """The next h11 event."""
        self._events += 1
        if self._events % _EVENTS_PER_TURN == 0:  # One read can hold thousands of tiny chunks.
            await self.stream.share.next_turn()
        while True:
            if self.parser.their_state is h11.IDLE and self.parser.our_role is h11.SERVER:
                self._check_head()
            if (event := self.parser.next_event()) is not h11.NEED_DATA:
                return event
            self.parser.receive_data(await self.stream.read())

    async def send(self, *events: h11.Event) -> None:
        await self.stream.write(b"".join([self.parser.send(event) or b"" for event in events]))

    def _check_head(self) -> None:
        """h11 bounds neither a head that ends in the last read nor its lines, and each line takes time to parse."""
        unread = self.unread
        size = end.end() if (end := _END_OF_HEAD.search(unread)) else len(unread)
        if size > MOST_HEAD_BYTES or unread.count(b"\n", 0, size) > MOST_HEADERS + 2:
            bounds = f"a request has at most {MOST_HEADERS} headers, in {MOST_HEAD_BYTES >> 10} KiB"
            raise h11.RemoteProtocolError(bounds, error_status_hint=431)
        if end and b"\nhost:" not in unread[:size].lower():
            # h11 insists on this header, and a request that is written by hand often has none.
            self.parser = h11.Connection(h11.SERVER, max_incomplete_event_size=MOST_HEAD_BYTES)
            self.parser.receive_data(unread.replace(b"\n", b"\nHost: none\r\n", 1))
