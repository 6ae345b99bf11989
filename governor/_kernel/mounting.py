"""Adding mounts to a sandbox's mount namespace, after bwrap has built it."""

from __future__ import annotations

import ctypes
import os
import stat

from governor._kernel import calls, namespaces

_libc = ctypes.PyDLL(None, use_errno=True)
_OPEN_TREE, _MOVE_MOUNT = 428, 429  # These are the same on every architecture but Alpha and MIPS.
_CLONE_WITH_SUBMOUNTS = 1 | 0x1000 | 0x8000  # OPEN_TREE_CLONE, AT_EMPTY_PATH and AT_RECURSIVE.
_BY_DESCRIPTORS = 0x04 | 0x40  # MOVE_MOUNT_F_EMPTY_PATH and MOVE_MOUNT_T_EMPTY_PATH.
_RDONLY, _REMOUNT, _BIND, _REC, _PRIVATE = 1, 0x20, 0x1000, 0x4000, 0x40000
_NOSUID_NODEV_NOEXEC = 2 | 4 | 8  # statvfs and mount use the same bits for these.
_NOSUID_NODEV = 2 | 4
_LAZILY_WITHOUT_FOLLOWING = 2 | 8  # MNT_DETACH and UMOUNT_NOFOLLOW.
_O_PATH = getattr(os, "O_PATH", 0)


def mount_own_proc() -> None:
    """For the first process of a new PID namespace: put that namespace's /proc over the one that is there."""
    _mount(b"/proc", _NOSUID_NODEV_NOEXEC, b"proc")
    # Root can change the host's settings through these, even without capabilities.
    for path in (b"/proc/sys", b"/proc/sysrq-trigger", b"/proc/irq", b"/proc/bus"):
        if os.path.exists(path) and os.stat(path).st_uid == os.getuid():
            calls.checked(_libc.mount(path, path, None, ctypes.c_ulong(_BIND | _REC), None))
            _mount(path, _REMOUNT | _BIND | _RDONLY | _NOSUID_NODEV_NOEXEC)


def make_own_namespace() -> None:
    calls.unshare(calls.NEW_MOUNTS)
    _mount(b"/", _REC | _PRIVATE)


def mount_overlay(point: str, options: str) -> None:
    calls.checked(
        _libc.mount(b"overlay", os.fsencode(point), b"overlay", ctypes.c_ulong(_NOSUID_NODEV), options.encode())
    )


def copy_of(path: str, is_harmless: bool = False, is_read_only: bool = False) -> int:
    """A bind of the path that is attached nowhere. With `is_harmless`, no device or setuid file works in it."""
    if is_harmless:
        encoded, kept = os.fsencode(path), os.statvfs(path).f_flag & _NOSUID_NODEV_NOEXEC
        calls.checked(_libc.mount(encoded, encoded, None, ctypes.c_ulong(_BIND), None))
        _mount(encoded, _REMOUNT | _BIND | _NOSUID_NODEV | kept | _RDONLY * is_read_only)
    source = open_path(path)
    try:
        return _copy(source)
    finally:
        os.close(source)


def attach(mount_fd: int, point: str) -> None:
    _attach(mount_fd, target := open_path(point))
    os.close(target)


def detach(point: str) -> None:
    calls.checked(_libc.umount2(os.fsencode(point), _LAZILY_WITHOUT_FOLLOWING))


class Mounter:
    """Making one moves this process into the namespace for good. It needs Linux 5.2. Each method raises OSError."""

    def __init__(self, fds: namespaces.Namespaces) -> None:
        self._own_proc_fd = os.open("/proc/self", _O_PATH)  # The /proc in there doesn't show this process.
        self._namespace_fd = fds["mnt"]
        namespaces.join(fds, ("mnt",))

    def cover(self, path: str) -> None:
        """Put an empty, read-only file or folder over the path."""
        target = open_path(path)
        blank = self._blank(is_folder=stat.S_ISDIR(os.fstat(target).st_mode))
        _attach(blank, target)
        os.close(blank)
        os.close(target)

    def make_read_only(self, path: str) -> None:
        target = open_path(path)
        _attach(copy := _copy(target), target)
        os.fchdir(self._own_proc_fd)
        kept = os.fstatvfs(copy).f_flag & _NOSUID_NODEV_NOEXEC  # The kernel may refuse to clear them.
        _mount(b"fd/%d" % copy, _REMOUNT | _BIND | _RDONLY | kept)
        os.close(copy)
        os.close(target)

    def pin(self, folder: str) -> None:
        """Make the folder a mount, unless it is one, so that it can't be renamed."""
        target, parent = open_path(folder), open_path(os.path.dirname(folder))
        if self._mount_id(target) == self._mount_id(parent):
            _attach(copy := _copy(target), target)
            os.close(copy)
        os.close(target)
        os.close(parent)

    def _blank(self, is_folder: bool) -> int:
        """It is made in a namespace of our own, so that no command sees the tmpfs that it comes from."""
        make_own_namespace()
        _mount(b"/proc", 0, b"tmpfs")
        if is_folder:
            os.mkdir("/proc/blank", 0o755)
        else:
            os.close(os.open("/proc/blank", os.O_CREAT | os.O_WRONLY, 0o644))
        _mount(b"/proc", _REMOUNT | _BIND | _RDONLY)
        copy = _copy(source := open_path("/proc/blank"))
        os.close(source)
        calls.setns(self._namespace_fd)
        return copy

    def _mount_id(self, fd: int) -> bytes:
        with open(os.open(f"fdinfo/{fd}", os.O_RDONLY, dir_fd=self._own_proc_fd), "rb") as file:
            return file.read().partition(b"mnt_id:")[2].split()[0]


def open_path(path: str) -> int:
    return os.open(path, _O_PATH | os.O_NOFOLLOW)


def _copy(fd: int) -> int:
    return calls.syscall(_OPEN_TREE, fd, b"", _CLONE_WITH_SUBMOUNTS)


def _attach(mount_fd: int, target_fd: int) -> None:
    calls.syscall(_MOVE_MOUNT, mount_fd, b"", target_fd, b"", _BY_DESCRIPTORS)


def _mount(path: bytes, flags: int, kind: bytes | None = None) -> None:
    calls.checked(_libc.mount(kind, path, kind, ctypes.c_ulong(flags), None))
