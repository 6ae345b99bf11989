"""Looking for a file at `fsize_bytes`. A program that ignores SIGXFSZ, as Python does, leaves no other trace."""

from __future__ import annotations

import contextlib
import itertools
import os
import signal
import stat
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from governor._isolation.base import Plan
from governor._keeper.command.command import Command
from governor._linux.calls import is_in_memory
from governor._linux.process_tree import ProcessTree
from governor._verdict import messages

_MOST_ENTRIES = 5000
_CLOCK_SLACK_S = 0.05  # The times of files come from a coarse clock.
_STREAM_NAMES = {1: "its standard output", 2: "its error output"}


class FullFile(NamedTuple):
    path: str  # This is the path as the agent sees it.
    is_in_memory: bool
    others_bytes: int  # This is the size of the other new files in the same folder.


def check_file_size(
    command: Command, returncode: int, plan: Plan, tmpfs_fds: Mapping[str, int]
) -> tuple[str | None, tuple[str, ...]]:
    """Note a hit if the command took a file to `fsize_bytes`. Return that file if it is known, and any hint."""
    size_bytes = command.limits.get("fsize_bytes")
    if size_bytes is None:
        return None, ()
    since = command.description["started_at"]
    tree = command.tree
    was_fatal = size_bytes in tree.fatal_file_limits
    # SIGXFSZ alone proves nothing: it may be for a lower limit of the program's own, or stand for exit code 153.
    is_suspect = was_fatal or returncode in (-signal.SIGXFSZ, 128 + signal.SIGXFSZ)
    path = None
    # Failures are common, so we look for the file only after one that wrote enough to fill it.
    if returncode != 0 and (is_suspect or tree.passed_bytes() >= size_bytes):
        full_streams = [number for number, fd in command.files.items() if _is_full(os.fstat(fd), size_bytes, since)]
        if full_streams:
            path = _STREAM_NAMES.get(full_streams[0], "a file")
        else:
            folders, shared = plan.writable_folders(command.spec.argv, command.folder)
            private = {f"/proc/self/fd/{fd}": point for point, fd in tmpfs_fds.items()}
            found = find_full_file(private | folders, shared, size_bytes, since)
            if found:
                if not is_suspect and not _accounts_for(found, size_bytes, tree):
                    return None, (messages.maybe_full_file(found.path, size_bytes),)
                path = found.path
    if was_fatal or path:
        command.note_hit("file_size")
    return path, ()


def _accounts_for(found: FullFile, size_bytes: int, tree: ProcessTree) -> bool:
    """A neighbour may share the folder. So the file counts only if it explains the tree's writes better than others."""
    own_bytes = tree.passed_bytes()
    stored_bytes = tree.written_bytes()
    if stored_bytes is not None and not found.is_in_memory:
        own_bytes = min(own_bytes, stored_bytes)  # What it printed to a pipe doesn't count.
    left_over = own_bytes - found.others_bytes
    return own_bytes >= size_bytes and (left_over >= size_bytes / 2 or own_bytes - size_bytes < abs(left_over))


def find_full_file(folders: dict[str, str], shared: list[str], size_bytes: int, since: float) -> FullFile | None:
    """Find a file of just that size that has changed since then. `folders` maps our paths to the agent's."""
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
    pending = [start]
    entries_left = _MOST_ENTRIES
    while pending and entries_left > 0:
        folder = pending.pop()
        below = []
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


def _is_full(status: os.stat_result, size_bytes: int, since: float) -> bool:
    return _is_new(status, since) and status.st_size == size_bytes


def _is_new(status: os.stat_result, since: float) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_mtime >= since - _CLOCK_SLACK_S


def _folder_id(path: str) -> tuple[int, int] | str:
    try:
        status = os.stat(path)
    except OSError:
        return path
    return status.st_dev, status.st_ino
