"""Copying and comparing the bytes of open files, in bounded memory and without reading the holes of a sparse file."""

from __future__ import annotations

import errno
import fcntl
import os
from collections.abc import Iterator, Sequence

from governor._linux.constants import SEEK_DATA, SEEK_HOLE

_FICLONE = 0x40049409
_CHUNK_BYTES = 1 << 20
_NO_REFLINKS = (errno.EOPNOTSUPP, errno.ENOTTY, errno.EXDEV)


class ContentCopier:
    """It copies to one file system, and remembers from which others that one takes no reflinks."""

    def __init__(self) -> None:
        self._devices_without_reflinks: set[int] = set()

    def copy(self, source_fd: int, status: os.stat_result, target_fd: int) -> None:
        """As a reflink where that can be had. Otherwise holes stay holes. The target must be new and empty."""
        size_bytes = status.st_size
        if not size_bytes or self._reflink(source_fd, status.st_dev, target_fd):
            return
        if size_bytes <= min(_CHUNK_BYTES, status.st_blocks * 512):  # Most files are small, and have no holes.
            _send(source_fd, target_fd, 0, size_bytes)
            return
        os.ftruncate(target_fd, size_bytes)
        for start, end in _data_in([source_fd], size_bytes):
            os.lseek(target_fd, start, os.SEEK_SET)
            _send(source_fd, target_fd, start, end)

    def _reflink(self, source_fd: int, device: int, target_fd: int) -> bool:
        if device in self._devices_without_reflinks:
            return False
        try:
            fcntl.ioctl(target_fd, _FICLONE, source_fd)
        except OSError as error:
            if error.errno in _NO_REFLINKS:
                self._devices_without_reflinks.add(device)
            return False
        return True


def is_same(fd: int, other_fd: int) -> bool:
    size_bytes = os.fstat(fd).st_size
    if size_bytes != os.fstat(other_fd).st_size:
        return False
    if size_bytes <= _CHUNK_BYTES:
        return os.pread(fd, size_bytes, 0) == os.pread(other_fd, size_bytes, 0)
    for start, end in _data_in([fd, other_fd], size_bytes):
        for at in range(start, end, _CHUNK_BYTES):
            length = min(_CHUNK_BYTES, end - at)
            if os.pread(fd, length, at) != os.pread(other_fd, length, at):
                return False
    return True


def _send(source_fd: int, target_fd: int, at: int, end: int) -> None:
    while at < end:
        sent = os.sendfile(target_fd, source_fd, at, end - at)
        if not sent:  # The file has been cut short meanwhile.
            return
        at += sent


def _data_in(fds: Sequence[int], size_bytes: int) -> Iterator[tuple[int, int]]:
    """The start and the end of each range in which one of these files has data."""
    at = 0
    while at < size_bytes:
        start = min(_seek(fd, at, SEEK_DATA, size_bytes) for fd in fds)
        if start == size_bytes:
            return
        # The range is never empty, even if a hole has been punched there meanwhile.
        at = max(start + 1, *(_seek(fd, start, SEEK_HOLE, size_bytes) for fd in fds))
        yield start, at


def _seek(fd: int, at: int, kind: int, size_bytes: int) -> int:
    try:
        return min(os.lseek(fd, at, kind), size_bytes)
    except OSError as error:
        if error.errno != errno.ENXIO:  # This one says that the rest is a hole.
            raise
        return size_bytes
