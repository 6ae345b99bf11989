"""The process tree where there is no /proc and no subreaper, as on macOS: the main process's group and descendants."""

from __future__ import annotations

import os

import psutil

from governor._kernel.procfs import Process
from governor._kernel.tree import Tree


class PsutilTree(Tree):
    @staticmethod
    def resident_bytes(pid: int) -> tuple[int, int, int]:
        try:
            return psutil.Process(pid).memory_info().rss, 0, 0
        except psutil.Error:
            return 0, 0, 0

    @staticmethod
    def proportional_bytes(pid: int) -> tuple[int, int, int] | None:
        return PsutilTree.resident_bytes(pid)

    def is_empty(self) -> bool:
        self.reap()
        return self.root_status is not None and not self.members()

    def _has_run(self) -> bool:
        return True

    def members(self, thorough: bool = False) -> list[Process]:
        pids = {child.pid for child in psutil.Process().children(recursive=True)}
        pids.update(pid for pid in psutil.pids() if pid and _group_of(pid) == self.root)
        return [member for pid in sorted(pids) if (member := _look_at(pid))]

    def written_bytes(self) -> int | None:
        return None


def _group_of(pid: int) -> int | None:
    try:
        return os.getpgid(pid)
    except OSError:
        return None


def _look_at(pid: int) -> Process | None:
    member = Process(pid)
    try:
        found = psutil.Process(pid)
        if found.status() == psutil.STATUS_ZOMBIE:
            return None
        member.group, member.session = os.getpgid(pid), os.getsid(pid)
        member.threads, member.cpu_s = found.num_threads(), sum(found.cpu_times()[:4])
    except (psutil.Error, OSError):
        return None
    return member
