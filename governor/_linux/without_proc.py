"""Processes where there is no /proc and no subreaper, as on macOS: the main process's group, and its descendants."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable

import psutil

from governor._linux.procfs import Process


class PsutilDescendants:
    def __init__(self) -> None:
        self._group = 0

    def expect(self, pid: int) -> None:
        self._group = pid

    def find(
        self, roots: list[int], known: Iterable[int], unchanged: Collection[int], thorough: bool
    ) -> tuple[list[Process], bool]:
        pids = {child.pid for root in roots for child in psutil.Process(root).children(recursive=True)}
        pids.update(pid for pid in psutil.pids() if pid and _group_of(pid) == self._group != 0)
        return [member for pid in sorted(pids) if (member := _look_at(pid))], True


def resident_bytes(pid: int) -> tuple[int, int, int]:
    try:
        return psutil.Process(pid).memory_info().rss, 0, 0
    except psutil.Error:
        return 0, 0, 0


def _group_of(pid: int) -> int | None:
    try:
        return os.getpgid(pid)
    except OSError:
        return None


def _look_at(pid: int) -> Process | None:
    member = Process(pid)
    try:
        found = psutil.Process(pid)
        member.is_alive = found.status() != psutil.STATUS_ZOMBIE
        if member.is_alive:
            member.group, member.session = os.getpgid(pid), os.getsid(pid)
            member.threads, member.cpu_s = found.num_threads(), sum(found.cpu_times()[:4])
    except (psutil.Error, OSError):
        return None
    return member
