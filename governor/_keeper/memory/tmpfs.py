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

_INODE_BYTES = 1024  # What the kernel itself reckons an empty tmpfs file to cost.
_NEARLY_FULL = 0.99
_LEAST_SHARE = 0.1  # A command that wrote less of the growth than this did not fill a folder.


@dataclass
class _Account:
    growth_at_start: int
    found_it_full: bool
    file_bytes: int = 0
    passed_bytes: int = 0
    spare_bytes: int = 0  # Those that it passed before the last reading, beyond its share of the growth.


class TmpfsLedger:
    """`fds` has a descriptor for each folder, by its path in the view."""

    def __init__(self, fds: Mapping[str, int]) -> None:
        self.used_bytes = 0
        self.full: tuple[str, int] | None = None  # Which folder is, and its size.
        self.writers: list[Command] = []  # Those that added to the folders before the last reading.
        self._fds = fds
        self._accounts: dict[Command, _Account] = {}
        self._growth = self._unexplained = 0
        self._read_at = 0.0

    def add(self, command: Command) -> None:
        self.update()
        self._accounts[command] = _Account(self._growth, self.full is not None)

    def remove(self, command: Command) -> None:
        if self._accounts.pop(command, None):
            self._unexplained = 0

    def file_bytes_of(self, command: Command) -> int:
        return min(self._accounts[command].file_bytes, self.used_bytes) if command in self._accounts else 0

    def update(self) -> None:
        if not self._fds:
            return
        before, was_full, self.used_bytes, self.full, self.writers = self.used_bytes, self.full, 0, None, []
        for path, fd in self._fds.items():
            use = os.fstatvfs(fd)
            self.used_bytes += (use.f_blocks - use.f_bfree) * use.f_frsize + (use.f_files - use.f_ffree) * _INODE_BYTES
            if use.f_blocks - use.f_bfree >= _NEARLY_FULL * use.f_blocks:
                self.full = self.full or ("root folder" if path == "/" else path, use.f_blocks * use.f_frsize)
        self._unexplained = min(self._unexplained, self.used_bytes)
        if self.used_bytes > before or self._unexplained:
            self._share_out(max(self.used_bytes - before, 0))
        for account in self._accounts.values() if was_full and not self.full else ():
            account.found_it_full = False
        self._read_at = time.monotonic()

    def _share_out(self, growth: int) -> None:
        self._growth += growth
        fresh, claims = {}, {}
        for command, account in self._accounts.items():
            tree = command.tree
            if account.spare_bytes or not tree.root or tree.changed_at > self._read_at or tree.has_run():
                before, account.passed_bytes = account.passed_bytes, tree.passed_bytes()
                fresh[command] = account.passed_bytes - before
                unclaimed = self._growth - account.growth_at_start - account.file_bytes
                claims[command] = min(fresh[command] + account.spare_bytes, unclaimed)
        self._unexplained = total = self._unexplained + growth
        scale = min(1, total / (sum(claims.values()) or 1))
        for command, claim in claims.items():
            account, share = self._accounts[command], max(int(claim * scale), growth if len(claims) == 1 else 0)
            account.file_bytes += share
            account.spare_bytes = max(fresh[command] - share, 0)
            self._unexplained -= share
            if share >= _LEAST_SHARE * total:
                self.writers.append(command)
            is_cause = share and account.file_bytes >= _LEAST_SHARE * (self._growth - account.growth_at_start)
            if self.full and is_cause and not account.found_it_full:
                command.findings.full_tmpfs = self.full
                command.note_hit("disk")
