"""Finding the processes that descend from others, with or without the kernel's lists of children."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable

from governor._linux import children, procfs
from governor._linux.files import read
from governor._linux.procfs import Process

HAS_CHILDREN_FILES = os.path.exists("/proc/thread-self/children")
_FEW_PIDS = 48  # Up to this many, trying each pid is quicker than listing /proc.


def all_below(pid: int, skip: Collection[int] = ()) -> list[Process]:
    """Return the descendants of a process, without the pids in `skip` and their descendants."""
    return Descendants().find([pid], (), (), thorough=True, spared=skip)[0] if procfs.IS_THERE else []


class Descendants:
    def __init__(self) -> None:
        # A pid is handed out a moment before /proc shows it, so each scan also covers the range of the previous scan.
        self._scanned_to = (0, 0)

    def expect(self, pid: int) -> None:
        """Note that a main process has started. If it is the first, no older pid needs to be scanned."""
        if not self._scanned_to[0]:
            self._scanned_to = (pid - 1, pid - 1)

    def find(
        self,
        roots: list[int],
        known: Iterable[int],
        unchanged: Collection[int],
        thorough: bool,
        spared: Collection[int] = children.helpers,
    ) -> tuple[list[Process], bool]:
        """Return the descendants of `roots`, parents first, and whether it is certain that none was missed.

        The pids in `known` were found last time and are read again. Those in `unchanged` were found too, but are left
        out.
        """
        if roots == [os.getpid()] and not children.has_children():
            return [], True
        by_parent, is_whole = ({}, True) if HAS_CHILDREN_FILES else self._scan(known, unchanged, thorough)
        found: dict[int, Process] = {}
        pending = [(pid, 1) for pid in (*roots, *(parent for parent in by_parent if parent in unchanged))]
        for parent, threads in pending:
            if HAS_CHILDREN_FILES:
                pids = [pid for pid in _children_of(parent, threads) if pid not in unchanged and pid not in spared]
                by_parent[parent] = list(filter(None, map(procfs.process, pids)))
                is_whole &= len(by_parent[parent]) == len(pids)
            for child in by_parent.get(parent, ()):
                if child.pid not in spared and child.pid not in found:
                    found[child.pid] = child
                    pending.append((child.pid, child.threads))
        return list(found.values()), is_whole

    def _scan(
        self, known: Iterable[int], unchanged: Collection[int], thorough: bool
    ) -> tuple[dict[int, list[Process]], bool]:
        """For kernels that list no children: read the known processes, and every pid that was handed out since."""
        since, last = self._scanned_to[0], procfs.host_tasks_and_last_pid()[1]
        self._scanned_to = (self._scanned_to[1], last)
        if thorough or not since or not last:
            new = procfs.all_pids()
        elif 0 <= last - since <= _FEW_PIDS:
            new = list(range(since + 1, last + 1))
        else:
            new = [pid for pid in procfs.all_pids() if pid > since or pid <= last < since]
        # Children are read after their parents. So if a parent has gone, its children already show their new parent.
        by_parent: dict[int, list[Process]] = {}
        for pid in dict.fromkeys((*known, *new)):
            if pid not in unchanged and (candidate := procfs.process(pid)) and not candidate.is_thread:
                by_parent.setdefault(candidate.parent, []).append(candidate)
        return by_parent, procfs.host_tasks_and_last_pid()[1] == last


def _children_of(pid: int, threads: int) -> Iterable[int]:
    tasks = procfs.threads_of(pid) if threads > 1 else (str(pid),)
    return map(int, b" ".join([read(f"/proc/{pid}/task/{task}/children") or b"" for task in tasks]).split())
