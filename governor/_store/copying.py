"""Copying files from one tree to another, with their modes, owners, times and extended attributes."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import stat
from collections.abc import Mapping
from typing import BinaryIO

from governor._files import attributes
from governor._files.trees import ABSENT, Entry, Tree, give_owner

_FICLONE = 0x40049409


def copy_content(source: BinaryIO, target_fd: int) -> None:
    """As a reflink where the file system has those. Otherwise holes stay holes."""
    source_fd, at = source.fileno(), 0
    with contextlib.suppress(OSError):
        fcntl.ioctl(target_fd, _FICLONE, source_fd)
        return
    size_bytes = os.fstat(source_fd).st_size
    os.ftruncate(target_fd, size_bytes)
    try:
        while at < size_bytes:
            at = os.lseek(target_fd, os.lseek(source_fd, at, os.SEEK_DATA), os.SEEK_SET)
            end = os.lseek(source_fd, at, os.SEEK_HOLE)
            at += os.sendfile(target_fd, source_fd, at, end - at) or size_bytes
    except OSError as error:
        if error.errno != errno.ENXIO:  # This one says that the rest is a hole.
            raise


def make_like(source: Tree, path: str, entry: Entry, folder_fd: int, name: str, mode_mask: int = 0o1777) -> None:
    """Make a copy of a file, a symlink or a FIFO. The descriptor must not be one of `source`'s.

    A file's capabilities are kept only if `mode_mask` keeps the setuid bit, since both give a program more rights.
    """
    if entry.is_link:
        os.symlink(source.target(path), name, dir_fd=folder_fd)
    elif entry.is_file:
        with source.open(path) as file:
            fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder_fd)
            try:
                copy_content(file, fd)
            finally:
                os.close(fd)
    else:
        os.mkfifo(name, 0o600, dir_fd=folder_fd)
    give_owner(name, entry, folder_fd)
    if entry.is_file:
        values = source.attributes(path)
        if not mode_mask & stat.S_ISUID:
            values.pop(attributes.CAPABILITIES, None)
        attributes.write(f"/proc/self/fd/{folder_fd}/{name}", values)
    if not entry.is_link:
        os.chmod(name, entry.mode & mode_mask, dir_fd=folder_fd)
    os.utime(name, ns=(entry.mtime_ns, entry.mtime_ns), dir_fd=folder_fd, follow_symlinks=False)


class Copier:
    """It fills a tree, given each folder before what that holds. `finish` then sets the folders' modes."""

    def __init__(self, target: Tree, is_layer: bool = False) -> None:
        self._mode_mask = 0o7777 if is_layer else 0o1777  # Setuid files stay as they are only inside the store.
        self.unmarked: list[str] = []  # The deleted paths for which the file system took no whiteout.
        self._target = target
        self._folders: dict[str, tuple[Entry, Mapping[str, bytes] | None]] = {}
        self._first_names: dict[tuple[int, int], str] = {}  # Of the files that have several.

    def folder(self, path: str, entry: Entry, is_opaque: bool = False, source: Tree | None = None) -> None:
        """With `source`, it gets the extended attributes that it has there."""
        if path:
            self._target.make_folder(path)
        if is_opaque:
            self._target.make_opaque(path)
        self._folders[path] = (entry, source.attributes(path) if source else None)

    def whiteout(self, path: str) -> None:
        try:
            self._target.make_whiteout(path)
        except PermissionError:  # A store that is itself on an overlay refuses.
            self.unmarked.append(path)

    def copy(self, source: Tree, path: str, entry: Entry) -> None:
        """A file that has gone meanwhile, or that we may not read, is left out."""
        first = self._first_names.setdefault((entry.device, entry.inode), path) if entry.links > 1 else path
        if first == path or not self._link(self._target, first, path):
            with contextlib.suppress(*ABSENT, PermissionError):
                make_like(source, path, entry, *self._target.place(path, to_write=True), self._mode_mask)

    def share(self, source: Tree, path: str) -> bool:
        """Take a file of another layer by a hard link. False if that can't be had."""
        return self._link(source, path, path)

    def finish(self) -> None:
        for path, (entry, values) in reversed(self._folders.items()):
            self._target.set_folder(path, entry, with_attributes=values)

    def _link(self, source: Tree, old_path: str, path: str) -> bool:
        try:
            old_fd, old_name = source.place(old_path)
            old_fd = os.dup(old_fd)
        except OSError:
            return False
        try:
            fd, name = self._target.place(path, to_write=True)
            os.link(old_name, name, src_dir_fd=old_fd, dst_dir_fd=fd, follow_symlinks=False)
        except OSError:
            return False
        finally:
            os.close(old_fd)
        return True
