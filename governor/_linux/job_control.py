"""Running a command on a terminal as a shell would: as the foreground job of a session that its parent leads.

A command that leads its terminal's session is in an orphaned process group, and the kernel discards every SIGTSTP for
such a group. A program that answers Ctrl-Z with `kill(0, SIGTSTP)` would then wait for ever for its SIGCONT. So the
spawner, which leads a session, takes the terminal itself. A session has one terminal, and so one job.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import sys
import termios


class Job:
    """Making one takes the terminal for our session. Set `pid` once the command has started."""

    def __init__(self, terminal_fd: int) -> None:
        self.pid = 0
        fcntl.ioctl(terminal_fd, termios.TIOCSCTTY, 0)
        self._terminal_fd = os.dup(terminal_fd)

    def has_stopped(self) -> bool:
        """Whether its main process has stopped since the last call."""
        if sys.platform != "linux":  # Only Linux has a spawner.
            return False
        try:
            return os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WNOHANG) is not None
        except ChildProcessError:  # It has just ended.
            return False

    def close(self) -> None:
        """Give up the terminal. What is left in its foreground gets SIGHUP, as when a session's leader exits."""
        with contextlib.suppress(OSError):  # The terminal may have hung up.
            fcntl.ioctl(self._terminal_fd, termios.TIOCNOTTY)
        os.close(self._terminal_fd)


def leads_session() -> bool:
    return os.getsid(0) == os.getpid()


def take_foreground(terminal_fd: int) -> None:
    """In a new job, which has a process group of its own. Unless it blocks SIGTTOU, the kernel won't let it ask."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
    os.tcsetpgrp(terminal_fd, os.getpid())
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
