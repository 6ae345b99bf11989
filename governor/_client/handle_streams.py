"""The raw files under a blocking handle's stdin, stdout and stderr."""

from __future__ import annotations

import errno
import io
import os
import select
import sys
import threading
from contextlib import suppress
from typing import IO, Any

from governor._client.output import Kept
from governor._client.pump import waiting_in, write_without_sigpipe
from governor._client.session import Session
from governor._linux import green
from governor._linux.green import READABLE, WRITABLE

_CHUNK_BYTES = 64 << 10
_FULL_TERMINAL_BYTES = 4000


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


class Source(io.RawIOBase):
    """One of a command's output streams.

    Until the caller begins to read it, the handle's thread moves the output into `unread`, so that the command never
    blocks on a full pipe. The caller then gets that first. If it asks for the descriptor instead, a thread copies both
    into a new pipe, and the caller gets that pipe's descriptor.
    """

    def __init__(self, fd: int, session: Session, lock: threading.RLock) -> None:
        """Whoever reads the descriptor, or changes its mode, holds `lock`."""
        self.fd = fd
        self.unread: Kept | None = Kept(session.output.limit_bytes)  # None once the caller has begun to read.
        self.is_at_end = False
        self._session = session
        self._lock = lock
        self._has_pipe = True
        self._backlog = memoryview(b"")
        self._relay: io.FileIO | None = None
        self.ended_fd = -1  # It turns readable in `end`, which wakes whoever waits for the pipe.
        if session.may_leave_background and sys.platform == "linux":
            self.ended_fd = os.eventfd(0)

    def readable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return os.isatty(self.fd)

    def fileno(self) -> int:
        with self._lock:
            if self.closed:
                raise ValueError("I/O operation on closed file")
            self._begin()
            if self._backlog and not self._relay:
                read_fd, write_fd = os.pipe()
                self._relay = io.FileIO(read_fd)
                threading.Thread(target=self._copy_to, args=[write_fd], name="governor-relay", daemon=True).start()
            return self._relay.fileno() if self._relay else self.fd

    def readinto(self, buffer: Any) -> int | None:
        with self._lock:
            self._begin()
        if not self._relay:
            return self._read_own(buffer)
        if os.get_blocking(self._relay.fileno()):
            green.wait_for(self._relay.fileno(), READABLE)
        return self._relay.readinto(buffer)

    def take_unread(self) -> Kept | None:
        unread = self.unread
        self.unread = None
        return unread

    def keep_unread(self) -> bool:
        """Move some output into `unread`, once the descriptor is readable. Return False if it is left for now."""
        with self._lock:
            if self.closed or self.unread is None:
                return True
            # A terminal is left alone until it is full, since a caller that wants its descriptor wants a terminal's.
            if self.isatty() and _bytes_waiting(self.fd) < _FULL_TERMINAL_BYTES:
                return False
            chunk = bytearray(_CHUNK_BYTES)
            count = self._read_pipe(chunk)
            self.unread.add(bytes(chunk[: count or 0]))
            self.is_at_end = count == 0
            return True

    def end(self) -> None:
        """The command has ended, and background processes hold the pipe.

        The keeper gets the pipe, and our descriptor becomes a file with what was printed until now.
        """
        from governor._linux.calls import memory_file

        with self._lock:
            if self.closed or sys.platform != "linux":
                return
            with open(memory_file(), "r+b") as rest:
                rest.write(waiting_in(self.fd))
                rest.seek(0)
                self._let_go_of_pipe()
                os.dup2(rest.fileno(), self.fd, inheritable=False)
            os.eventfd_write(self.ended_fd, 1)

    def close(self) -> None:
        with self._lock:
            if self.closed:
                return
            try:
                self._let_go_of_pipe()
            finally:
                super().close()
                os.close(self.fd)
                if self.ended_fd >= 0:
                    os.close(self.ended_fd)
                if self._relay:
                    self._relay.close()

    def _begin(self) -> None:
        unread = self.take_unread()
        if unread:
            self._backlog = memoryview(unread.value())

    def _read_own(self, buffer: Any) -> int | None:
        count = min(len(self._backlog), len(buffer))
        if count:
            buffer[:count] = self._backlog[:count]
            self._backlog = self._backlog[count:]
            return count
        if os.get_blocking(self.fd):
            poller = green.new_poller()
            for fd in {self.fd, self.ended_fd} - {-1}:
                poller.register(fd, READABLE)
            poller.poll()
        with self._lock:
            return 0 if self.closed else self._read_pipe(buffer)

    def _read_pipe(self, buffer: Any) -> int | None:
        try:
            return os.readv(self.fd, [buffer])
        except BlockingIOError:
            return None
        except OSError as error:
            if error.errno != errno.EIO:  # A terminal with no one left on it fails with EIO, where a pipe just ends.
                raise
            return 0

    def _copy_to(self, fd: int) -> None:
        os.set_blocking(fd, False)
        chunk = memoryview(bytearray(_CHUNK_BYTES))
        with suppress(OSError):  # The caller has closed the stream.
            while True:
                count = self._read_own(chunk)
                if count == 0:
                    break
                rest = chunk[: count or 0]
                while rest:
                    green.wait_for(fd, WRITABLE)
                    rest = rest[write_without_sigpipe(fd, rest) :]
        os.close(fd)

    def _let_go_of_pipe(self) -> None:
        if self._has_pipe:
            self._has_pipe = False
            self._session.let_go_of_output([self.fd])


def _bytes_waiting(fd: int) -> int:
    import fcntl
    import termios

    return int.from_bytes(fcntl.ioctl(fd, termios.FIONREAD, bytes(4)), sys.byteorder)
