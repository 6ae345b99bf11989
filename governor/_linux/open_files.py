"""The files that a tree has made and holds open. Their blocks show what no counter of a process does: space that
was only allocated, and memory in a file that nobody maps.
"""

from __future__ import annotations

import os
import stat
from typing import NamedTuple

from governor._linux import calls

_MOST_DESCRIPTORS = 4096  # One look checks at most this many descriptors, so that it can't hold up a deadline.
_LEAST_BYTES = 64 << 10
_CLOCK_SLACK_S = 0.01  # File times come from a coarse clock.
_is_in_memory: dict[int, bool] = {}  # The key is the device number.


class HeldFile(NamedTuple):
    pid: int
    size_bytes: int
    is_in_memory: bool


def made_since(pids: list[int], since: float, given: set[tuple[int, int]]) -> dict[tuple[int, int], HeldFile]:
    """Return the files created since `since` that the processes have open for writing, by device and inode.

    Files in `given` came from the caller, and are left out. A process that is not dumpable shows no files.
    """
    found: dict[tuple[int, int], HeldFile] = {}
    paths = ((pid, f"/proc/{pid}/fd/{name}") for pid in pids for name in _descriptors(pid))
    for (pid, path), _ in zip(paths, range(_MOST_DESCRIPTORS), strict=False):
        try:
            if not os.lstat(path).st_mode & stat.S_IWUSR:  # The link's mode says how the file was opened.
                continue
            status = os.stat(path)
            key, size_bytes = (status.st_dev, status.st_ino), status.st_blocks * 512
            if not stat.S_ISREG(status.st_mode) or size_bytes < _LEAST_BYTES or key in found or key in given:
                continue
            if status.st_dev not in _is_in_memory:
                _is_in_memory[status.st_dev] = calls.is_in_memory(path)
            in_memory = _is_in_memory[status.st_dev]
            # Before Linux 5.18 a tmpfs kept no time of birth.
            if (calls.birth_time(path) or (status.st_ctime if in_memory else 0)) >= since - _CLOCK_SLACK_S:
                found[key] = HeldFile(pid, size_bytes, in_memory)
        except OSError:
            pass  # The descriptor has been closed since the listing.
    return found


def _descriptors(pid: int) -> list[str]:
    try:
        return os.listdir(f"/proc/{pid}/fd")
    except OSError:
        return []
