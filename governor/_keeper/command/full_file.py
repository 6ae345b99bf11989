"""Looking for a file at `fsize_bytes`. A program that ignores SIGXFSZ, as Python does, leaves no other trace."""

from __future__ import annotations

import contextlib
import itertools
import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from governor._linux.calls import is_in_memory

_MOST_ENTRIES = 5000
_CLOCK_SLACK_S = 0.05  # file times come from a coarse clock


class FullFile(NamedTuple):
    path: str  # As the agent sees it.
    is_in_memory: bool
    others_bytes: int  # The size of the other new files in the same place.


def find_full_file(folders: dict[str, str], shared: list[str], size_bytes: int, since: float) -> FullFile | None:
    """A file of just that size that has changed since then. `folders` maps our path for each place to the agent's."""
    shared_ids = set(map(_folder_id, shared))
    for start, shown in folders.items():
        changed = {path: status for path, status in _files_in(start, shared_ids) if _is_new(status, since)}
        for path, status in changed.items():
            if status.st_size == size_bytes:
                others_bytes = sum(other.st_size for other in changed.values() if other.st_size < size_bytes)
                return FullFile(os.path.join(shown, path[len(start) :].lstrip("/")), is_in_memory(start), others_bytes)
    return None


def _files_in(start: str, shared_ids: set[tuple[int, int] | str]) -> Iterator[tuple[str, os.stat_result]]:
    """The walk is bounded, so it goes into the folders that changed last first.

    It doesn't go below a shared folder, where other runs have folders of their own.
    """
    pending, entries_left = [start], _MOST_ENTRIES
    while pending and entries_left > 0:
        folder, below = pending.pop(), []
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            device = os.stat(start).st_dev
            for entry in itertools.islice(entries, entries_left):
                entries_left -= 1
                with contextlib.suppress(OSError):
                    status = entry.stat(follow_symlinks=False)
                    if not stat.S_ISDIR(status.st_mode):
                        yield entry.path, status
                    elif status.st_dev == device:
                        below.append((status.st_mtime, entry.path))
        if _folder_id(folder) not in shared_ids:
            pending += [path for _, path in sorted(below)]


def is_full(status: os.stat_result, size_bytes: int, since: float) -> bool:
    return _is_new(status, since) and status.st_size == size_bytes


def _is_new(status: os.stat_result, since: float) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_mtime >= since - _CLOCK_SLACK_S


def _folder_id(path: str) -> tuple[int, int] | str:
    try:
        status = os.stat(path)
    except OSError:
        return path
    return status.st_dev, status.st_ino
