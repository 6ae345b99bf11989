"""The memory and the tasks of one tree, measured from /proc for hosts that lend no cgroup."""

from __future__ import annotations

import resource
import sys
import time
from typing import NamedTuple

from governor._linux import open_files, procfs
from governor._linux.files import field, read
from governor._linux.process_tree import ProcessTree
from governor._linux.procfs import Process

if sys.platform == "linux":
    from governor._linux.procfs import resident_bytes
else:
    from governor._linux.without_proc import resident_bytes

_FILES_WORTH_A_LOOK = 1 << 20


class TreeMemory(NamedTuple):
    anonymous: int = 0
    mapped: int = 0  # This counts shared mappings.
    swapped: int = 0
    in_open_files: int = 0  # This counts memfds and tmpfs files that the process made.

    @property
    def size_bytes(self) -> int:
        """The total. One file can be both mapped and open, so only the larger of those two figures counts."""
        return self.anonymous + max(self.mapped, self.in_open_files) + self.swapped


def summed(figures: list[TreeMemory]) -> TreeMemory:
    return TreeMemory(*map(sum, zip(*figures, strict=True)))


class Footprint:
    def __init__(self, tree: ProcessTree) -> None:
        self.tasks = 0
        self.memory = TreeMemory()
        self.by_pid: dict[int, TreeMemory] = {}
        self.doubt_bytes = 0  # Up to this much of `memory` may be shared pages that were counted more than once.
        self.has_grown = False  # This compares the last reading with the one before it.
        self.dying: set[int] = set()  # These processes have been killed, so their memory no longer counts.
        self._tree = tree
        self._measured: list[Process] | None = None
        self._resident_bytes = 0
        self._started_at = time.time()
        self._in_open_files: dict[int, int] = {}
        self._host_shared_bytes = -2 * _FILES_WORTH_A_LOOK

    def count_tasks(self) -> int:
        if self._tree.processes is not self._measured:
            self.tasks = sum(member.threads for member in self._tree.processes)
        return self.tasks

    def measure(self) -> None:
        """Add up the resident sizes in the tree's last reading.

        This does nothing if that reading was already measured.
        """
        if (members := self._tree.processes) is self._measured:
            return
        self.count_tasks()
        self._measured = members
        sizes = {member.pid: member.size for member in members}
        # Pids that have gone are forgotten, because they can be reused.
        self.dying.intersection_update(member.live_task for member in members)
        pids = [
            member.live_task
            for member in members
            if member.is_alive
            and member.live_task not in self.dying
            # The child of a vfork shows its parent's memory as its own.
            and not (member.fresh_fork and member.size == sizes.get(member.parent))
        ]
        self._find_open_files(pids)
        self._take({pid: resident_bytes(pid) for pid in pids})
        self.has_grown, self._resident_bytes = self.memory.size_bytes > self._resident_bytes, self.memory.size_bytes
        # Anonymous pages are shared only between a process and a fork of it that has yet to call exec.
        anonymous = [one.anonymous for one in self.by_pid.values()] if any(one.fresh_fork for one in members) else [0]
        self.doubt_bytes = self.memory.mapped + sum(anonymous) - max(anonymous, default=0)

    def measure_exactly(self) -> None:
        """Count each shared page once. It is slow, since the kernel walks the page tables."""
        exact = {pid: procfs.proportional_bytes(pid) for pid in self.by_pid}
        shares = {pid: figure or resident_bytes(pid) for pid, figure in exact.items()}
        hidden = [one for one in self._tree.processes if exact.get(one.live_task, ()) is None]
        smallest_bytes = min((shares[one.live_task][0] for one in hidden), default=0)
        # These processes are not dumpable, so only their resident sizes are known. The first is counted in full, and
        # stands for the pages that they all share.
        for one in hidden[1:]:
            if one.fresh_fork:
                # A fork's private pages are estimated from its page faults. One fault can bring in a huge page, though,
                # so it counts at least what it has beyond the smallest of these processes.
                anonymous, mapped, swapped = shares[one.live_task]
                own_bytes = max(one.page_faults * resource.getpagesize(), anonymous - smallest_bytes)
                shares[one.live_task] = (min(anonymous, own_bytes), mapped, swapped)
        self._take(shares)
        self.doubt_bytes = 0

    def _take(self, figures: dict[int, tuple[int, int, int]]) -> None:
        self.by_pid = {pid: TreeMemory(*figure, self._in_open_files.get(pid, 0)) for pid, figure in figures.items()}
        self.memory = summed(list(self.by_pid.values()))

    def _find_open_files(self, pids: list[int]) -> None:
        """Find the memfds and tmpfs files that the processes hold open.

        Reading every descriptor is slow, so this is skipped while none is known and the host's Shmem has barely
        changed.
        """
        host_bytes = (field(read("/proc/meminfo"), b"Shmem:") or 0) << 10 if pids else self._host_shared_bytes
        if self._in_open_files or abs(host_bytes - self._host_shared_bytes) > _FILES_WORTH_A_LOOK:
            self._host_shared_bytes, self._in_open_files = host_bytes, {}
            for file in open_files.made_since(pids, self._started_at, set()).values():
                if file.is_in_memory:
                    self._in_open_files[file.pid] = self._in_open_files.get(file.pid, 0) + file.size_bytes
