"""Relaying a command's output through a pipe.

What it leaves in the background then never holds our own streams, and we see the error that it ended with.
"""

from __future__ import annotations

import os
import select
from collections.abc import Callable

from governor._client.output import TAIL_BYTES
from governor._client.pump import waiting_in

_CHUNK_BYTES = 64 << 10


class PipeRelay:
    """It owns the pipe. It reads no faster than our own reader does, so the command waits as it would without us."""

    def __init__(self, pipe_fd: int, our_fd: int) -> None:
        self._pipe_fd: int | None = pipe_fd
        self._our_fd = our_fd
        self.unsent = self.tail = b""
        self.error: OSError | None = None  # Why some of the output could not be written.

    def wishes(self) -> tuple[list[int], list[int]]:
        if self.unsent:
            return [], [self._our_fd]
        return [] if self._pipe_fd is None else [self._pipe_fd], []

    def step(self, readable: list[int], writable: list[int]) -> None:
        try:
            if self._our_fd in writable:  # A longer write could block, and we would then follow no signal.
                self.unsent = self.unsent[os.write(self._our_fd, self.unsent[: select.PIPE_BUF]) :]
            elif self._pipe_fd is not None and self._pipe_fd in readable:
                self.unsent = os.read(self._pipe_fd, _CHUNK_BYTES)
                self.tail = (self.tail + self.unsent)[-TAIL_BYTES:]
                if not self.unsent:
                    self._close_pipe()
        except BlockingIOError:
            pass
        except OSError as error:
            self.error, self.unsent = error, b""
            self._close_pipe()  # The command gets SIGPIPE at its next write.

    def close(self, hand_over: Callable[[list[int]], None]) -> None:
        """Take what was printed until now. Background processes may print on, so `hand_over` finds it a reader."""
        if self._pipe_fd is not None:
            self.unsent += (rest := waiting_in(self._pipe_fd))
            self.tail = (self.tail + rest)[-TAIL_BYTES:]
            hand_over([self._pipe_fd])
            self._close_pipe()

    def _close_pipe(self) -> None:
        if self._pipe_fd is not None:
            os.close(self._pipe_fd)
            self._pipe_fd = None
