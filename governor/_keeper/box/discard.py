"""Reading and dropping what background processes print, so that they neither block nor die of SIGPIPE."""

from __future__ import annotations

import os

from governor._keeper.processes.loop import Loop

_CHUNK_BYTES = 64 << 10


class Discarder:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._fds: set[int] = set()

    def add(self, fd: int) -> None:
        os.set_blocking(fd, False)
        self._fds.add(fd)
        self._loop.watch(fd, lambda: self._read(fd))

    def close(self) -> None:
        for fd in list(self._fds):
            self._let_go(fd)

    def _read(self, fd: int) -> None:
        try:
            for _ in range(16):  # A flood must not keep the loop from its deadlines.
                if not os.read(fd, _CHUNK_BYTES):
                    self._let_go(fd)
                    return
        except BlockingIOError:
            pass
        except OSError:  # Nobody holds the terminal any more.
            self._let_go(fd)

    def _let_go(self, fd: int) -> None:
        self._fds.remove(fd)
        self._loop.forget(fd)
        os.close(fd)
