"""Keeping a large file without copying it, until somebody is about to change it.

A hard link survives the file's deletion, but shares a truncation or an overwrite. So the keeper also takes a lease
(see fcntl(2)). The kernel then holds back whoever opens the file to write, and sends the keeper SIGIO, which gives it
the time to replace the link with a copy.
"""

from __future__ import annotations

import fcntl
import os
import sys

_MOST = 64  # Each takes one of the keeper's descriptors.


class Leases:
    def __init__(self) -> None:
        self._fds: dict[str, int] = {}

    def take(self, link: str) -> bool:
        if sys.platform == "linux" and len(self._fds) < _MOST:
            fd = os.open(link, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
                self._fds[link] = fd
                return True
            except OSError:  # It is another user's, it is open for writing, or its file system has no leases.
                os.close(fd)
        return False

    def broken(self) -> list[str]:
        """The links whose files somebody waits to write."""
        if sys.platform == "linux":
            return [link for link, fd in self._fds.items() if fcntl.fcntl(fd, fcntl.F_GETLEASE) != fcntl.F_RDLCK]
        return []

    def held(self) -> list[str]:
        return list(self._fds)

    def release(self, links: list[str]) -> None:
        for fd in (self._fds.pop(link) for link in links if link in self._fds):
            try:
                if sys.platform == "linux":  # Closing is not enough while a fork has the descriptor too.
                    fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
            except OSError:
                pass  # The kernel has taken it back already.
            os.close(fd)


def replace_with_copies(links: list[str]) -> None:
    import shutil

    for link in links:
        shutil.copyfile(link, draft := f"{link}.copy")
        os.rename(draft, link)
