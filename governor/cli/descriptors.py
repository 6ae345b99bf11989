"""The descriptors that the shell gave us."""

from __future__ import annotations

import os


def inherited() -> list[int]:
    """The standard three, and others as for `<(...)` or make's jobserver. Our own are not inheritable."""
    fds = []
    for fd in map(int, os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ()):
        try:
            fds += [fd] * os.get_inheritable(fd)
        except OSError:
            pass  # That was the listing's own.
    return fds


def named_in(argv: list[bytes]) -> list[int]:
    """A descriptor that merely leaked to us must not be a way out of the view."""
    return [
        fd for fd in inherited() if any(word.endswith((b"/dev/fd/%d" % fd, b"/proc/self/fd/%d" % fd)) for word in argv)
    ]


def fill_closed_streams() -> None:
    """After `>&-`, one of our sockets would otherwise get the stream's number and be taken for it."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(fd)


def point_at_nothing(*numbers: int) -> None:
    null_fd = os.open(os.devnull, os.O_RDWR)
    for number in numbers:
        os.dup2(null_fd, number)
    os.close(null_fd)
