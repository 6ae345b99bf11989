"""A claim on an open file or folder, which the kernel drops when its holder dies."""

from __future__ import annotations

import sys


def try_lock(fd: int) -> bool | None:
    """True if it is now ours, False if another holds it, and None where there are no locks."""
    if sys.platform == "win32":
        return None
    else:  # noqa: RET505 - mypy skips a platform's code only by its branch
        import fcntl

        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:  # some network file systems
            return None
        return True
