"""Refusing changes to the mode, owner, times and attributes of files outside the view, which Landlock allows.

A second filter has the kernel stop each such call and ask the spawner, which looks up where the path leads. A program
could change the path between the answer and the call, so this stops accidents and not attacks.
"""

from __future__ import annotations

import errno
import fcntl
import os
import select
import stat
import struct
from collections.abc import Callable
from typing import NamedTuple

from governor._isolation import seccomp
from governor._isolation.syscalls import MACHINES
from governor._values.linux import O_PATH

_ASK: seccomp.Instruction = (seccomp.RETURN, 0, 0, 0x7FC00000)
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_QUESTION, _ANSWER = struct.Struct("QI4xi12x6Q"), struct.Struct("QqiI")
_CONTINUE = 1
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW = -100, 0x100
_OWN_FOLDERS = {b"/proc/self/": b"/", b"/proc/thread-self/": b"/", b"/dev/fd/": b"/fd/"}
_MOST_PATH_BYTES = 4096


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

    A process can be under only one listener. So there is none inside another run under Landlock, whose own still asks.
    """
    numbers = MACHINES[machine][0].numbers
    shapes = {numbers[name]: shape for name, shape in _SHAPES.items() if name in numbers}
    try:
        program = seccomp.packed([seccomp.LOAD_NUMBER, *seccomp.on(shapes, [_ASK]), seccomp.ALLOW])
        fd = seccomp.install(program, with_listener=True)
    except OSError:
        return {}

    def answer() -> None:
        try:
            poller = select.poll()
            poller.register(fd, select.POLLIN)
            if poller.poll(0):  # The caller may have been killed since, and then the next line could block.
                identity, pid, number, *arguments = _QUESTION.unpack(fcntl.ioctl(fd, _RECEIVE, bytes(_QUESTION.size)))
                path = _target(pid, shapes[number], arguments)
                is_allowed = path is None or is_writable(path) or path.startswith(("/dev/pts/", "/memfd:"))
                error, flags = (0, _CONTINUE) if is_allowed else (-errno.EACCES, 0)
                fcntl.ioctl(fd, _SEND, _ANSWER.pack(identity, 0, error, flags))
        except OSError:
            pass  # The call was interrupted.

    return {fd: answer}


def _target(pid: int, shape: _Shape, arguments: list[int]) -> str | None:
    """The file that the call would change. None if it would fail anyway, has no path, or can't be found out."""
    process, fd = b"/proc/%d" % pid, _AT_FDCWD if shape.fd is None else (arguments[shape.fd] + 2**31) % 2**32 - 2**31
    start = process + (b"/cwd" if fd == _AT_FDCWD else b"/fd/%d" % fd)
    follows = shape.follows_links and (shape.flags is None or not arguments[shape.flags] & _AT_SYMLINK_NOFOLLOW)
    try:
        path = b"" if shape.path is None else _text_at(process, arguments[shape.path])
        if not path and fd != _AT_FDCWD and os.lstat(start).st_mode & stat.S_IWUSR:
            return None  # It is open for writing, as /dev/null or an output file of the caller's may be.
        for own, below in _OWN_FOLDERS.items():
            path = process + below + path[len(own) :] if path.startswith(own) else path
        flags = O_PATH | (0 if follows or not path else os.O_NOFOLLOW)
        opened = os.open(os.path.join(start, path) if path else start, flags)
        try:
            found = os.readlink(f"/proc/self/fd/{opened}")
        finally:
            os.close(opened)
    except (OSError, OverflowError):
        return None
    return found if found.startswith("/") else None


def _text_at(process: bytes, address: int) -> bytes:
    if not address:
        return b""
    with open(process + b"/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), _MOST_PATH_BYTES, address).partition(b"\0")[0]
