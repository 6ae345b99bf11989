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


class NightWatch:
    """The template's side."""

    def __init__(self) -> None:
        self._ours, self.theirs = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_DGRAM)
        self.fd = self._ours.fileno()
        self._rounds: dict[float, dict[int, Asleep]] = {}  # By interval, and then by keeper.
        self._due: dict[float, float] = {}
        self._host_tasks = procfs.host_tasks_and_last_pid()[0]

    def take_request(self) -> None:
        request = Asleep._from_plain(marshal.loads(self._ours.recv(1 << 17)))
        self.forget(request.keeper_pid)
        interval_s = 0.25
        while 2 * interval_s <= request.interval_s:  # With few different intervals, many share each round.
            interval_s *= 2
        self._rounds.setdefault(interval_s, {})[request.keeper_pid] = request
        self._due.setdefault(interval_s, time.monotonic() + interval_s)

    def forget(self, keeper_pid: int) -> None:
        for sleepers in self._rounds.values():
            sleepers.pop(keeper_pid, None)

    def make_rounds(self, keepers: Container[int]) -> float:
        """Wake those of `keepers` whose trees have run. Returns when the next round is due."""
        now = time.monotonic()
        for interval_s in [interval_s for interval_s, due in self._due.items() if due <= now]:
            tasks = procfs.host_tasks_and_last_pid()[0]
            if tasks > self._host_tasks + _NEW_TASKS_TO_WAKE_FOR:
                self._host_tasks = tasks
                self.wake_all(keepers)
                break
            self._host_tasks = min(self._host_tasks, tasks)
            sleepers = self._rounds[interval_s]
            for request in list(sleepers.values()):
                if list(map(procfs.cpu_clock_ns, request.pids)) != request.clocks_ns:
                    _wake(sleepers.pop(request.keeper_pid).keeper_pid, keepers)
            self._due[interval_s] = now + interval_s
            if not sleepers:
                del self._due[interval_s], self._rounds[interval_s]
        return min(self._due.values(), default=NEVER)

    def wake_all(self, keepers: Container[int]) -> None:
        for sleepers in self._rounds.values():
            for pid in sleepers:
                _wake(pid, keepers)
        self._rounds, self._due = {}, {}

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
