"""Where the files of live runs and pools go: the state folder or, if that can't be written, a spare in memory.

The spare exists because a full disk is just when an operator must find the agent that fills it. A *shelf* is one of
these two places, given as a prefix to which a file's name is appended.
"""

from __future__ import annotations

import errno
import os
import stat

from governor._state.location import state_dir, subfolder

_PRIME = 2**61 - 1


def main_shelf(part: str, create: bool = False) -> str:
    return subfolder(part, create) + "/"


def spare_shelf(part: str, create: bool = False) -> str:
    """Return the shelf in /dev/shm. Raises OSError if its folder is missing, or is not private to this user."""
    state, uid = state_dir(), os.geteuid()
    folder = f"/dev/shm/governor-{uid}"
    if create:
        try:
            os.mkdir(folder, 0o700)
        except FileExistsError:
            pass
    status = os.lstat(folder)
    if (status.st_uid, status.st_mode & ~stat.S_ISGID) != (uid, stat.S_IFDIR | 0o700):
        raise PermissionError(errno.EACCES, "The spare state folder is not this user's alone", folder)
    # One user may have several state folders. A hash of the folder's path in the prefix keeps their runs apart.
    return f"{folder}/{int.from_bytes(os.fsencode(os.path.realpath(state))) % _PRIME:x}-{part}-"


def shelves(part: str) -> list[str]:
    """Return the shelves on which this part's files may be."""
    try:
        spare = [spare_shelf(part)]
    except OSError:
        spare = []
    try:
        return [main_shelf(part), *spare]
    except PermissionError:
        if os.geteuid() != 0:
            raise
        # While root is pointed at another user's state folder, its own runs are all on the spare shelf, and they still
        # need sweeping.
        return spare


def files(part: str, suffix: str) -> list[str]:
    paths = []
    for shelf in shelves(part):
        folder, _, start = shelf.rpartition("/")
        try:
            names = os.listdir(folder)
        except (FileNotFoundError, NotADirectoryError):
            continue
        paths += [f"{folder}/{name}" for name in names if name.endswith(suffix) and name.startswith(start)]
    return paths
