"""The host's count of OOM kills. Without a cgroup, it is the only trace that the OOM killer leaves of its victim."""

from __future__ import annotations

import time

from governor._linux.files import field, read
from governor._linux.waiting import NEVER

_READING_KEPT_S = 0.5
_DYING_S = 2  # A kill is counted when its signal is sent, and a large process takes a while to die of that.


class HostKills:
    def __init__(self) -> None:
        self._count: int | None = None
        self._read_at = -NEVER
        self._rise_seen_at = -NEVER

    def follow(self) -> None:
        """Call this before a command starts, and often while it runs. Most calls read nothing."""
        if time.monotonic() >= self._read_at + _READING_KEPT_S:
            self._read()

    def rose_just_now(self, started_at: float) -> bool:
        """Whether the count rose as a command died, which was started at this time on the monotonic clock."""
        self._read()
        return self._rise_seen_at > max(started_at, self._read_at - _DYING_S)

    def _read(self) -> None:
        before = self._count
        self._count = field(read("/proc/vmstat"), b"oom_kill ")
        self._read_at = time.monotonic()
        if before is not None and self._count is not None and self._count > before:
            self._rise_seen_at = self._read_at
