"""A run's process tree. The keeper is a subreaper, so the tree is all that descends from it, whatever daemonises."""

from __future__ import annotations

import os
import resource
import sys

from governor._kernel import calls, procfs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from governor._kernel.procfs import Process

_SIGKILL, _SIGXFSZ = 9, 25
_reaped_io = (0, 0)  # This process's `children_io`, as it was last read.


class Tree:
    resident_bytes = staticmethod(procfs.resident_bytes)
    proportional_bytes = staticmethod(procfs.proportional_bytes)

    def __init__(self) -> None:
        self.root = 0  # our own child: the main process, or bwrap
        self.root_status: int | None = None
        self.helpers: tuple[int, ...] = ()  # in the tree, but Governor's
        self.outsiders: set[int] = set()  # our children that are no part of it
        self.fatal_file_limits: set[int] = set()  # The RLIMIT_FSIZE of each reaped process that died of it.
        self.largest_rss_bytes = 0  # of any one that we reaped
        self.passed_to_write_bytes = 0  # known at the end
        self._descendants = procfs.Descendants()
        self._members: list[Process] = []
        self._clocks: dict[int, int | None] = {}
        self._is_settled = False
        self._has_children = True
        self._reaped_cpu_s = 0.0
        self._cpu_s = self._discarded_cpu_s = 0.0
        self._written = self._discarded_written = 0
        self._written_by: dict[int, int] = {}
        self._weighed: list[Process] | None = None  # the members when their writes were last read
        self._io_before = _reaped_io

    def plant(self, pid: int) -> None:
        self.root = pid
        self._descendants = procfs.Descendants(born_after=pid - 1)

    def reap(self) -> None:
        """Collect the dead. Until then they count against pids.max."""
        try:
            while ended := calls.ended_child():
                reaped = reap(*ended)
                if not (pid := reaped[0]):
                    break
                if pid in self.outsiders:
                    self.outsiders.remove(pid)
                else:
                    self.note_end(*reaped)
        except ChildProcessError:
            self._has_children = False

    def note_end(self, pid: int, status: int, cpu_s: float, peak_rss_bytes: int, file_limit_bytes: int | None) -> None:
        self._is_settled = False
        self._reaped_cpu_s += cpu_s
        self.largest_rss_bytes = max(self.largest_rss_bytes, peak_rss_bytes)
        if file_limit_bytes is not None:
            self.fatal_file_limits.add(file_limit_bytes)
        if pid == self.root and self.root_status is None:
            self.root_status = status

    def is_empty(self) -> bool:
        self.reap()
        return not self._has_children or (bool(self.outsiders) and not self.members())

    def _has_run(self) -> bool:
        """False proves that nothing has changed since `members`: to fork, allocate or write, a process must run."""
        return not self._is_settled or list(map(procfs.cpu_clock_ns, self._clocks)) != list(self._clocks.values())

    def members(self, thorough: bool = False) -> list[Process]:
        """All of it, helpers and zombies included, parents first."""
        if not self._has_children:
            self._members = []
            return self._members
        clocks = {pid: procfs.cpu_clock_ns(pid) for pid in self._clocks}  # first, so that what runs next shows
        members = self._find(thorough)
        self._clocks = {member.pid: clocks.get(member.pid) for member in members}
        self._is_settled = None not in self._clocks.values()
        self._count_discarded()
        self._members = members
        return members

    def last_members(self) -> list[Process]:
        """As `members`, but cheap for a sleeping tree: then it is the very same list as before."""
        return self.members() if self._has_run() else self._members

    def members_as_seen(self) -> list[Process]:
        """Those of the last look, whatever has happened since."""
        return self._members

    def has_slept_since(self, members: list[Process] | None) -> bool:
        """Whether nothing has run since that list was made."""
        return members is self._members and not self._has_run()

    def agent_members(self) -> list[Process]:
        return [member for member in self.members() if member.is_alive and member.pid not in self.helpers]

    def signal(self, *numbers: int) -> None:
        members = self.agent_members()
        for number in numbers:
            for member in members:
                kill(member.pid, number)

    def kill(self, thorough: bool = False) -> int:
        """SIGKILL to all. Returns how many were in reach: a process that became another user is not."""
        return kill_all([member for member in self.members(thorough) if member.is_alive])

    def cpu_s(self) -> float:
        """The dead included. It can lag by a clock tick for each live process, and is never too high."""
        members = self.last_members()
        live_s = sum(member.cpu_s for member in members)
        self._cpu_s = max(self._cpu_s, self._reaped_cpu_s + self._discarded_cpu_s + live_s)
        return self._cpu_s

    def written_bytes(self) -> int | None:
        """Bytes dirtied for storage. Parents are read first, so a child reaped meanwhile isn't counted twice."""
        if self.has_slept_since(self._weighed):
            return self._written
        reaped = self._reaped_writes()
        if reaped is None:
            return None
        members = self._weighed = self.last_members()
        self._written_by = {member.pid: procfs.written_bytes(member.live_task) or 0 for member in members}
        self.passed_to_write_bytes = reaped[1]
        total = reaped[0] + self._discarded_written + sum(self._written_by.values())
        self._written = max(self._written, total)
        return self._written

    def longest_cpu_wait_s(self) -> float | None:
        waits = (procfs.longest_cpu_wait_s(member.pid) for member in self.agent_members())
        return max((wait for wait in waits if wait is not None), default=None)

    def _find(self, thorough: bool) -> list[Process]:
        return self._descendants.find(self.outsiders, thorough)

    def _reaped_writes(self) -> tuple[int, int] | None:
        """For the processes that have been reaped: bytes dirtied for storage, and bytes passed to write."""
        reaped = note_reaped_writes()
        return reaped and (reaped[0] - self._io_before[0], reaped[1] - self._io_before[1])

    def _discarding_parents(self) -> set[int]:
        return {member.pid for member in self._members if member.discards_children}.intersection(self._clocks)

    def _count_discarded(self) -> None:
        """Keep the last figures of each process that has gone with no parent to inherit them."""
        discarding = self._discarding_parents()
        for member in self._members:
            if member.parent in discarding and member.pid not in self._clocks and not procfs.process(member.pid):
                self._discarded_cpu_s += member.cpu_s
                self._discarded_written += self._written_by.pop(member.pid, 0)


