"""Keepers that have been stopped, as by a command's `kill -STOP $PPID`.

The template lets one go on as soon as it has work: its tree has run, a wall limit is due, or its caller has waited.
Until then it stays as it is, since whoever stopped it may be about to look at it.
"""

from __future__ import annotations

import select
import signal
import time
from dataclasses import dataclass

from governor._linux import procfs
from governor._linux.children import kill
from governor._linux.descendants import all_below
from governor._linux.waiting import NEVER
from governor._state import live
from governor._state.shelves import shelves

_LOOK_S = 0.02
_CALLERS_WAIT_S = 2
_LONGEST_STOP_S = 10  # For what the tree did just before we first looked.


@dataclass
class _StoppedKeeper:
    socket_fd: int  # Its end of the caller's socket.
    deadline: float
    cpu_clocks: dict[int, int | None]  # The CPU time of each process in its tree, when it was found stopped.


class StoppedKeepers:
    def __init__(self) -> None:
        self._stopped: dict[int, _StoppedKeeper] = {}

    def add(self, pid: int, name: str, socket_fd: int) -> None:
        clocks = {one.pid: procfs.cpu_clock_ns(one.pid) for one in all_below(pid)}
        deadline = time.monotonic() + min(_LONGEST_STOP_S, _wall_left_s(name))
        self._stopped[pid] = _StoppedKeeper(socket_fd, deadline, clocks)

    def forget(self, pid: int) -> None:
        self._stopped.pop(pid, None)

    def check(self) -> float:
        """Returns when to call it again."""
        now = time.monotonic()
        for pid, keeper in list(self._stopped.items()):
            clocks = keeper.cpu_clocks
            poller = select.poll()
            poller.register(keeper.socket_fd, select.POLLIN)
            has_run = list(map(procfs.cpu_clock_ns, clocks)) != list(clocks.values())
            has_ended = not all(found and found.is_alive for found in map(procfs.process, clocks))
            if poller.poll(0):
                keeper.deadline = min(keeper.deadline, now + _CALLERS_WAIT_S)
            if has_run or has_ended or now >= keeper.deadline:
                kill(pid, signal.SIGCONT)
                self.forget(pid)
        return now + _LOOK_S if self._stopped else NEVER


def _wall_left_s(keeper_name: str) -> float:
    try:
        boxes = [live.read_description(shelf + keeper_name) for shelf in shelves("live")]
    except OSError:
        boxes = []
    runs = [run for box in boxes if box for run in box.get("commands", [box])]
    deadlines = (run["started_at"] + run["limits"].get("wall_seconds", NEVER) for run in runs)
    return float(min(deadlines, default=NEVER) - time.time())
