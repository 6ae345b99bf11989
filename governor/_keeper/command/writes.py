"""Measuring how much a command has written to disk, for its `write_bytes`."""

from __future__ import annotations

import os
from collections.abc import Iterable

from governor._limits.base import Enclosure
from governor._linux import open_files, procfs


class WriteMeter:
    """fallocate fills a disk without writing to it. That shows in the files which are open at a sample."""

    def __init__(self, enclosure: Enclosure, started_at: float) -> None:
        # The look at its open files also shows whether one of its processes has reached `nofile`.
        self.had_every_file_open = False
        self._enclosure = enclosure
        self._started_at = started_at
        self._scanned: list[procfs.Process] | None = None
        self._allocated: dict[tuple[int, int], int] = {}  # This has the largest size seen, by device and inode.

    def read(self, stream_fds: Iterable[int]) -> int | None:
        """`stream_fds` are the files that it was given as streams, which it didn't make."""
        tree = self._enclosure.tree
        written_bytes = tree.written_bytes()
        if tree.processes and tree.processes is not self._scanned and "write_bytes" in self._enclosure.limits:
            self._scanned = tree.processes
            self._scan([process.live_task for process in tree.processes], stream_fds)
        if written_bytes is None:
            return None
        return max(written_bytes, sum(self._allocated.values()))

    def _scan(self, pids: list[int], stream_fds: Iterable[int]) -> None:
        given = {(status.st_dev, status.st_ino) for status in map(os.fstat, stream_fds)}
        for key, file in open_files.made_since(pids, self._started_at, given).items():
            if not file.is_in_memory:
                self._allocated[key] = max(file.size_bytes, self._allocated.get(key, 0))
        limits = self._enclosure.limits
        if "nofile" in limits and any(procfs.has_files_open(pid, limits["nofile"]) for pid in pids):
            self.had_every_file_open = True
