"""Looking for a file at `fsize_bytes`. A program that ignores SIGXFSZ, as Python does, leaves no other trace."""

from __future__ import annotations

import os
import stat

_MOST_ENTRIES = 5000
_CLOCK_SLACK_S = 0.05  # file times come from a coarse clock


def find_full_file(folders: dict[str, str], shared: list[str], size_bytes: int, since: float) -> str | None:
    """A file of just that size, changed since then. `folders` maps our path to each place to the agent's.

    The search is bounded, so it goes into the folders that changed last first, and shares its effort between places.
    It doesn't go below a `shared` folder, where other runs have folders of their own.
    """
    shared_ids = set(map(_folder_id, shared))
    for start, shown in folders.items():
        pending, entries_left = [start], _MOST_ENTRIES
        while pending and entries_left > 0:
            folder, below = pending.pop(), []
            try:
                with os.scandir(folder) as entries:
                    device = os.stat(start).st_dev
                    for entry, _ in zip(entries, range(entries_left), strict=False):
                        entries_left -= 1
                        status = _status(entry)
                        if status is None or (status.st_dev != device and stat.S_ISDIR(status.st_mode)):
                            continue
                        if stat.S_ISDIR(status.st_mode):
                            below.append((status.st_mtime, entry.path))
                        elif is_full(status, size_bytes, since):
                            return os.path.join(shown, entry.path[len(start) :].lstrip("/"))
            except OSError:
                pass
            if _folder_id(folder) not in shared_ids:
                pending += [path for _, path in sorted(below)]
    return None


def is_full(status: os.stat_result, size_bytes: int, since: float) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_size == size_bytes and status.st_mtime >= since - _CLOCK_SLACK_S


def _folder_id(path: str) -> tuple[int, int] | str:
    try:
        status = os.stat(path)
    except OSError:
        return path
    return status.st_dev, status.st_ino


def _status(entry: os.DirEntry[str]) -> os.stat_result | None:
    try:
        return entry.stat(follow_symlinks=False)
    except OSError:
        return None
