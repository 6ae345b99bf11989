"""The raw files under a blocking handle's stdin, stdout and stderr."""

from __future__ import annotations

import errno
import io
import os
import select
import sys
import threading
from typing import IO, Any

from governor._client import green
from governor._client.pump import waiting_in
from governor._client.session import Session
from governor._client.steps import READABLE, WRITABLE


class Sink(io.FileIO):
    diverted: bytearray | None = None

    def write(self, data: Any) -> int:
        if self.diverted is None:
            if green.is_green() and os.get_blocking(self.fileno()):
                green.wait_for(self.fileno(), WRITABLE)
                data = memoryview(data)[: select.PIPE_BUF]  # A pipe that is writable takes this much without blocking.
            return super().write(data)
        self.diverted += data
        return len(data)


def take_buffered(stream: IO[bytes]) -> bytes:
    """What a flush would send. That could block, past a timeout or for good, if the agent waits for us to read."""
    sink = getattr(stream, "raw", None)
    if not isinstance(sink, Sink):  # The caller has put a stream of its own there.
        stream.flush()
        return b""
    sink.diverted = bytearray()
    try:
        stream.flush()
        return bytes(sink.diverted)
    finally:
        sink.diverted = None


class Source(io.FileIO):
    """A terminal with no one left on it fails with EIO, where a pipe just ends."""

    def readinto(self, buffer: Any) -> int | None:
        if green.is_green() and os.get_blocking(self.fileno()):
            green.wait_for(self.fileno(), READABLE)
        try:
            return super().readinto(buffer)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            return 0

    read = io.RawIOBase.read  # type: ignore[assignment]
    readall = io.RawIOBase.readall


class SharedSource(Source):
    """The output of a command in a sandbox. It ends with the command, though background processes hold the pipe."""

    ended_fd = -1  # It turns readable in `end`, which wakes whoever waits for the pipe.

    def __init__(self, fd: int, session: Session, lock: threading.RLock) -> None:
        """Whoever reads the descriptor, or changes its mode, holds `lock`."""
        self._session = session
        self._lock = lock
        self._has_pipe = True
        super().__init__(fd)
        try:
            if sys.platform == "linux":
                self.ended_fd = os.eventfd(0)
        except OSError:
            super().close()
            raise

    def readinto(self, buffer: Any) -> int | None:
        if os.get_blocking(self.fileno()):
            poller = green.new_poller()
            poller.register(self.fileno(), READABLE)
            poller.register(self.ended_fd, READABLE)
            poller.poll()
        with self._lock:
            return super().readinto(buffer)

    def end(self) -> None:
        """The keeper gets the pipe, and our descriptor becomes a file with what was printed until now."""
        from governor._kernel.calls import memory_file

        with self._lock:
            if self.closed or sys.platform != "linux":
                return
            with open(memory_file(), "r+b") as rest:
                rest.write(waiting_in(self.fileno()))
                rest.seek(0)
                self._let_go_of_pipe()
                os.dup2(rest.fileno(), self.fileno(), inheritable=False)
            os.eventfd_write(self.ended_fd, 1)

    def close(self) -> None:
        with self._lock:
            try:
                if not self.closed:
                    self._let_go_of_pipe()
            finally:
                super().close()
                ended_fd, self.ended_fd = self.ended_fd, -1
                if ended_fd >= 0:
                    os.close(ended_fd)

    def _let_go_of_pipe(self) -> None:
        if self._has_pipe:
            self._has_pipe = False
            self._session.let_go_of_output([self.fileno()])
