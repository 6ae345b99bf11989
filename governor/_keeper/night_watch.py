"""One reading for many sleeping boxes.

To allocate, fork or write, a process must run. So a keeper whose whole tree sleeps gives the template each process's
CPU clock, and sleeps too. The template reads those clocks as often as the keeper would have sampled, and wakes it as
soon as one has moved. Two hundred sleeping agents then cost a few wake-ups a second in all.
"""

from __future__ import annotations

import _socket
import marshal
import os
import time

from governor._kernel import calls, procfs
from governor._kernel.tree import kill
from governor._kernel.waiting import NEVER
from governor._protocol.messages import Asleep

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from collections.abc import Container

    from governor._kernel.tree import Tree
else:
    import _signal as signal

WAKE_SIGNAL = signal.SIGUSR1
_MOST_PROCESSES = 2000  # They have to fit in one datagram.
_NEW_TASKS_TO_WAKE_FOR = 512  # The backstop on a run's tasks has to follow the host's count.


class Round:
    """The sleepers whose clocks are read together."""

    def __init__(self, due: float) -> None:
        self.due = due
        self.sleepers: dict[int, Asleep] = {}  # By keeper.
        self._clocks: tuple[list[int], list[int | None]] | None = None  # The ids and the readings of them all.

    def add(self, request: Asleep) -> None:
        self.sleepers[request.keeper_pid], self._clocks = request, None

    def forget(self, keeper_pid: int) -> None:
        if self.sleepers.pop(keeper_pid, None):
            self._clocks = None

    def take_awake(self) -> list[int]:
        """The keepers whose trees have run."""
        if self._is_still():
            return []
        awake = [pid for pid, one in self.sleepers.items() if list(map(procfs.cpu_clock_ns, one.pids)) != one.clocks_ns]
        for pid in awake:
            self.forget(pid)
        return awake

    def _is_still(self) -> bool:
        """The usual answer, with no Python run for each process."""
        if self._clocks is None:
            ids = [procfs.cpu_clock_id(pid) for one in self.sleepers.values() for pid in one.pids]
            self._clocks = ids, [reading for one in self.sleepers.values() for reading in one.clocks_ns]
        try:
            return list(map(time.clock_gettime_ns, self._clocks[0])) == self._clocks[1]
        except OSError:  # One has gone.
            return False


class NightWatch:
    """The template's side."""

    def __init__(self) -> None:
        self._ours, self.theirs = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_DGRAM)
        self.fd = self._ours.fileno()
        self._rounds: dict[float, Round] = {}  # By interval.
        self._host_tasks = procfs.host_tasks_and_last_pid()[0]

    def take_request(self) -> None:
        request = Asleep._from_plain(marshal.loads(self._ours.recv(1 << 17)))
        self.forget(request.keeper_pid)
        interval_s = 0.25
        while 2 * interval_s <= request.interval_s:  # With few different intervals, many share each round.
            interval_s *= 2
        self._rounds.setdefault(interval_s, Round(time.monotonic() + interval_s)).add(request)

    def forget(self, keeper_pid: int) -> None:
        for one in self._rounds.values():
            one.forget(keeper_pid)

    def make_rounds(self, keepers: Container[int]) -> float:
        """Wake those of `keepers` whose trees have run. Returns when the next round is due."""
        now = time.monotonic()
        for interval_s, one in [item for item in self._rounds.items() if item[1].due <= now]:
            tasks = procfs.host_tasks_and_last_pid()[0]
            if tasks > self._host_tasks + _NEW_TASKS_TO_WAKE_FOR:
                self._host_tasks = tasks
                self.wake_all(keepers)
                break
            self._host_tasks = min(self._host_tasks, tasks)
            for pid in one.take_awake():
                _wake(pid, keepers)
            one.due = now + interval_s
            if not one.sleepers:
                del self._rounds[interval_s]
        return min([one.due for one in self._rounds.values()], default=NEVER)

    def wake_all(self, keepers: Container[int]) -> None:
        while self._rounds:
            for pid in self._rounds.popitem()[1].sleepers:
                _wake(pid, keepers)

    def hand_over(self) -> _socket.socket:
        """In a keeper, just after its fork."""
        self._ours.close()
        return self.theirs


def _wake(pid: int, keepers: Container[int]) -> None:
    if pid in keepers:
        kill(pid, WAKE_SIGNAL)


class Sleeper:
    """A keeper's side."""

    def __init__(self, socket: _socket.socket) -> None:
        self._socket = socket
        self._template_pid = os.getppid()
        self._clocks: dict[int, int | None] = {}
        self._still_since = NEVER
        self._lent_interval_s = NEVER
        calls.signal_on_parents_death(WAKE_SIGNAL)

    def note_wake(self) -> None:
        self._lent_interval_s = NEVER

    def lend_watch(self, tree: Tree, interval_s: float, sampled_at: float) -> bool:
        """True if the template will wake us when the tree runs. `sampled_at` is the oldest of our last samples."""
        clocks = {member.pid: procfs.cpu_clock_ns(member.pid) for member in tree.last_members()}
        if clocks != self._clocks or None in clocks.values():
            self._clocks, self._still_since, self._lent_interval_s = clocks, time.monotonic(), NEVER
        if sampled_at <= self._still_since or os.getppid() != self._template_pid or len(clocks) > _MOST_PROCESSES:
            return False
        if interval_s < self._lent_interval_s:
            request = Asleep(os.getpid(), list(clocks), list(clocks.values()), interval_s)
            try:
                self._socket.send(marshal.dumps(request._plain()), _socket.MSG_DONTWAIT)
            except OSError:
                return False
            self._lent_interval_s = interval_s
        return True
