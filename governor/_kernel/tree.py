"""One command's processes, as they were last read from /proc, and what the dead ones used."""

from __future__ import annotations

import time
from collections.abc import Callable

from governor._kernel import procfs
from governor._kernel.children import Ending, kill, kill_all
from governor._kernel.io_counters import io_of_each
from governor._kernel.procfs import Process
from governor._kernel.waiting import Steps, until

KILL_WAIT_S = 60  # Freeing a great deal of memory, or a stuck disk, can hold a killed process that long.
_KILL_AGAIN_S = 0.02
_OUT_OF_REACH_S = 1
_MOST_READINGS = 4


class Tree:
    """`read` has the box's census bring `processes` up to date. It returns False if a process may have been missed."""

    def __init__(self, mark: int, read: Callable[[Tree, bool], bool]) -> None:
        self.mark = mark
        self.root = 0  # The main process.
        self.root_status: int | None = None
        self.processes: list[
            Process
        ] = []  # Zombies are included, and parents come first. Each reading makes a new list.
        self.changed_at = 0.0
        self.on_end: Callable[[], None] = lambda: None  # Called when the main process or an orphan has been reaped.
        self.fatal_file_limits: set[int] = set()  # The RLIMIT_FSIZE of each reaped process that died of it.
        self.largest_rss_bytes = 0  # Among those that were reaped.
        self._read = read
        self._clocks: list[int | None] | None = []  # The CPU time of each process before the last reading.
        self._is_gone = False
        self._cpu_s = self._dead_cpu_s = 0.0
        self._io = self._dead_io = (0, 0)
        self._io_by_pid: dict[int, tuple[int, int]] = {}
        self._weighed: list[Process] | None = None  # The reading that `_io` is of.

    def has_run(self) -> bool:
        """False proves that nothing has changed since the last reading: to fork, allocate or write, a process runs."""
        return self._clocks is None or procfs.cpu_clocks_ns(self.processes) != self._clocks

    def invalidate(self) -> None:
        self._clocks, self.changed_at = None, time.monotonic()

    def take_reading(self, processes: list[Process], clocks_before: list[int | None]) -> None:
        """`clocks_before` is of the old processes, from just before the reading, so that what ran during it shows."""
        pids = [process.pid for process in processes]
        is_same = pids == [process.pid for process in self.processes]
        if not is_same:
            self._keep_figures_of_discarded(set(pids))
        self._clocks = clocks_before if is_same and None not in clocks_before else None
        self.processes, self.changed_at = processes, time.monotonic()

    def note_end(self, ending: Ending) -> None:
        self.invalidate()
        self._add_dead(ending.cpu_s, ending.io)
        self.largest_rss_bytes = max(self.largest_rss_bytes, ending.peak_rss_bytes)
        if ending.file_limit_bytes is not None:
            self.fatal_file_limits.add(ending.file_limit_bytes)
        if ending.pid == self.root and self.root_status is None:
            self.root_status = ending.status
        self.on_end()

    def members(self, thorough: bool = False) -> list[Process]:
        """A fresh reading."""
        if not self._is_gone:
            self._read(self, thorough)
        return self.processes

    def last_members(self) -> list[Process]:
        """As `members`, but cheap for a sleeping tree: then it is the very same list as before."""
        return self.members() if not self._is_gone and self.has_run() else self.processes

    def live_members(self, thorough: bool = False) -> list[Process]:
        return [member for member in self.members(thorough) if member.is_alive]

    def is_empty(self) -> bool:
        """A process that forks and exits during a reading can hide its child from it, so a doubtful one is repeated."""
        if not self._is_gone:
            for attempt in range(_MOST_READINGS):
                if self._read(self, attempt > 1) or self.processes:
                    break
            self._is_gone = not self.processes and self.root_status is not None
        return not self.processes

    def signal(self, *numbers: int) -> None:
        members = self.live_members()
        for number in numbers:
            for member in members:
                kill(member.pid, number)

    def kill(self, thorough: bool = False) -> int:
        """SIGKILL to all. Returns how many were in reach: a process that became another user is not."""
        return kill_all(self.live_members(thorough))

    def until_killed(self) -> Steps[int]:
        """After a first `kill`, go on until all are gone. Returns the number of processes that survived."""
        began = time.monotonic()
        while not (yield from until(self.is_empty, _KILL_AGAIN_S)):
            waited_s = time.monotonic() - began
            in_reach = self.kill(thorough=waited_s > 0.2)
            survivors = sum(member.is_alive for member in self.processes)
            if waited_s > (_OUT_OF_REACH_S if survivors and not in_reach else KILL_WAIT_S):
                return survivors
        return 0

    def cpu_s(self) -> float:
        """The dead are included. It can lag by a clock tick for each live process, and is never too high."""
        live_s = sum(member.cpu_s for member in self.last_members())
        self._cpu_s = max(self._cpu_s, self._dead_cpu_s + live_s)
        return self._cpu_s

    def written_bytes(self) -> int | None:
        """Bytes dirtied for storage."""
        return self._weigh()[0] if procfs.COUNTS_WRITES else None

    def passed_bytes(self) -> int:
        """Bytes passed to any write call, whether they went to a disk, a tmpfs or a pipe."""
        return self._weigh()[1]

    def longest_cpu_wait_s(self) -> float | None:
        waits = (procfs.longest_cpu_wait_s(member.pid) for member in self.live_members())
        return max((wait for wait in waits if wait is not None), default=None)

    def _weigh(self) -> tuple[int, int]:
        """Parents are read first, so that a child which is reaped meanwhile isn't counted twice."""
        if (members := self.last_members()) is not self._weighed:
            self._weighed = members
            self._io_by_pid = io_of_each(members)
        written, passed = map(sum, zip(self._dead_io, *self._io_by_pid.values(), strict=True))
        self._io = (max(self._io[0], written), max(self._io[1], passed))
        return self._io

    def _add_dead(self, cpu_s: float, io: tuple[int, int]) -> None:
        self._dead_cpu_s += cpu_s
        self._dead_io = (self._dead_io[0] + io[0], self._dead_io[1] + io[1])

    def _keep_figures_of_discarded(self, present: set[int]) -> None:
        """The children of a parent that ignores SIGCHLD are reaped by the kernel, and nobody inherits their figures."""
        discarding = {member.pid for member in self.processes if member.discards_children} & present
        for member in self.processes:
            if member.parent in discarding and member.pid not in present and not procfs.process(member.pid):
                self._add_dead(member.cpu_s, self._io_by_pid.pop(member.pid, (0, 0)))
