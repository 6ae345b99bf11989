"""Refusing changes to the mode, owner, times and attributes of files outside the view, which Landlock allows.

A second filter has the kernel stop each such call and ask the spawner, which looks up where the path leads.
"""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Callable
from typing import NamedTuple

from governor._isolation import seccomp
from governor._isolation.listener import ASK, AT_FDCWD, Listener, descriptor_in, path_from, text_at
from governor._isolation.syscalls import MACHINES
from governor._linux.constants import O_PATH

_AT_SYMLINK_NOFOLLOW = 0x100


class _Shape(NamedTuple):
    """Which of a call's arguments is which."""

    fd: int | None = None
    path: int | None = None
    flags: int | None = None
    follows_links: bool = True


_SHAPES = {
    **dict.fromkeys(("chmod", "chown", "utime", "utimes", "setxattr", "removexattr"), _Shape(path=0)),
    **dict.fromkeys(("lchown", "lsetxattr", "lremovexattr"), _Shape(path=0, follows_links=False)),
    **dict.fromkeys(("fchmod", "fchown", "fsetxattr", "fremovexattr"), _Shape(fd=0)),
    **dict.fromkeys(("fchmodat", "futimesat"), _Shape(fd=0, path=1)),
    **dict.fromkeys(("setxattrat", "removexattrat"), _Shape(fd=0, path=1, flags=2)),
    **dict.fromkeys(("fchmodat2", "utimensat"), _Shape(fd=0, path=1, flags=3)),
    "fchownat": _Shape(fd=0, path=1, flags=4),
}


def listen(machine: str, is_writable: Callable[[str], bool]) -> dict[int, Callable[[], None]]:
    """Install the filter, and give the descriptor to watch with the function that answers on it.

    A process can be under only one listener. So there is none inside another run that has one.
    """
    numbers = MACHINES[machine][0].numbers
    shapes = {numbers[name]: shape for name, shape in _SHAPES.items() if name in numbers}
    try:
        program = seccomp.packed([seccomp.LOAD_NUMBER, *seccomp.on(shapes, [ASK]), seccomp.ALLOW])
        fd = seccomp.install(program, with_listener=True)
    except OSError:
        return {}
    listener = Listener(fd)

    def answer() -> None:
        question = listener.receive()
        if question:
            path = _target(question.pid, shapes[question.number], question.arguments)
            is_allowed = path is None or is_writable(path) or path.startswith(("/dev/pts/", "/memfd:"))
            listener.answer(question, 0 if is_allowed else errno.EACCES)

    return {fd: answer}


def _target(pid: int, shape: _Shape, arguments: list[int]) -> str | None:
    """The file that the call would change. None if it would fail anyway, has no path, or can't be found out."""
    process = b"/proc/%d" % pid
    fd = AT_FDCWD if shape.fd is None else descriptor_in(arguments[shape.fd])
    follows = shape.follows_links and (shape.flags is None or not arguments[shape.flags] & _AT_SYMLINK_NOFOLLOW)
    try:
        path = b"" if shape.path is None else text_at(process, arguments[shape.path])
        if not path and fd != AT_FDCWD and os.lstat(path_from(process, fd, path)).st_mode & stat.S_IWUSR:
            return None  # It is open for writing, as /dev/null or an output file of the caller's may be.
        flags = O_PATH | (0 if follows or not path else os.O_NOFOLLOW)
        opened = os.open(path_from(process, fd, path), flags)
        try:
            found = os.readlink(f"/proc/self/fd/{opened}")
        finally:
            os.close(opened)
    except (OSError, OverflowError):
        return None
    return found if found.startswith("/") else None
