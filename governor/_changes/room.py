"""A full disk is a conflict. It is found before anything that the user sees has changed."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator

from governor._git.program import GitError
from governor._policy.quantities import format_size
from governor._text.names import printable
from governor.errors import EXPECTED, ApplyConflict

# For the folders that grow, for git's refs and locks, and for the record of an apply.
_SPARE_BYTES = 256 << 10
_SPARE_FILES = 32
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


def require_room(folder: str, size_bytes: int = 0, file_count: int = 0) -> None:
    """A file system that has no fixed number of blocks or of inodes gives that total as 0."""
    disk = os.statvfs(folder)
    needed_bytes = size_bytes + _SPARE_BYTES
    free_bytes = (disk.f_bfree if os.geteuid() == 0 else disk.f_bavail) * disk.f_frsize
    if disk.f_blocks and free_bytes < needed_bytes:
        raise no_room(folder, f"needs {format_size(needed_bytes)} there, and has {format_size(free_bytes)}")
    needed_files = file_count + _SPARE_FILES
    if disk.f_files and disk.f_favail < needed_files:
        raise no_room(folder, f"needs {needed_files:,} inodes there, and has {disk.f_favail:,}")


@contextlib.contextmanager
def noticing_full_disk(folder: str) -> Iterator[None]:
    """git often says only that it couldn't write, so the disk is asked why."""
    try:
        yield
    except GitError as error:
        try:
            require_room(folder)
        except ApplyConflict:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), folder) from error
        raise


def no_room(folder: str, detail: str = "ran out of it") -> ApplyConflict:
    return ApplyConflict(
        [folder], f"Nothing was written, for lack of room on the disk of {printable(folder)}: it {detail}. Make room."
    )


def is_full_disk(error: BaseException) -> bool:
    """An error of git's, or one from another process, has only the words."""
    return getattr(error, "errno", None) in _NO_ROOM or any(os.strerror(code) in str(error) for code in _NO_ROOM)


@contextlib.contextmanager
def explaining_full_disks(action: str, store_path: str) -> Iterator[None]:
    try:
        yield
    except EXPECTED as error:
        if isinstance(error, ApplyConflict) or not is_full_disk(error):
            raise
        raise ApplyConflict(
            [],
            f"The {action} stopped, because the disk of your folder or of {printable(store_path)} is full. "
            "Make room, and try again.",
        ) from None
