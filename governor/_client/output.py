"""Keeping a stream's head and tail in bounded memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

OnOutput: TypeAlias = Callable[[str, bytes], object]

_NAMES = {1: "stdout", 2: "stderr"}
TAIL_BYTES = 4096
# More than a pipe can hold: the keeper hears that the limit is near before the agent can have passed it.
_NEAR_BYTES = 2 << 20
_WIDE_BYTES = 256 << 10  # Reading straight into a narrower ring would make for small reads.


class Kept:
    """What is kept of one stream. Once the limit is passed, the second half becomes a ring that holds the tail."""

    def __init__(self, limit_bytes: int | None) -> None:
        self._limit_bytes = limit_bytes
        self._head = bytearray()
        self._ring = memoryview(b"")
        self._oldest = 0  # This is the offset of the oldest byte in the ring.
        self.seen_bytes = 0

    @property
    def dropped_bytes(self) -> int:
        return self.seen_bytes - len(self._head) - len(self._ring)

    def add(self, chunk: bytes) -> None:
        limit = self._limit_bytes
        rest = memoryview(chunk)
        self.seen_bytes += len(chunk)
        if limit is None or self.seen_bytes <= limit:
            self._head += chunk
            return
        if not self._ring:
            room = limit - len(self._head)
            self._head += rest[:room]
            rest = rest[room:]
            self._ring = _ring_of(memoryview(self._head)[limit // 2 :])
            del self._head[limit // 2 :]
        rest = rest[-len(self._ring) :]
        while rest:
            count = min(len(rest), len(self._ring) - self._oldest)
            self._ring[self._oldest : self._oldest + count] = rest[:count]
            rest = rest[count:]
            self._oldest = (self._oldest + count) % len(self._ring)

    def ring_space(self) -> memoryview | None:
        """Where the next bytes of a flood can be read to without a copy. Follow it with `filled`."""
        return self._ring[self._oldest :] if len(self._ring) >= _WIDE_BYTES else None

    def filled(self, count: int) -> None:
        self.seen_bytes += count
        self._oldest = (self._oldest + count) % len(self._ring)

    def tail(self) -> bytes:
        if not self.dropped_bytes:
            return bytes(self._head[-TAIL_BYTES:])
        older = self._ring[self._oldest :][-TAIL_BYTES:]
        newer = self._ring[: self._oldest][-TAIL_BYTES:]
        return (bytes(older) + newer)[-TAIL_BYTES:]

    def value(self) -> bytes:
        if not self.dropped_bytes:
            return bytes(self._head)
        marker = b"\n[... %d bytes dropped ...]\n" % self.dropped_bytes
        return b"".join((self._head, marker, self._ring[self._oldest :], self._ring[: self._oldest]))


def _ring_of(data: memoryview) -> memoryview:
    if len(data) < _WIDE_BYTES:
        return memoryview(bytearray(data))
    import mmap

    # A large bytearray starts 16 bytes into a page, and there AMD's processors copy from a pipe at half speed.
    ring = memoryview(mmap.mmap(-1, len(data), access=mmap.ACCESS_COPY))
    ring[:] = data
    return ring


class Output:
    """A run's two streams. It tells the keeper what was cut, since the keeper judges and records the run."""

    def __init__(self, limit_bytes: int | None, tell: Callable[[tuple[int, int], bool], None]) -> None:
        self.streams = {1: Kept(limit_bytes), 2: Kept(limit_bytes)}
        self._near_bytes = float("inf") if limit_bytes is None else limit_bytes - _NEAR_BYTES
        self._tell = tell
        self.limit_bytes = limit_bytes
        self.on_output: OnOutput | None = None
        self.is_near = self._near_bytes <= 0

    @property
    def dropped(self) -> tuple[int, int]:
        return self.streams[1].dropped_bytes, self.streams[2].dropped_bytes

    def add(self, number: int, chunk: bytes) -> None:
        kept = self.streams[number]
        was_cut = kept.dropped_bytes
        kept.add(chunk)
        if not was_cut and (kept.dropped_bytes or (not self.is_near and kept.seen_bytes > self._near_bytes)):
            self.is_near = True
            self._tell(self.dropped, False)
        if self.on_output:
            self.on_output(_NAMES[number], chunk)

    def adopt(self, number: int, kept: Kept) -> None:
        """Go on from what was kept of a stream that nobody had read."""
        self.streams[number] = kept
        if kept.seen_bytes > self._near_bytes:
            self.is_near = True
            self._tell(self.dropped, False)

    def tail(self) -> bytes:
        """The end of both streams, since many tools report their errors on the first."""
        return self.streams[1].tail() + b"\n" + self.streams[2].tail()

    def finish(self) -> None:
        """Both streams have ended."""
        if self.is_near:
            self._tell(self.dropped, True)
