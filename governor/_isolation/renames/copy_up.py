"""Replacing a folder on an overlay with an equal one that is wholly in the upper layer, and so can be renamed.

1. Every file below it is copied up in place. That takes the time and the room, and no process can see it. So a full
   disk, or a caller that is killed, leaves the folder as it was.
2. Innermost first, each folder's entries are moved into a new one, which is then renamed over it. Only in this step can
   another process miss a file, and only those of one folder.

All of it goes through the mount, so the kernel writes the same whiteouts and opaque folders as it does for `mv`.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import sys
from collections.abc import Callable, Iterator

from governor._isolation.renames.entries import HeldEntry, entries_in, spare_name

_MOST_TRIES = 20  # Another process may add a file to a folder after we have emptied it.


def make_renamable(folder: HeldEntry, check_wanted: Callable[[], None], before_replacing: Callable[[], None]) -> None:
    """It is called from within the folder's mount namespace. `check_wanted` may raise, to give up early."""
    with _workshop_beside(folder) as workshop:
        if not workshop.is_stuck(folder):
            return
        for _, fd in _innermost_first(folder, workshop.is_stuck):
            for entry in entries_in(fd):
                check_wanted()
                if not entry.is_mount_point() and not entry.is_folder():
                    entry.copy_up()
        before_replacing()
        for each, fd in _innermost_first(folder, workshop.is_stuck):
            check_wanted()
            workshop.replace(each, fd)


class _Workshop:
    """A folder of our own on the same mount, in which the new folders are put together. It is never empty."""

    def __init__(self, place: HeldEntry, fd: int) -> None:
        self._place = place
        self._new = HeldEntry(fd, b"new")

    def is_stuck(self, folder: HeldEntry) -> bool:
        """Ask the overlay, by a rename that can't succeed. It gives EXDEV before it finds that the target is full."""
        try:
            folder.rename(self._place)
        except OSError as error:
            if error.errno not in (errno.EXDEV, errno.ENOTEMPTY, errno.EEXIST):
                raise
            return error.errno == errno.EXDEV
        raise AssertionError("Something has emptied the workshop.")

    def replace(self, folder: HeldEntry, old_fd: int) -> None:
        status = os.fstat(old_fd)
        os.mkdir(self._new.name, 0o700, dir_fd=self._new.parent_fd)
        with self._new.opened() as new_fd, _times_kept(folder.parent):
            try:
                _copy_rights(old_fd, new_fd)
                self._fill_and_swap(folder, old_fd, new_fd, status)
            except OSError:
                _move_entries(new_fd, old_fd)
                os.rmdir(self._new.name, dir_fd=self._new.parent_fd)
                _set_times(folder, status)
                raise

    def _fill_and_swap(self, folder: HeldEntry, old_fd: int, new_fd: int, status: os.stat_result) -> None:
        for tries_left in reversed(range(_MOST_TRIES)):
            _move_entries(old_fd, new_fd)
            _set_times(self._new, status)
            try:
                self._new.rename(folder)
                return
            except OSError as error:
                if error.errno != errno.ENOTEMPTY or not tries_left:
                    raise


@contextlib.contextmanager
def _workshop_beside(folder: HeldEntry) -> Iterator[_Workshop]:
    place = HeldEntry(folder.parent_fd, spare_name())
    with _times_kept(folder.parent), contextlib.ExitStack() as undo:
        os.mkdir(place.name, 0o700, dir_fd=place.parent_fd)
        undo.callback(os.rmdir, place.name, dir_fd=place.parent_fd)
        fd = undo.enter_context(place.opened())
        os.mkdir(b"filling", dir_fd=fd)
        undo.callback(os.rmdir, b"filling", dir_fd=fd)
        yield _Workshop(place, fd)


def _innermost_first(top: HeldEntry, should_enter: Callable[[HeldEntry], bool]) -> Iterator[tuple[HeldEntry, int]]:
    """Give each folder with a descriptor of it. It follows no symlink, enters no other mount, and doesn't recurse."""
    mount_id = top.parent.mount_id()
    levels: list[tuple[HeldEntry, int, list[HeldEntry]]] = []

    def enter(folder: HeldEntry) -> None:
        with folder.opened() as fd:
            if HeldEntry(fd, b".").mount_id() != mount_id:
                raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
            own_fd = os.dup(fd)
        with os.scandir(own_fd) as listing:
            names = [os.fsencode(each.name) for each in listing if each.is_dir(follow_symlinks=False)]
        levels.append((folder, own_fd, [HeldEntry(own_fd, name) for name in names]))

    try:
        enter(top)
        while levels:
            folder, fd, subfolders = levels[-1]
            if not subfolders:
                yield folder, fd
                levels.pop()
                os.close(fd)
                continue
            subfolder = subfolders.pop()
            if not subfolder.is_mount_point() and should_enter(subfolder):
                enter(subfolder)
    finally:
        for _, fd, _ in levels:
            os.close(fd)


def _move_entries(from_fd: int, to_fd: int) -> None:
    for entry in entries_in(from_fd):
        target = HeldEntry(to_fd, entry.name)
        with contextlib.suppress(FileNotFoundError):  # Another process has just removed it.
            if entry.is_mount_point():
                _move_mount(entry, target)
            else:
                entry.rename(target)


def _move_mount(point: HeldEntry, target: HeldEntry) -> None:
    """What the mount covered is dropped, since it may be a hidden file, which no layer is to have a copy of."""
    is_folder = point.is_folder()
    if not target.exists():
        if is_folder:
            os.mkdir(target.name, 0o755, dir_fd=target.parent_fd)
        else:
            os.close(os.open(target.name, os.O_CREAT | os.O_EXCL, 0o644, dir_fd=target.parent_fd))
        parent = point.parent.status()
        os.chown(target.name, parent.st_uid, parent.st_gid, dir_fd=target.parent_fd, follow_symlinks=False)
    try:
        point.move_mount(target)
    except OSError:
        _remove(target)
        raise
    _remove(point)


def _remove(entry: HeldEntry) -> None:
    """It raises at a mount, and removes nothing from one."""
    if not entry.is_folder():
        os.unlink(entry.name, dir_fd=entry.parent_fd)
        return
    for folder, fd in _innermost_first(entry, lambda _: True):
        for file in entries_in(fd):
            os.unlink(file.name, dir_fd=fd)
        os.rmdir(folder.name, dir_fd=folder.parent_fd)


def _copy_rights(old_fd: int, new_fd: int) -> None:
    """Copy the owner, the mode and the extended attributes, which include ACLs."""
    status = os.fstat(old_fd)
    os.fchown(new_fd, status.st_uid, status.st_gid)
    if sys.platform == "linux":
        wanted = {name: os.getxattr(old_fd, name) for name in os.listxattr(old_fd)}
        inherited = {name: os.getxattr(new_fd, name) for name in os.listxattr(new_fd)}
        for name in inherited.keys() - wanted.keys():
            os.removexattr(new_fd, name)
        for name, value in wanted.items() - inherited.items():
            os.setxattr(new_fd, name, value)
    os.fchmod(new_fd, stat.S_IMODE(status.st_mode))


@contextlib.contextmanager
def _times_kept(folder: HeldEntry) -> Iterator[None]:
    status = folder.status()
    try:
        yield
    finally:
        _set_times(folder, status)


def _set_times(entry: HeldEntry, status: os.stat_result) -> None:
    os.utime(entry.name, ns=(status.st_atime_ns, status.st_mtime_ns), dir_fd=entry.parent_fd, follow_symlinks=False)
