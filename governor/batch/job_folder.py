"""A job's fresh folders, `work` and `tmp`, inside an outer folder that stays locked while the job lives.

The job can do as it likes with the two without touching the lock. An outer folder with no lock is a dead driver's.
"""

from __future__ import annotations

import functools
import itertools
import logging
import os
import re
import shutil
import sys
import tempfile
import threading
from collections.abc import Mapping

from governor._files.portable import remove_by_moving
from governor.batch.lock import try_lock

_PREFIX = "governor-job-"
_NEARLY_FULL_BYTES = 64 << 10
_FEW_FILES, _SMALL_FILE_BYTES = 16, 1 << 20

_real_path = functools.cache(os.path.realpath)


class JobFolder:
    def __init__(self, files: Mapping[str, bytes], owner: tuple[int, int] | None = None) -> None:
        self._outer, self._lock_fd = _new_outer()
        self._removing = threading.Lock()
        self._removed = False
        self.path = os.path.join(self._outer, "work")
        self.tmp_path = os.path.join(self._outer, "tmp")
        try:
            os.mkdir(self.path)
            os.mkdir(self.tmp_path, 0o700)
            for name, content in files.items():
                if subfolder := os.path.dirname(name):
                    os.makedirs(os.path.join(self.path, subfolder), exist_ok=True)
                _write(os.path.join(self.path, name), content)
            if owner is not None:
                self._give_to(*owner)
        except BaseException:
            self.remove()
            raise

    def _give_to(self, uid: int, gid: int) -> None:
        """Give the job's folders and files to this user.

        The outer folder stays ours. Others may pass through it, but only once everything in it is ready.
        """
        if sys.platform != "win32":
            for parent, folders, files in os.walk(self._outer):
                for name in folders + files:
                    os.chown(os.path.join(parent, name), uid, gid)
            os.chmod(self.path, 0o700)
            os.chmod(self._outer, 0o711)

    def remove_if_quick(self) -> bool:
        """Remove the folders if they hold only a few small files, and return whether they are gone.

        Most jobs leave no more than that, and removing it here takes less time than waking a thread.
        """
        if self._lock_fd is None:
            return False
        try:
            for name in ("tmp", "work"):
                try:
                    os.rmdir(name, dir_fd=self._lock_fd)
                except OSError:
                    _unlink_few_files(name, self._lock_fd)
                    os.rmdir(name, dir_fd=self._lock_fd)
            os.rmdir(self._outer)
        except OSError:
            return False
        self._removed = True
        os.close(self._lock_fd)
        return True

    def remove(self) -> None:
        """Remove the folders, and return when they are gone. Any thread may call this, any number of times."""
        with self._removing:
            if self._removed:
                return
            self._removed = True
            try:
                remove_by_moving(self._outer)
            except OSError as error:
                logging.getLogger("governor").warning("A job's folder, %s, can't be removed: %s", self._outer, error)
            finally:
                if self._lock_fd is not None:
                    os.close(self._lock_fd)


def remove_abandoned() -> None:
    """Remove this user's job folders whose drivers have died."""
    if sys.platform != "win32":
        with os.scandir(tempfile.gettempdir()) as entries:
            outers = [entry.path for entry in entries if re.fullmatch(_PREFIX + "[0-9a-f]{16}", entry.name)]
        for outer in outers:
            try:
                fd = os.open(outer, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
                try:
                    if os.fstat(fd).st_uid == os.geteuid() and try_lock(fd):
                        remove_by_moving(outer)
                finally:
                    os.close(fd)
            except OSError:
                # The folder is another user's, is gone already, or is still being written by a job that is about to
                # die.
                pass


def disk_is_full() -> bool:
    """Whether the file system that job folders are on has no room left."""
    total_bytes, used_bytes, free_bytes = shutil.disk_usage(tempfile.gettempdir())
    if sys.platform != "win32" and os.geteuid() == 0:
        free_bytes = total_bytes - used_bytes  # Root may use the file system's reserved blocks.
    return total_bytes > 0 and free_bytes < _NEARLY_FULL_BYTES


def _new_outer() -> tuple[str, int | None]:
    while True:
        outer = os.path.join(_real_path(tempfile.gettempdir()), _PREFIX + os.urandom(8).hex())
        os.mkdir(outer, 0o700)
        if sys.platform == "win32":
            return outer, None
        # Until the folder is locked, another batch may take it for abandoned and remove it.
        try:
            fd = os.open(outer, os.O_RDONLY)
        except FileNotFoundError:
            continue
        except OSError:
            os.rmdir(outer)
            raise
        if try_lock(fd) is not False and os.path.isdir(outer):
            return outer, fd
        os.close(fd)


def _write(path: str, content: bytes) -> None:
    mode = 0o777 if content.startswith(b"#!") else 0o666
    with open(path, "xb", opener=lambda path, flags: os.open(path, flags, mode)) as file:
        file.write(content)


def _unlink_few_files(name: str, parent_fd: int) -> None:
    if sys.platform != "win32":
        fd = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent_fd)
        try:
            with os.scandir(fd) as entries:
                for entry in itertools.islice(entries, _FEW_FILES):
                    if entry.stat(follow_symlinks=False).st_size <= _SMALL_FILE_BYTES:
                        os.unlink(entry.name, dir_fd=fd)
        finally:
            os.close(fd)
