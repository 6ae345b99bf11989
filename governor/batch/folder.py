"""A job's fresh folder: `work`, inside a shell in the temporary folder that stays locked while the job lives.

The job can do as it likes with `work` without touching the lock. A shell that nobody has locked is a dead driver's.
"""

from __future__ import annotations

import itertools
import logging
import os
import re
import shutil
import stat
import sys
import tempfile
import threading
from collections.abc import Mapping

from governor.batch.lock import try_lock

_PREFIX = "governor-job-"
_NEARLY_FULL_BYTES = 64 << 10


class JobFolder:
    def __init__(self, files: Mapping[str, bytes]) -> None:
        self._shell, self._lock_fd = _new_shell()
        self._removing = threading.Lock()
        self._removed = False
        self.path = os.path.join(self._shell, "work")
        try:
            os.mkdir(self.path)
            for name, content in files.items():
                _write(os.path.join(self.path, name), content)
        except BaseException:
            self.remove()
            raise

    def remove(self) -> None:
        """Any thread may call it, any number of times. It returns when the work is done."""
        with self._removing:
            if self._removed:
                return
            self._removed = True
            try:
                _remove_tree(self._shell)
            except OSError as error:
                logging.getLogger("governor").warning("A job's folder, %s, can't be removed: %s", self._shell, error)
            finally:
                if self._lock_fd is not None:
                    os.close(self._lock_fd)


def remove_abandoned() -> None:
    """Remove this user's job folders whose drivers have died."""
    if sys.platform != "win32":
        with os.scandir(tempfile.gettempdir()) as entries:
            shells = [entry.path for entry in entries if re.fullmatch(_PREFIX + "[0-9a-f]{16}", entry.name)]
        for shell in shells:
            try:
                fd = os.open(shell, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
                try:
                    if os.fstat(fd).st_uid == os.geteuid() and try_lock(fd):
                        _remove_tree(shell)
                finally:
                    os.close(fd)
            except OSError:
                pass  # another user's, gone already, or still being written by a tree that is about to die


def disk_is_full() -> bool:
    """Whether the file system that job folders are on has no room left."""
    total_bytes, used_bytes, free_bytes = shutil.disk_usage(tempfile.gettempdir())
    if sys.platform != "win32" and os.geteuid() == 0:
        free_bytes = total_bytes - used_bytes  # root may use the reserve
    return total_bytes > 0 and free_bytes < _NEARLY_FULL_BYTES


def _new_shell() -> tuple[str, int | None]:
    while True:
        shell = os.path.join(os.path.realpath(tempfile.gettempdir()), _PREFIX + os.urandom(8).hex())
        os.mkdir(shell, 0o700)
        if sys.platform == "win32":
            return shell, None
        # Until it is locked, another batch may take it for abandoned.
        try:
            fd = os.open(shell, os.O_RDONLY)
        except FileNotFoundError:
            continue
        except OSError:
            os.rmdir(shell)
            raise
        if try_lock(fd) is not False and os.path.isdir(shell):
            return shell, fd
        os.close(fd)


def _write(path: str, content: bytes) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    mode = 0o777 if content.startswith(b"#!") else 0o666
    with open(path, "xb", opener=lambda path, flags: os.open(path, flags, mode)) as file:
        file.write(content)


def _remove_tree(shell: str) -> None:
    """Remove whatever a job left, following no link.

    `shutil.rmtree` stops at a folder with no permissions, and at one nested a thousand deep. Here each folder is moved
    up into the shell before it is emptied, so depth costs nothing. A mount point can't be moved, so none is entered.
    """
    try:
        if not stat.S_ISDIR(os.lstat(shell).st_mode):
            os.unlink(shell)
            return
    except FileNotFoundError:
        return
    os.chmod(shell, 0o700)
    prefix = os.path.join(shell, os.urandom(4).hex())
    new_paths = (f"{prefix}-{number}" for number in itertools.count())
    pending = [shell]
    while pending:
        folder = pending.pop()
        with os.scandir(folder) as entries:
            # The shell grows as folders are moved into it.
            for entry in list(entries) if folder == shell else entries:
                if not entry.is_dir(follow_symlinks=False):
                    os.unlink(entry)
                    continue
                try:
                    os.rmdir(entry)  # an empty one, or a junction on Windows
                except OSError:
                    os.chmod(entry, 0o700)
                    pending.append(next(new_paths))
                    os.rename(entry, pending[-1])
        if folder != shell:
            os.rmdir(folder)
    os.rmdir(shell)
