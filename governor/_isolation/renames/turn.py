"""Movers take turns, by a lock on one file. In that file the mover that has the turn lists the threads that it holds.

A thread whose question has been taken can't stop until it has its answer. If its own mover is waiting for the turn,
each mover would wait for the other. So the waiting one has the kernel restart the call, which lets the thread stop. It
asks again from its new working folder.
"""

from __future__ import annotations

import contextlib
import fcntl
import os

from governor._linux import files
from governor._linux.waiting import NEVER, wait_until

# The kernel's ERESTARTNOINTR. A thread that has a stop pending never sees it, and makes its call again.
RESTART = 513


class Turn:
    """It is for a process whose working folder is /proc."""

    def __init__(self, lock_fd: int) -> None:
        self._fd = lock_fd
        self._is_ours = False

    def take(self, caller_pid: int) -> bool:
        """Wait for the turn. Return False, without it, if another mover is stopping our caller."""
        wait_until(lambda: self._try_to_take() or self._is_held(caller_pid), NEVER)
        return self._is_ours

    def note_held(self, pid: int) -> None:
        """Call it once that thread has been told to stop."""
        with contextlib.suppress(OSError):  # The thread then counts as stuck in the kernel.
            os.pwrite(self._fd, b"%d\n" % pid, os.fstat(self._fd).st_size)

    def end(self) -> None:
        os.ftruncate(self._fd, 0)
        fcntl.lockf(self._fd, fcntl.LOCK_UN)

    def _try_to_take(self) -> bool:
        try:
            fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return False
        self._is_ours = True
        os.ftruncate(self._fd, 0)
        return True

    def _is_held(self, pid: int) -> bool:
        if b"%d" % pid not in os.pread(self._fd, os.fstat(self._fd).st_size, 0).split(b"\n")[:-1]:
            return False
        # A mover that was killed has left its list behind, but traces nothing.
        return bool(files.field(files.read(f"{pid}/status"), b"TracerPid:"))
