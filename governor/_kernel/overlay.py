"""Making overlay mounts, and swapping them into a sandbox's mount namespace. It needs Linux 5.11."""

from __future__ import annotations

import errno
import io
import os
import stat
from collections.abc import Mapping, Sequence

from governor._kernel import calls, mounting
from governor._kernel.namespaces import Namespaces
from governor._kernel.user_ids import IdMap, new_namespace


class Swapper:
    """Makes overlays and swaps them into a sandbox's view. Each method raises OSError.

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
            options = f"userxattr,volatile,lowerdir={':'.join(below)},upperdir={top},workdir={at}"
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

    def swap_root(self, fd: int, moves: Mapping[str, str], needed_folders: Sequence[str]) -> None:
        """The same as `swap`, for the root. Every process in the view gets the new one.

        `moves` says where each mount on the old root is, and where it goes on the new one.
        """
        calls.setns(self._view_fd)
        os.umask(0o022)
        try:
            carried = {new: self._carried(old) for old, new in moves.items()}
            mounting.make_root(fd)
            # The points are all made before any mount is back, so that no symlink can lead to the host's files.
            points = {os.path.realpath(path): inner for path, inner in carried.items()}
            for point, inner in points.items():
                _make_as_root(point, stat.S_ISDIR(os.fstat(inner).st_mode))
            for path in map(os.path.realpath, needed_folders):
                if not os.path.lexists(path):
                    _make_as_root(path, is_folder=True)
            for point, inner in points.items():
                mounting.attach(inner, point)
        finally:
            calls.setns(self._own_fd)

    def swap(self, mounts: Mapping[str, tuple[int, Sequence[str]]]) -> None:
        """Put each mount in place of the one at its point, and carry over the mounts that were inside the old one."""
        calls.setns(self._view_fd)
        try:
            for point, (fd, below) in sorted(mounts.items(), reverse=True):
                carried = {path: self._carried(path) for path in below if os.path.lexists(path)}
                mounting.detach(point)
                mounting.attach(fd, point)
                for path, inner in carried.items():
                    _make_mount_point(path, stat.S_ISDIR(os.fstat(inner).st_mode))
                    mounting.attach(inner, path)
        finally:
            calls.setns(self._own_fd)

    def _carried(self, path: str) -> int:
        """Return a detached copy of the mount at this path of the view.

        The kernel won't attach a mount of a deleted file again. bwrap hides files with such mounts, and the host may
        have replaced a file that was bound. A read-only copy of the file then takes its place.
        """
        if (status := os.lstat(path)).st_nlink:
            return mounting.copy_of(path)
        has_content = stat.S_ISREG(status.st_mode) and status.st_size
        with open(path, "rb") if has_content else io.BytesIO() as original:
            calls.setns(self._own_fd)
            try:
                copy = f"{self._spare_folder}/deleted-{os.urandom(8).hex()}"
                if stat.S_ISDIR(status.st_mode):
                    os.mkdir(copy)
                else:
                    with open(copy, "xb") as file:
                        file.writelines(original)
                os.chmod(copy, 0o555 if status.st_mode & 0o100 else 0o444)
                return mounting.copy_of(copy, is_harmless=True, is_read_only=True)
            finally:
                calls.setns(self._view_fd)


def _make_mount_point(path: str, is_folder: bool) -> None:
    if os.path.realpath(path) != path:
        raise OSError(errno.ELOOP, "A symlink in the snapshot is where the policy has a bind or hides a file", path)
    if not os.path.lexists(path):
        os.makedirs(path if is_folder else os.path.dirname(path), exist_ok=True)
        if not is_folder:
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o644))


def _make_as_root(path: str, is_folder: bool) -> None:
    """Create the path and its parents if they are missing, and give them the owner of the root folder.

    A file that stands where a folder must be is removed. That changes only the overlay's upper folder.
    """
    if is_folder and os.path.lexists(path) and not os.path.isdir(path):
        os.unlink(path)
    if not os.path.lexists(path):
        _make_as_root(os.path.dirname(path), is_folder=True)
        if is_folder:
            os.mkdir(path)
            os.chmod(path, 0o1777 if path == "/tmp" else 0o755)
        else:
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o644))
        os.chown(path, (root := os.stat("/")).st_uid, root.st_gid)
