"""The calls that put written files on the disk and that the standard library lacks."""

from __future__ import annotations

import ctypes

from governor._linux.calls import checked

# These can take seconds. CDLL lets go of the GIL meanwhile, so the caller's other threads and its event loop go on.
_libc = ctypes.CDLL(None, use_errno=True)

_SYNC_FILE_RANGE_WRITE = 2


def sync_file_system(fd: int) -> None:
    checked(_libc.syncfs(fd))


def start_writing(fd: int) -> None:
    """Have the disk begin on what was written to this file, without waiting. Only a later sync reports a failure."""
    _libc.sync_file_range(fd, ctypes.c_int64(0), ctypes.c_int64(0), _SYNC_FILE_RANGE_WRITE)
