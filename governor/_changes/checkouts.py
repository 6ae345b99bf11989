"""Finding the user's folder again. It may have been moved, and another may have taken its path."""

from __future__ import annotations

import contextlib
import fcntl
import os
import struct
import time
from collections.abc import Iterator

from governor._files.trees import ancestors
from governor._store import cancelling

_FS_IOC_GETVERSION = 0x80087601


def identity_of(folder: str) -> str | None:
    """It lasts through a rename and a reboot. The generation tells a folder from an earlier one with the same inode."""
    try:
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        return None
    try:
        generation = 0
        with contextlib.suppress(OSError):
            generation = struct.unpack_from("I", fcntl.ioctl(fd, _FS_IOC_GETVERSION, bytes(8)))[0]
        return f"{os.fstat(fd).st_ino:x}.{generation:x}"
    finally:
        os.close(fd)


def folders_up_from(folder: str) -> list[str]:
    real = os.path.realpath(folder)
    return [real, *filter(None, ancestors(real))]


def find_checkout(path: str, identity: str | None) -> str | None:
    """The folder with that identity: at its old path, or else around the current folder."""
    candidates = [path]
    with contextlib.suppress(FileNotFoundError):
        candidates += folders_up_from(os.getcwd())
    for candidate in candidates:
        if identity and identity_of(candidate) == identity:
            return candidate
    return None


@contextlib.contextmanager
def locked(folder: str) -> Iterator[None]:
    """Of two agents whose work is applied at once, the second must be merged with what the first has written."""
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        while not _try_lock(fd):
            cancelling.check()
            time.sleep(0.02)
        yield
    finally:
        os.close(fd)


def _try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # NFS can't lock a folder. Each file is still checked just before it is replaced.
    return True
