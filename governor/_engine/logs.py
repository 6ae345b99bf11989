"""A container's output, on disk. It fills numbered files, of which only the last two are kept."""

from __future__ import annotations

import asyncio
import contextlib
import io
import os
import struct
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import NamedTuple

_FILE_BYTES = 16 << 20
_HEAD = struct.Struct("<QBI")  # These are the time, the stream, and the size of the data that follows.


class Piece(NamedTuple):
    at_ns: int
    stream: int
    data: bytes

    def lines(self) -> Iterator[Piece]:
        return (Piece(self.at_ns, self.stream, line) for line in io.BytesIO(self.data))


class Log:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        numbers = [int(name.removeprefix("log.")) for name in os.listdir(folder) if name.startswith("log.")]
        # An earlier engine may have died in the middle of a piece, so its last file is not added to.
        self._number = max(numbers, default=-1) + 1
        self._oldest = min(numbers, default=0)
        self._size_bytes = 0
        self._change = asyncio.Event()

    def add(self, stream: int, data: bytes) -> None:
        piece = _HEAD.pack(time.time_ns(), stream, len(data)) + data
        if self._size_bytes + len(piece) > _FILE_BYTES:
            self._begin_next_file()
        try:
            with open(self._path(self._number), "ab") as file:
                file.write(piece)
            self._size_bytes += len(piece)
        except OSError:
            # The disk is full. The program goes on, and the file that may end in half a piece is left behind.
            self._size_bytes = _FILE_BYTES
        self.wake_readers()

    def wake_readers(self) -> None:
        self._change.set()
        self._change = asyncio.Event()

    def last_bytes(self, count: int) -> bytes:
        """The end of both streams together."""
        text = b""
        for number in range(self._oldest, self._number + 1):
            for piece, _ in self._pieces_in(number, 0):
                text = (text + piece.data)[-count:]
        return text

    async def read(self, goes_on: Callable[[], bool]) -> AsyncIterator[Piece | None]:
        """Give each piece, and None each time that there is no more yet. A slow reader misses what has been dropped."""
        number = self._oldest
        offset = 0
        while True:
            change = self._change
            is_last_file = number == self._number
            for piece, end in self._pieces_in(number, offset):
                offset = end
                yield piece
                await asyncio.sleep(0)  # A long log must not hold up the engine's other work.
            if not is_last_file:
                number = max(number + 1, self._oldest)
                offset = 0
                continue
            yield None
            if not change.is_set() and not goes_on():
                return
            await change.wait()

    def _pieces_in(self, number: int, offset: int) -> Iterator[tuple[Piece, int]]:
        """Each piece comes with the offset of its end."""
        with contextlib.suppress(FileNotFoundError), open(self._path(number), "rb") as file:
            file.seek(offset)
            while True:
                head = file.read(_HEAD.size)
                if len(head) < _HEAD.size:
                    return
                at_ns, stream, size_bytes = _HEAD.unpack(head)
                data = file.read(min(size_bytes, _FILE_BYTES))
                yield Piece(at_ns, stream, data), file.tell()

    def _begin_next_file(self) -> None:
        while self._oldest < self._number:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._path(self._oldest))
            self._oldest += 1
        self._number += 1
        self._size_bytes = 0

    def _path(self, number: int) -> str:
        return f"{self._folder}/log.{number}"
