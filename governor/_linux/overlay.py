"""Making overlay mounts, and swapping them into a sandbox's mount namespace. It needs Linux 5.11."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import shutil
import stat
from collections.abc import Collection, Iterator, Mapping, Sequence

from governor._linux import calls, mounting
from governor._linux.namespaces import Namespaces
from governor._linux.user_ids import IdMap, new_namespace

# A kernel can have each of these on by default. With `index`, a layer can't be in two mounts while one writes to it, as
# it is during a swap. The others change inode numbers, or put marks in a layer that the store doesn't read.
# `redirect_dir=off` would still follow redirects on some kernels, and these refuse that beside `userxattr`.
_NO_FEATURES = "index=off,nfs_export=off,metacopy=off,redirect_dir=nofollow,xino=off"


class InTheWay(Exception):
    """A mount needs a folder or a file at `point`, but `path`, which is `point` or a parent, is something else."""

    def __init__(self, point: str, needed: str, path: str, found: str) -> None:
        self.point, self.needed, self.path, self.found = point, needed, path, found


class Swapper:
    """Makes overlays and swaps them into a sandbox's view. Each method raises OSError, and a swap also `InTheWay`.

    Creating a `Swapper` moves this process to a mount namespace of its own for good. It may leave files in
    `spare_folder`, which must stay for as long as the view does.
    """

    def __init__(self, namespaces: Namespaces, spare_folder: str) -> None:
        self._view_fd, self._spare_folder = namespaces["mnt"], spare_folder
        # Root stays in the host's user namespace, where the owner of every file has an id.
        if "owner" in namespaces and os.geteuid() != 0:
            calls.setns(namespaces["owner"])
        mounting.make_own_namespace()
        self._own_fd = os.open("/proc/self/ns/mnt", os.O_RDONLY)

    def overlay(self, lowers: Sequence[str], upper: str, work: str, allows_setuid: bool) -> int:
        """Return a detached overlay mount. The topmost of `lowers` comes first."""
        fds = [mounting.open_path(path) for path in (work, upper, *lowers)]
        try:
            # The folders are named by descriptor, because the options have room for only 4,096 bytes, and commas and
            # colons in a path would need escaping.
            at, top, *below = (f"/proc/self/fd/{fd}" for fd in fds)
            # Without `volatile`, unmounting syncs the whole file system. Each layer is synced as it is sealed.
            options = f"userxattr,volatile,{_NO_FEATURES},lowerdir={':'.join(below)},upperdir={top},workdir={at}"
            mounting.mount_overlay(work, options, allows_setuid)
        finally:
            for fd in fds:
                os.close(fd)
        fd = mounting.copy_of(work)
        mounting.detach(work)
        # The kernel mounts an overlay read-only when it can't write in its work folder.
        if os.fstatvfs(fd).f_flag & os.ST_RDONLY:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), work)
        return fd

    def bind(self, folder: str) -> int:
        return mounting.copy_of(folder, is_harmless=True)

    def bind_with_ids(self, folder: str, point: str, ids: IdMap) -> None:
        """In our own namespace, show the folder with root's files as those of `ids.uid`. It needs Linux 5.12."""
        fd = mounting.copy_of(folder)
        mounting.shift_ids(fd, new_namespace(ids, shifts_others=False))
        mounting.attach(fd, point)

    def put_first_root(self, fd: int, below: Sequence[str], needed_folders: Sequence[str]) -> None:
        """Give every process in the view an image as its root. The mounts `below` go where its symlinks lead."""
        with self._in_view():
            carried = {path: self._carried(path) for path in below}
            mounting.make_root(fd)
            for path in map(os.path.realpath, needed_folders):
                if not _obstacle(path, is_folder=True):
                    _make_as_root(path, is_folder=True)
            for path, inner in carried.items():
                _check_way(point := os.path.realpath(path), _is_folder(inner))
                _make_as_root(point, _is_folder(inner))
                mounting.attach(inner, point)

    def swap_root(self, fd: int, moves: Mapping[str, str]) -> None:
        """Replace that root. `moves` has the real path of each mount on the old one, and its path on the new one."""
        with self._in_view():
            outermost = (old for old in moves if not any(old.startswith(f"{other}/") for other in moves))
            carried = {moves[old]: self._carried(old) for old in outermost}
            mounting.make_root(fd)
            for point, inner in carried.items():  # No mount is back yet, so this can't touch the host's files.
                _clear_way(point, _is_folder(inner))
                _make_as_root(point, _is_folder(inner))
            for point, inner in carried.items():
                mounting.attach(inner, point)

    def swap(self, mounts: Mapping[str, tuple[int, Mapping[str, str]]], hidden: Collection[str]) -> None:
        """Put each mount in place of the one at its point. The mounts inside the old one go to their new paths.

        Those at the `hidden` paths are made anew. If the host has replaced such a file, its cover is gone, and what is
        at that path now is the very file that was to be hidden.
        """
        with self._in_view():
            for point, (fd, below) in sorted(mounts.items(), reverse=True):
                carried = {new: self._carried(old, old in hidden) for old, new in below.items() if os.path.lexists(old)}
                mounting.detach(point)
                mounting.attach(fd, point)
                for path, inner in carried.items():
                    _make_mount_point(path, _is_folder(inner))
                    mounting.attach(inner, path)

    @contextlib.contextmanager
    def _in_view(self) -> Iterator[None]:
        calls.setns(self._view_fd)
        os.umask(0o022)
        try:
            yield
        finally:
            calls.setns(self._own_fd)

    def _carried(self, path: str, as_empty: bool = False) -> int:
        """Return a detached copy of the mount at this path of the view.

        The kernel won't attach a mount of a deleted file again. bwrap hides files with such mounts, and the host may
        have replaced a file that was bound. A read-only copy of the file then takes its place.
        """
        status = os.lstat(path)
        if status.st_nlink and not as_empty:
            return mounting.copy_of(path)
        has_content = stat.S_ISREG(status.st_mode) and status.st_size and not as_empty
        with open(path, "rb") if has_content else io.BytesIO() as original:
            calls.setns(self._own_fd)
            try:
                copy = f"{self._spare_folder}/deleted-{os.urandom(8).hex()}"
                if stat.S_ISDIR(status.st_mode):
                    os.mkdir(copy)
                else:
                    with open(copy, "xb") as file:
                        file.writelines(original)
                with contextlib.suppress(OSError):  # An ordinary caller's namespace has no id for another owner.
                    os.chown(copy, status.st_uid, status.st_gid)
                os.chmod(copy, status.st_mode & 0o555 | (0 if has_content else 0o444))
                return mounting.copy_of(copy, is_harmless=True, is_read_only=True)
            finally:
                calls.setns(self._view_fd)


