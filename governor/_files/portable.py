"""Removing an agent's files on any system. `Tree` needs Linux and /proc, and a batch runs without either."""

from __future__ import annotations

import itertools
import os
import stat


def remove_by_moving(outer: str) -> None:
    """Remove a folder that no process uses any more, following no link.

    `shutil.rmtree` stops at a folder with no permissions, and at one nested a thousand deep. Here each folder is moved
    to the top before it is emptied, so depth costs nothing. A mount point can't be moved, so none is entered.
    """
    try:
        if not stat.S_ISDIR(os.lstat(outer).st_mode):
            os.unlink(outer)
            return
    except FileNotFoundError:
        return
    os.chmod(outer, 0o700)
    prefix = os.path.join(outer, os.urandom(4).hex())
    new_paths = (f"{prefix}-{number}" for number in itertools.count())
    pending = [outer]
    while pending:
        folder = pending.pop()
        with os.scandir(folder) as entries:
            # The outer folder grows as folders are moved into it.
            for entry in list(entries) if folder == outer else entries:
                if not entry.is_dir(follow_symlinks=False):
                    os.unlink(entry)
                    continue
                try:
                    os.rmdir(entry)  # This removes an empty folder, or a junction on Windows.
                except OSError:
                    os.chmod(entry, 0o700)
                    pending.append(next(new_paths))
                    os.rename(entry, pending[-1])
        if folder != outer:
            os.rmdir(folder)
    os.rmdir(outer)
