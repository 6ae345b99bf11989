"""Waiting in a way that lets other green threads run, where gevent or eventlet has patched the standard library.

Both make `select` cooperate, but not a call that blocks on a descriptor. eventlet also removes `select.poll`.
"""

from __future__ import annotations

import select
import sys
from typing import Protocol

# eventlet's os.read and os.write wait, even on a descriptor that is set not to block.
if sys.platform == "win32":
    from os import read, write
else:
    from posix import read, write

__all__ = ["READABLE", "SIGNAL_LOOK_S", "WRITABLE", "is_green", "new_poller", "read", "wait_for", "write"]

READABLE = 1  # POLLIN
WRITABLE = 4  # POLLOUT
# A signal that comes just before a wait begins doesn't end it, and Python runs the handler only afterwards.
SIGNAL_LOOK_S = 1


class Poller(Protocol):
    def register(self, fd: int, events: int, /) -> None: ...
    def unregister(self, fd: int, /) -> None: ...
    def poll(self, timeout_ms: float | None = None, /) -> list[tuple[int, int]]: ...


def is_green() -> bool:
    return select.select.__module__ != "select"


def new_poller() -> Poller:
    if sys.platform != "win32" and hasattr(select, "poll"):
        return select.poll()
    return _Selector()


def wait_for(fd: int, events: int) -> None:
    poller = new_poller()
    poller.register(fd, events)
    poller.poll()


class _Selector:
    """eventlet's `select` goes through its own hub, so it takes descriptors of any number."""

    def __init__(self) -> None:
        self._wishes: dict[int, int] = {}

    def register(self, fd: int, events: int, /) -> None:
        self._wishes[fd] = events

    def unregister(self, fd: int, /) -> None:
        del self._wishes[fd]

    def poll(self, timeout_ms: float | None = None, /) -> list[tuple[int, int]]:
        readers = [fd for fd, events in self._wishes.items() if events & READABLE]
        writers = [fd for fd, events in self._wishes.items() if events & WRITABLE]
        readable, writable, _ = select.select(readers, writers, [], None if timeout_ms is None else timeout_ms / 1000)
        return [(fd, READABLE) for fd in readable] + [(fd, WRITABLE) for fd in writable]
