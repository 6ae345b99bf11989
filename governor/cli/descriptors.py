"""The descriptors that the shell gave us."""

from __future__ import annotations

import os


def inherited() -> list[int]:
    """Return the descriptors that we inherited: the standard three, and others as for `<(...)` or make's jobserver.

    Those that Python opened are not inheritable, which tells them apart.
    """
    fds = []
    for fd in map(int, os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ()):
        try:
            fds += [fd] * os.get_inheritable(fd)
        except OSError:
            pass  # That was the listing's own descriptor, which is closed by now.
    return fds


def named_in(argv: list[bytes]) -> list[int]:
    """Return the inherited descriptors that an argument names, as /dev/fd/N does.

    Only these are passed on, because one that merely leaked to us could be a way out of the sandbox's view.
    """
    return [
        fd for fd in inherited() if any(word.endswith((b"/dev/fd/%d" % fd, b"/proc/self/fd/%d" % fd)) for word in argv)
    ]


def fill_closed_streams() -> None:
    """Open /dev/null on any closed standard stream, as after `>&-`, so that none of our sockets gets its number."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(fd)


def point_at_nothing(*numbers: int) -> None:
    null_fd = os.open(os.devnull, os.O_RDWR)
    for number in numbers:
        os.dup2(null_fd, number)
    os.close(null_fd)
