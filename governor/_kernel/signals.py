"""A helper's signals: a child's death wakes its poll, and what an agent sends to its parent does no harm."""

from __future__ import annotations

import os
import signal


def take_over() -> None:
    """Agents inherit whatever is ignored or blocked, but not handlers. So ignore by handling."""
    faults = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)  # carrying on would repeat them for ever
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL if number in faults else _carry_on)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def wakeup_fd() -> int:
    """A descriptor that turns readable with each signal."""
    read_fd, write_fd = os.pipe()
    os.set_blocking(read_fd, False)
    os.set_blocking(write_fd, False)
    signal.set_wakeup_fd(write_fd, warn_on_full_buffer=False)
    return read_fd


def close_wakeup_fd(read_fd: int) -> None:
    """The writing end goes first. With no reader, each signal would raise a SIGPIPE, and that the next, for ever."""
    os.close(signal.set_wakeup_fd(-1))
    os.close(read_fd)


def drain(fd: int) -> bytes:
    """The numbers of the signals that have come."""
    try:
        return os.read(fd, 4096)
    except BlockingIOError:
        return b""


def _carry_on(number: int, frame: object) -> None:
    pass
