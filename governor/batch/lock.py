"""A claim on an open file or folder, which the kernel drops when its holder dies."""

from __future__ import annotations

import sys


def try_lock(fd: int) -> bool | None:
    """Try to lock the file. Return True on success, False if another holds the lock, and None if locks don't work."""
    if sys.platform == "win32":
        return None
    else:  # noqa: RET505 - mypy skips a platform's code only by its branch
        import fcntl

        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:  # Some network file systems have no locks.
            return None
        return True