def reap(pid: int, fatal_signal: int | None) -> tuple[int, int, float, int, int | None]:
    """Collect what `ended_child` found. Returns the arguments of `Tree.note_end`."""
    file_limit_bytes = None
    if sys.platform == "linux" and fatal_signal == _SIGXFSZ:
        try:  # The signal is the same for a limit that the program set for itself.
            file_limit_bytes = resource.prlimit(pid, resource.RLIMIT_FSIZE)[0]
        except OSError:
            pass
    pid, status, usage = os.wait4(pid, os.WNOHANG)
    return pid, status, usage.ru_utime + usage.ru_stime, _rss_bytes(usage), file_limit_bytes


def note_reaped_writes() -> tuple[int, int] | None:
    """Read the figures of all the children that this process has reaped. The next tree counts from there."""
    global _reaped_io
    reaped = procfs.children_io()
    _reaped_io = reaped or _reaped_io
    return reaped


def kill(pid: int, number: int) -> bool:
    """False if we may not."""
    try:
        os.kill(pid, number)
    except ProcessLookupError:
        pass
    except PermissionError:
        return False
    return True


def kill_all(processes: list[Process]) -> int:
    """SIGKILL to each, and to their whole groups, which no fork can outrun. Returns how many were in reach."""
    own_session = os.getsid(0)  # a group in it may be the caller's
    for group in {found.group for found in processes if found.session != own_session and found.group > 1}:
        kill(-group, _SIGKILL)
    return sum(kill(found.pid, _SIGKILL) for found in processes)


def own_peak_rss_bytes() -> int:
    return _rss_bytes(resource.getrusage(resource.RUSAGE_SELF))


def _rss_bytes(usage: resource.struct_rusage) -> int:
    return usage.ru_maxrss if sys.platform == "darwin" else usage.ru_maxrss << 10
