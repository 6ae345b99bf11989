"""A seccomp listener: the kernel stops certain system calls, and asks another process whether they may go on.

A program could change a path between the answer and the call, so a listener stops accidents and not attacks.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import struct
from typing import NamedTuple

from governor._isolation import seccomp

ASK: seccomp.Instruction = (seccomp.RETURN, 0, 0, 0x7FC00000)
AT_FDCWD = -100
_RECEIVE, _SEND, _IS_VALID, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082102, 0x40082104
_QUESTION, _ANSWER = struct.Struct("QI4xiI8x6Q"), struct.Struct("QqiI")
_CONTINUE = 1
_WAKE_ON_SAME_CPU = 1
_OWN_FOLDERS = {b"/proc/self/": b"/", b"/proc/thread-self/": b"/", b"/dev/fd/": b"/fd/"}
_MOST_PATH_BYTES = 4096


class Question(NamedTuple):
    id: int
    pid: int  # That of the calling thread, in the PID namespace of whoever received the question.
    number: int
    architecture: int
    arguments: list[int]


class Listener:
    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.is_abandoned = False  # No process is under its filter any more.
        self._poller = select.poll()
        self._poller.register(fd, select.POLLIN)
        with contextlib.suppress(OSError):  # Linux 6.6 added this, and with it a question takes a fraction of the time.
            fcntl.ioctl(fd, _SET_FLAGS, _WAKE_ON_SAME_CPU)

    def receive(self) -> Question | None:
        """Return the next question, or None if there is none. It never blocks."""
        events = dict(self._poller.poll(0)).get(self.fd, 0)
        self.is_abandoned = bool(events & select.POLLHUP)
        if not events & select.POLLIN:
            return None
        try:
            identity, pid, number, architecture, *arguments = _QUESTION.unpack(
                fcntl.ioctl(self.fd, _RECEIVE, bytes(_QUESTION.size))
            )
        except OSError:  # The call was interrupted.
            return None
        return Question(identity, pid, number, architecture, arguments)

    def answer(self, question: Question, error: int = 0) -> None:
        """Have the call fail with that errno, or with 0 let it go on. Only the first answer counts."""
        try:
            fcntl.ioctl(self.fd, _SEND, _ANSWER.pack(question.id, 0, -error, 0 if error else _CONTINUE))
        except OSError:
            pass  # The call was interrupted, or has had its answer.

    def is_awaited(self, question: Question) -> bool:
        try:
            fcntl.ioctl(self.fd, _IS_VALID, struct.pack("Q", question.id))
        except OSError:
            return False
        return True


def descriptor_in(argument: int) -> int:
    """A descriptor is a signed int, and the kernel ignores the high half of its argument."""
    return (argument + 2**31) % 2**32 - 2**31


def text_at(process: bytes, address: int) -> bytes:
    """Read a path from a process's memory. Here and below, `process` is the path of its folder in /proc."""
    if not address:
        return b""
    fd = os.open(process + b"/mem", os.O_RDONLY)
    try:
        return os.pread(fd, _MOST_PATH_BYTES, address).partition(b"\0")[0]
    finally:
        os.close(fd)


def path_from(process: bytes, fd: int, path: bytes) -> bytes:
    """Return our own path to what a process names by a descriptor and a path, if we have the same root as it has."""
    for own, below in _OWN_FOLDERS.items():
        if path.startswith(own):
            return process + below + path[len(own) :]
    if path.startswith(b"/"):
        return path
    start = process + (b"/cwd" if fd == AT_FDCWD else b"/fd/%d" % fd)
    return start + b"/" + path if path else start
