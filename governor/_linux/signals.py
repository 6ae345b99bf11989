"""A helper's signals: a child's death wakes its poll, and what an agent sends to its parent does no harm."""

from __future__ import annotations

import os
import signal


def take_over() -> None:
    """Make signals harmless by giving them a handler that does nothing.

    Agents would inherit an ignored or blocked signal, but exec resets a handler.
    """
    # These keep their default, because returning from a handler would repeat the fault for ever.
    faults = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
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
    """Close the wakeup pipe, its writing end first.

    With no reader, each signal's write to the pipe would raise SIGPIPE, which would cause another write, for ever.
    """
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
