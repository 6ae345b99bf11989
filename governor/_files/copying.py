"""Copying files from one tree to another, with their modes, owners, times and extended attributes."""

from __future__ import annotations

import os
import stat
from collections.abc import Mapping

from governor._files import attributes
from governor._files.content import ContentCopier
from governor._files.trees import ABSENT, Entry, Tree, give_owner


def make_like(
    source: Tree,
    path: str,
    entry: Entry,
    folder_fd: int,
    name: str,
    mode_mask: int = 0o1777,
    content: ContentCopier | None = None,
) -> None:
    """Make a copy of a file, a symlink or a FIFO. The descriptor must not be one of `source`'s.

    A file's capabilities are kept only if `mode_mask` keeps the setuid bit, since both give a program more rights.
    """
    if entry.is_file:
        _copy_file(source, path, entry, folder_fd, name, mode_mask, content or ContentCopier())
        return
    if entry.is_link:
        os.symlink(source.target(path), name, dir_fd=folder_fd)
    else:
        os.mkfifo(name, 0o600, dir_fd=folder_fd)
    give_owner(name, entry, folder_fd)
    if not entry.is_link:
        os.chmod(name, entry.mode & mode_mask, dir_fd=folder_fd)
    os.utime(name, ns=(entry.mtime_ns, entry.mtime_ns), dir_fd=folder_fd, follow_symlinks=False)


def _copy_file(
    source: Tree, path: str, entry: Entry, folder_fd: int, name: str, mode_mask: int, content: ContentCopier
) -> None:
    source_fd, status = source.open_listed(path)
    try:
        values = attributes.read(source_fd) if status.st_mode & stat.S_IRUSR else source.attributes(path)
        if not mode_mask & stat.S_ISUID:
            values.pop(attributes.CAPABILITIES, None)
        fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder_fd)
        try:
            content.copy(source_fd, status, fd)
            give_owner(fd, entry)
            if values:
                attributes.write(fd, values)
            os.fchmod(fd, entry.mode & mode_mask)
            os.utime(fd, ns=(entry.mtime_ns, entry.mtime_ns))
        finally:
            os.close(fd)
    finally:
        os.close(source_fd)


class Copier:
    """It fills a tree, given each folder before what that holds. `finish` then sets the folders' modes."""

    def __init__(self, target: Tree, is_layer: bool = False) -> None:
        self._mode_mask = 0o7777 if is_layer else 0o1777  # Setuid files stay as they are only inside the store.
        self.unmarked: list[str] = []  # The deleted paths for which the file system took no whiteout.
        self._target = target
        self._content = ContentCopier()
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

    def copy(self, source: Tree, path: str, entry: Entry) -> bool:
        """False if the file is left out, because it has gone meanwhile or we may not read it."""
        first = self._first_names.setdefault((entry.device, entry.inode), path) if entry.links > 1 else path
        if first != path and self._link(self._target, first, path):
            return True
        try:
            fd, name = self._target.locate(path, to_write=True)
            make_like(source, path, entry, fd, name, self._mode_mask, self._content)
        except (*ABSENT, PermissionError):
            return False
        return True

    def share(self, source: Tree, path: str) -> bool:
        """Take a file of another layer by a hard link. False if that can't be had."""
        return self._link(source, path, path)

    def finish(self) -> None:
        for path, (entry, values) in reversed(self._folders.items()):
            self._target.set_folder(path, entry, with_attributes=values)

    def _link(self, source: Tree, old_path: str, path: str) -> bool:
        try:
            old_fd, old_name = source.locate(old_path)
            old_fd = os.dup(old_fd)
        except OSError:
            return False
        try:
            fd, name = self._target.locate(path, to_write=True)
            os.link(old_name, name, src_dir_fd=old_fd, dst_dir_fd=fd, follow_symlinks=False)
        except OSError:
            return False
        finally:
            os.close(old_fd)
        return True
