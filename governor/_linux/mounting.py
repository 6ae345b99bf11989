"""Adding mounts to a sandbox's mount namespace, after bwrap has built it."""

from __future__ import annotations

import ctypes
import os
import stat

from governor._linux import calls, namespaces
from governor._linux.constants import O_PATH

_libc = ctypes.PyDLL(None, use_errno=True)
_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442  # These are the same on every architecture but Alpha and MIPS.
_CLONE_WITH_SUBMOUNTS = 1 | 0x1000 | 0x8000  # These are OPEN_TREE_CLONE, AT_EMPTY_PATH and AT_RECURSIVE.
_BY_DESCRIPTORS = 0x04 | 0x40  # MOVE_MOUNT_F_EMPTY_PATH and MOVE_MOUNT_T_EMPTY_PATH.
_RDONLY, _REMOUNT, _BIND, _REC, _PRIVATE = 1, 0x20, 0x1000, 0x4000, 0x40000
_NOSUID_NODEV_NOEXEC = 2 | 4 | 8  # statvfs and mount use the same bits for these.
_NOSUID_NODEV, _NODEV = 2 | 4, 4
_LAZILY_WITHOUT_FOLLOWING = 2 | 8  # MNT_DETACH and UMOUNT_NOFOLLOW.
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
OVERLAY_SOURCE = "governor"  # In the table of mounts, this tells our overlays from any that the host has.


def mount_own_proc() -> None:
    """For the first process of a new PID namespace: put that namespace's /proc over the one that is there."""
    _mount(b"/proc", _NOSUID_NODEV_NOEXEC, b"proc")


def link_inits_streams(pid: int | None) -> None:
    """Make /proc/1/fd/1 and its siblings lead to that process's streams, or with None, to /dev/null.

    A container's programs write their logs there. The init's real descriptors stay closed to them.
    """
    # The kernel lets a sandbox inside this one mount its /proc only if there is one with no folder covered. So one is
    # kept out of sight, unless the host's entries in it would have to be protected.
    if os.stat("/proc/sys").st_uid != os.getuid():
        cover_with_tmpfs(b"/proc/1/fd")
        os.mkdir("/proc/1/fd/whole")
        _mount(b"/proc/1/fd/whole", _NOSUID_NODEV_NOEXEC, b"proc")
    cover_with_tmpfs(b"/proc/1/fd")
    os.chmod("/proc/1/fd", 0o555)  # In a sticky folder, the kernel won't follow another user's symlink.
    for number in range(3):
        os.symlink(f"/proc/{pid}/fd/{number}" if pid else os.devnull, f"/proc/1/fd/{number}")
    _mount(b"/proc/1/fd", _REMOUNT | _BIND | _RDONLY | _NOSUID_NODEV_NOEXEC)


def protect_hosts_nodes() -> None:
    """Make the host's entries in /proc, and its devices in /dev, read-only if this user owns them.

    They are shared with the host, so their owner could change them for everyone. That takes no capability, only a write
    to /proc/sys or a `chmod -R` of the root. A device still works on a read-only mount.
    """
    uid = os.getuid()
    if os.stat("/proc/sys").st_uid == uid:
        # A bind has the flags of the mount that it is made from, which saves a remount for each of some 60 entries.
        _mount(b"/proc", _REMOUNT | _BIND | _RDONLY | _NOSUID_NODEV_NOEXEC)
        for entry in os.scandir(b"/proc"):
            if not entry.name.isdigit() and not entry.is_symlink():
                calls.checked(_libc.mount(entry.path, entry.path, None, ctypes.c_ulong(_BIND | _REC), None))
        _mount(b"/proc", _REMOUNT | _BIND | _NOSUID_NODEV_NOEXEC)
    for entry in os.scandir(b"/dev"):
        if stat.S_ISCHR((status := entry.stat(follow_symlinks=False)).st_mode) and status.st_uid == uid:
            _mount(entry.path, _REMOUNT | _BIND | _RDONLY | os.statvfs(entry.path).f_flag & _NOSUID_NODEV_NOEXEC)


def cover_with_tmpfs(path: bytes) -> None:
    _mount(path, _NOSUID_NODEV_NOEXEC, b"tmpfs")


