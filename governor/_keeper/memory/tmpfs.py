"""Which command put how much into a box's private tmpfs folders. No counter of the kernel's says that.

Whatever the folders grew by between two readings is shared among the commands that ran meanwhile. One that ran alone
gets all of it. Otherwise each gets a share by the bytes that it passed to write calls, and never more than those.

The folders and the processes can't be read at one instant, and a process that is exiting shows no figures until it has
been reaped. So growth that nobody explains is kept for later readings, and so are bytes that no growth explains.
"""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass

from governor._keeper.command.command import Command

_INODE_BYTES = 1024  # This is what the kernel itself reckons an empty tmpfs file to cost.
_NEARLY_FULL = 0.99
_LEAST_SHARE = 0.1  # A command that wrote less of the growth than this did not fill a folder.


@dataclass
class _WriterRecord:
    growth_at_start: int
    found_it_full: bool
    file_bytes: int = 0
    passed_bytes: int = 0
    spare_bytes: int = 0  # It passed these before the last reading, beyond its share of the growth.


class TmpfsLedger:
    """`fds` has a descriptor for each folder, by its path in the view."""

    def __init__(self, fds: Mapping[str, int]) -> None:
        self.used_bytes = 0
        self.full: tuple[str, int] | None = None  # This has the folder that is full, and its size.
        self.writers: list[Command] = []  # These commands added to the folders before the last reading.
        self._fds = fds
        self._records: dict[Command, _WriterRecord] = {}
        self._growth = 0
        self._unexplained = 0
        self._read_at = 0.0

    def add(self, command: Command) -> None:
        self.update()
        self._records[command] = _WriterRecord(self._growth, self.full is not None)

    def remove(self, command: Command) -> None:
        if self._records.pop(command, None):
            self._unexplained = 0

    def file_bytes_of(self, command: Command) -> int:
        return min(self._records[command].file_bytes, self.used_bytes) if command in self._records else 0

    def update(self) -> None:
        if not self._fds:
            return
        before = self.used_bytes
        was_full = self.full is not None
        self.used_bytes = 0
        self.full = None
        self.writers = []
        for path, fd in self._fds.items():
            use = os.fstatvfs(fd)
            self.used_bytes += (use.f_blocks - use.f_bfree) * use.f_frsize + (use.f_files - use.f_ffree) * _INODE_BYTES
            if not self.full and use.f_blocks - use.f_bfree >= _NEARLY_FULL * use.f_blocks:
                self.full = ("root folder" if path == "/" else path, use.f_blocks * use.f_frsize)
        self._unexplained = min(self._unexplained, self.used_bytes)
        if self.used_bytes > before or self._unexplained:
            self._share_out(max(self.used_bytes - before, 0))
        if was_full and not self.full:
            for record in self._records.values():
                record.found_it_full = False
        self._read_at = time.monotonic()

    def _share_out(self, growth: int) -> None:
        self._growth += growth
        fresh = {}  # This has the bytes that each command has passed to write calls since the last reading.
        claims = {}  # This has the most growth that each could be the cause of.
        for command, record in self._records.items():
            tree = command.tree
            if record.spare_bytes or not tree.root or tree.changed_at > self._read_at or tree.has_run():
                passed_bytes = tree.passed_bytes()
                fresh[command] = passed_bytes - record.passed_bytes
                record.passed_bytes = passed_bytes
                unclaimed = self._growth - record.growth_at_start - record.file_bytes
                claims[command] = min(fresh[command] + record.spare_bytes, unclaimed)
        self._unexplained += growth
        total = self._unexplained
        scale = min(1, total / (sum(claims.values()) or 1))
        for command, claim in claims.items():
            record = self._records[command]
            share = max(int(claim * scale), growth if len(claims) == 1 else 0)
            record.file_bytes += share
            record.spare_bytes = max(fresh[command] - share, 0)
            self._unexplained -= share
            if share >= _LEAST_SHARE * total:
                self.writers.append(command)
            is_cause = share and record.file_bytes >= _LEAST_SHARE * (self._growth - record.growth_at_start)
            if self.full and is_cause and not record.found_it_full:
                command.findings.full_tmpfs = self.full
                command.note_hit("disk")