def _make_mount_point(path: str, is_folder: bool) -> None:
    _check_way(path, is_folder)
    if not os.path.lexists(path):
        os.makedirs(path if is_folder else os.path.dirname(path), exist_ok=True)
        if not is_folder:
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o644))


def _is_folder(fd: int) -> bool:
    return stat.S_ISDIR(os.fstat(fd).st_mode)


def _obstacle(path: str, is_folder: bool) -> tuple[str, str] | None:
    """Return the path and the kind of whatever is at this path, or above it, that a mount point can't be."""
    if not path.strip("/"):
        return None
    if above := _obstacle(os.path.dirname(path), is_folder=True):
        return above
    if os.path.islink(path):
        return path, "symlink"
    if os.path.exists(path) and os.path.isdir(path) != is_folder:
        return path, "file" if is_folder else "folder"
    return None


def _check_way(point: str, is_folder: bool) -> None:
    if obstacle := _obstacle(point, is_folder):
        raise InTheWay(point, "folder" if is_folder else "file", *obstacle)


def _clear_way(point: str, is_folder: bool) -> None:
    if obstacle := _obstacle(point, is_folder):
        path, kind = obstacle
        (shutil.rmtree if kind == "folder" else os.unlink)(path)


def _make_as_root(path: str, is_folder: bool) -> None:
    """Create the path and its parents if they are missing, and give them the owner of the root folder."""
    if not os.path.lexists(path):
        _make_as_root(os.path.dirname(path), is_folder=True)
        if is_folder:
            os.mkdir(path)
            os.chmod(path, 0o1777 if path == "/tmp" else 0o755)
        else:
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o644))
        os.chown(path, (root := os.stat("/")).st_uid, root.st_gid)