def bind(source: str, point: str, is_read_only: bool = False) -> None:
    """The mounts below the source come along, and stay as writable as they were."""
    encoded = os.fsencode(point)
    calls.checked(_libc.mount(os.fsencode(source), encoded, None, ctypes.c_ulong(_BIND | _REC), None))
    if is_read_only:
        _mount(encoded, _REMOUNT | _BIND | _RDONLY | os.statvfs(point).f_flag & _NOSUID_NODEV_NOEXEC)


def make_root_read_only() -> None:
    """The mounts on it stay as writable as they were."""
    _mount(b"/", _REMOUNT | _BIND | _RDONLY | os.statvfs("/").f_flag & _NOSUID_NODEV_NOEXEC)


def make_own_dev() -> None:
    """Cover /dev with one that has only the harmless devices."""
    devices = {path: copy_of(path) for path in (f"/dev/{name}" for name in _DEVICES) if os.path.exists(path)}
    cover_with_tmpfs(b"/dev")
    os.chmod("/dev", 0o755)  # In a sticky folder, the kernel refuses `>/dev/null` if another user owns the device.
    for path, fd in devices.items():
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY))
        attach(fd, path)
    for name, target in (("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")):
        os.symlink(f"/proc/self/fd{target}", f"/dev/{name}")
    os.symlink("pts/ptmx", "/dev/ptmx")
    for folder in ("/dev/pts", "/dev/shm"):
        os.mkdir(folder)
    cover_with_tmpfs(b"/dev/shm")
    calls.checked(_libc.mount(b"devpts", b"/dev/pts", b"devpts", ctypes.c_ulong(0), b"newinstance,ptmxmode=0666"))


def make_root(mount_fd: int) -> None:
    """Make a detached mount the root, and unmount the old root with everything that is mounted on it."""
    attach(mount_fd, "/proc")
    os.fchdir(mount_fd)
    calls.checked(_libc.pivot_root(b".", b"."))
    detach(".")
    os.chdir("/")


def shift_ids(mount_fd: int, user_namespace_fd: int) -> None:
    """ID-map a mount, so that a file's ids on disk are read as ids in the given user namespace."""
    attributes = (ctypes.c_uint64 * 4)(0x100000, 0, 0, user_namespace_fd)  # MOUNT_ATTR_IDMAP
    calls.syscall(_MOUNT_SETATTR, mount_fd, b"", 0x1000, attributes, ctypes.sizeof(attributes))


def make_own_namespace() -> None:
    calls.unshare(calls.NEW_MOUNTS)
    _mount(b"/", _REC | _PRIVATE)


def mount_overlay(point: str, options: str, allows_setuid: bool) -> None:
    flags = ctypes.c_ulong(_NODEV if allows_setuid else _NOSUID_NODEV)
    calls.checked(_libc.mount(OVERLAY_SOURCE.encode(), os.fsencode(point), b"overlay", flags, options.encode()))


def copy_of(path: str, is_harmless: bool = False, is_read_only: bool = False) -> int:
    """Return a detached bind mount of the path. With `is_harmless`, no device or setuid file works in it."""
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
    """Changes the mounts of a sandbox. It needs Linux 5.2, and each method raises OSError.

    Creating a `Mounter` moves this process into the sandbox's mount namespace for good.
    """

    def __init__(self, fds: namespaces.Namespaces) -> None:
        # This is opened first, because the sandbox's /proc doesn't show this process.
        self._own_proc_fd = os.open("/proc/self", O_PATH)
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
        # These flags are kept, because the kernel may refuse to clear them.
        kept = os.fstatvfs(copy).f_flag & _NOSUID_NODEV_NOEXEC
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
        """Return a detached, read-only mount of an empty file or folder.

        It is made in a private mount namespace, so that no command sees the tmpfs that it comes from.
        """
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
    return os.open(path, O_PATH | os.O_NOFOLLOW)


def _copy(fd: int) -> int:
    return calls.syscall(_OPEN_TREE, fd, b"", _CLONE_WITH_SUBMOUNTS)


def _attach(mount_fd: int, target_fd: int) -> None:
    calls.syscall(_MOVE_MOUNT, mount_fd, b"", target_fd, b"", _BY_DESCRIPTORS)


def _mount(path: bytes, flags: int, kind: bytes | None = None) -> None:
    calls.checked(_libc.mount(kind, path, kind, ctypes.c_ulong(flags), None))
