"""The filter that asks about renames and links, and reading which paths such a call names."""

from __future__ import annotations

import errno
import os
import sys
from typing import NamedTuple

from governor._isolation import seccomp
from governor._isolation.listener import ASK, AT_FDCWD, Question, descriptor_in, path_from, text_at
from governor._isolation.syscalls import MACHINES, Architecture

NO_REPLACE, EXCHANGE = 1, 2


class Shape(NamedTuple):
    """Which arguments a call has, beside its two paths."""

    has_descriptors: bool = False
    has_flags: bool = False
    is_link: bool = False


_SHAPES = {
    "rename": Shape(),
    "renameat": Shape(has_descriptors=True),
    "renameat2": Shape(has_descriptors=True, has_flags=True),
    # Only git's links matter, and it calls `link` where there is such a call. So the table has only one of these two.
    "link": Shape(is_link=True),
    "linkat": Shape(has_descriptors=True, is_link=True),
}


def _shapes_in(architecture: Architecture) -> dict[int, Shape]:
    return {architecture.numbers[name]: shape for name, shape in _SHAPES.items() if name in architecture.numbers}


_SHAPES_BY_ARCHITECTURE = {each.audit: _shapes_in(each) for each in MACHINES.get(os.uname().machine, ())}


def listen() -> int:
    """Install the filter, and return its listener.

    A process can be under only one listener. So this raises OSError where Governor itself runs under one.
    """
    if not _SHAPES_BY_ARCHITECTURE or sys.maxsize <= 1 << 32:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    program = [seccomp.LOAD_ARCHITECTURE]
    for architecture, shapes in _SHAPES_BY_ARCHITECTURE.items():
        program += seccomp.on([architecture], [seccomp.LOAD_NUMBER, *seccomp.on(shapes, [ASK]), seccomp.ALLOW])
    return seccomp.install(seccomp.packed([*program, seccomp.ALLOW]), with_listener=True)


class AskedCall:
    """A call that waits for its answer. Its paths are for a process that is in /proc, and has the caller's root."""

    def __init__(self, question: Question) -> None:
        self.question = question
        self.process = b"%d" % question.pid
        self._shape = _SHAPES_BY_ARCHITECTURE[question.architecture][question.number]
        self.is_link = self._shape.is_link
        self.flags = question.arguments[4] & 0xFFFFFFFF if self._shape.has_flags else 0

    def source(self) -> bytes:
        return self._path(0)

    def target(self) -> bytes:
        return self._path(1)

    def _path(self, index: int) -> bytes:
        arguments = self.question.arguments
        if self._shape.has_descriptors:
            fd = descriptor_in(arguments[2 * index])
            address = arguments[2 * index + 1]
        else:
            fd = AT_FDCWD
            address = arguments[index]
        return path_from(self.process, fd, text_at(self.process, address)).rstrip(b"/")
