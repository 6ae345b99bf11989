"""One command's processes, as they were last read from /proc, and what the dead ones used."""

from __future__ import annotations

import time
from collections.abc import Callable

from governor._linux import procfs
from governor._linux.children import Ending, kill, kill_all
from governor._linux.io_counters import io_of_each
from governor._linux.procfs import Process
from governor._linux.waiting import Steps, until

KILL_WAIT_S = 60  # Freeing a great deal of memory, or a stuck disk, can hold a killed process that long.
_KILL_AGAIN_S = 0.02
_OUT_OF_REACH_S = 1
_MOST_READINGS = 4


class ProcessTree:
    """The processes of one command.

    `read` asks the box's `Census` to update `processes`, and returns False if a process may have been missed.
    """

    def __init__(self, mark: int, read: Callable[[ProcessTree, bool], bool]) -> None:
        self.mark = mark
        self.root = 0  # This is the pid of the main process.
        self.root_status: int | None = None
        # Zombies are included, and parents come first. Each reading makes a new list.
        self.processes: list[Process] = []
        self.changed_at = 0.0
        # This is called when the main process or an orphan has been reaped.
        self.on_end: Callable[[], None] = lambda: None
        # This is called when the main process of a command with job control has stopped.
        self.on_stop: Callable[[], None] = lambda: None
        # This has the RLIMIT_FSIZE of each reaped process that died of that limit.
        self.fatal_file_limits: set[int] = set()
        self.largest_rss_bytes = 0  # Only processes that were reaped count here.
        self._read = read
        self._clocks: list[int | None] | None = []  # This has each process's CPU time from before the last reading.
        self._is_gone = False
        self._cpu_s = self._dead_cpu_s = 0.0
        self._io = self._dead_io = (0, 0)
        self._io_by_pid: dict[int, tuple[int, int]] = {}
        self._weighed: list[Process] | None = None  # This is the reading from which `_io` was computed.

    def has_run(self) -> bool:
        """Whether any process may have used CPU time since the last reading.

        If none has, nothing has changed, because a process has to run in order to fork, allocate or write.
        """
        return self._clocks is None or procfs.cpu_clocks_ns(self.processes) != self._clocks

    def invalidate(self) -> None:
        self._clocks, self.changed_at = None, time.monotonic()

    def take_reading(self, processes: list[Process], clocks_before: list[int | None]) -> None:
        """Store a new reading.

        `clocks_before` has the old processes' CPU times from just before it, so that `has_run` also notices a process
        that ran during the reading.
        """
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
        """Read the tree's processes afresh, and return them."""
        if not self._is_gone:
            self._read(self, thorough)
        return self.processes

    def last_members(self) -> list[Process]:
        """Like `members`, but cheap for a sleeping tree.

        If no process has run since the last reading, this returns the very same list without reading again.
        """
        return self.members() if not self._is_gone and self.has_run() else self.processes

    def live_members(self, thorough: bool = False) -> list[Process]:
        return [member for member in self.members(thorough) if member.is_alive]

    def is_empty(self) -> bool:
        """Whether no process is left.

        A process that forks and exits during a reading can hide its child, so a reading that may have missed one is
        repeated.
        """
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
        """Send SIGKILL to every process, and return how many we were allowed to signal.

        That leaves out a process that has become another user.
        """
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
        """Return the CPU time of live and dead processes.

        It can lag by a clock tick for each live process, and is never too high.
        """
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
        """Return the bytes dirtied for storage and the bytes passed to write calls, by live and dead processes.

        Parents are read first, so that a child that is reaped meanwhile isn't counted twice.
        """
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
        """Keep the last known figures of dead children whose parent ignores SIGCHLD.

        The kernel reaps such children itself, and adds their figures to nobody's.
        """
        discarding = {member.pid for member in self.processes if member.discards_children} & present
        for member in self.processes:
            if member.parent in discarding and member.pid not in present and not procfs.process(member.pid):
                self._add_dead(member.cpu_s, self._io_by_pid.pop(member.pid, (0, 0)))
