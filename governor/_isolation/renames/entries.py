"""An entry of a folder that is held open, so that no later rename or symlink can lead the work on it elsewhere."""

from __future__ import annotations

import contextlib
import ctypes
import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from governor._isolation.syscalls import MACHINES
from governor._linux import calls
from governor._linux.constants import O_PATH

SPARE_PREFIX = ".governor-rename-"
_NUMBERS = MACHINES[os.uname().machine][0].numbers if os.uname().machine in MACHINES else {}
_NO_FOLLOW, _NO_AUTOMOUNT = 0x100, 0x800
_STATX_MOUNT_ID, _MOUNT_ID_AT = 0x1000, 18
_O_NOATIME = 0o1000000
_UTIME_OMIT = (1 << 30) - 2
_OVERLAY_MAGIC = 0x794C7630


class HeldEntry(NamedTuple):
    parent_fd: int
    name: bytes

    @property
    def parent(self) -> HeldEntry:
        return HeldEntry(self.parent_fd, b".")

    def status(self) -> os.stat_result:
        return os.lstat(self.name, dir_fd=self.parent_fd)

    def exists(self) -> bool:
        try:
            self.status()
        except FileNotFoundError:
            return False
        return True

    def is_folder(self) -> bool:
        return self.exists() and stat.S_ISDIR(self.status().st_mode)

    def mount_id(self) -> int:
        status = (ctypes.c_uint64 * 32)()
        calls.syscall(_NUMBERS["statx"], *self, _NO_FOLLOW | _NO_AUTOMOUNT, _STATX_MOUNT_ID, status)
        return int(status[_MOUNT_ID_AT])

    def is_mount_point(self) -> bool:
        return self.mount_id() != self.parent.mount_id()

    def is_on_overlay(self) -> bool:
        status = (ctypes.c_long * 32)()
        calls.syscall(_NUMBERS["fstatfs"], self.parent_fd, status)
        return bool(status[0] == _OVERLAY_MAGIC)

    def copy_up(self) -> None:
        """Have the overlay copy it to the upper layer, by setting its time of access to what that already is."""
        seconds, nanoseconds = divmod(self.status().st_atime_ns, 10**9)
        times = (ctypes.c_long * 4)(seconds, nanoseconds, 0, _UTIME_OMIT)
        calls.syscall(_NUMBERS["utimensat"], *self, times, _NO_FOLLOW)

    def rename(self, target: HeldEntry) -> None:
        os.rename(self.name, target.name, src_dir_fd=self.parent_fd, dst_dir_fd=target.parent_fd)

    def move_mount(self, target: HeldEntry) -> None:
        calls.syscall(_NUMBERS["move_mount"], *self, *target, 0)

    @contextlib.contextmanager
    def opened(self) -> Iterator[int]:
        """Open the folder that it is."""
        flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW | _O_NOATIME
        fd = os.open(self.name, flags, dir_fd=self.parent_fd)
        try:
            yield fd
        finally:
            os.close(fd)


@contextlib.contextmanager
def entry_at(path: bytes) -> Iterator[HeldEntry]:
    folder, name = os.path.split(path)
    fd = os.open(folder, O_PATH | os.O_DIRECTORY)
    try:
        yield HeldEntry(fd, name)
    finally:
        os.close(fd)


def entries_in(folder_fd: int) -> list[HeldEntry]:
    return [HeldEntry(folder_fd, os.fsencode(name)) for name in os.listdir(folder_fd)]


def spare_name() -> bytes:
    return SPARE_PREFIX.encode() + os.urandom(6).hex().encode()
