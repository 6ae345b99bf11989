"""System calls that the standard library lacks, or makes too slowly for the launch path."""

from __future__ import annotations

import ctypes
import errno
import os
import sys

# PyDLL keeps the GIL across a call, so the child of a raw clone3 wakes up holding it.
_libc = ctypes.PyDLL(None, use_errno=True)

IS_LINUX = sys.platform == "linux"
_SYS_PIDFD_OPEN, _SYS_CLONE3 = 434, 435  # These are the same on every architecture but Alpha and MIPS.
NEW_MOUNTS, NEW_PIDS, NEW_NETWORK = 0x20000, 0x20000000, 0x40000000
_CLONE_INTO_CGROUP = 0x200000000
_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36
_PR_SET_DUMPABLE, _PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS = 4, 24, 38
_CAPABILITY_VERSION_3 = 0x20080522
_AT_FDCWD, _STATX_BTIME = -100, 0x800
_TMPFS_MAGIC = 0x01021994
_SIGKILL, _SIGCHLD = 9, 17

_execve = _libc.execve
if sys.platform == "linux":
    _prctl, _syscall = _libc.prctl, _libc.syscall
    _clone_args = (ctypes.c_uint64 * 11)()
    _clone_args[4] = _SIGCHLD
    _clone_call = (ctypes.c_long(_SYS_CLONE3), _clone_args, ctypes.c_size_t(ctypes.sizeof(_clone_args)))
    _kill_argument = ctypes.c_ulong(_SIGKILL)


def clone(cgroup_fd: int | None) -> int | None:
    """Fork with clone3, straight into a cgroup if one is given. None where the kernel or a filter refuses.

    No fork handler runs, so the process must have one thread, and the child may only prepare an exec.
    """
    pid = -1
    if sys.platform == "linux":
        _clone_args[0] = 0 if cgroup_fd is None else _CLONE_INTO_CGROUP
        _clone_args[10] = cgroup_fd or 0
        pid = _syscall(*_clone_call)
    return None if pid < 0 else pid


def is_clone3_refused() -> bool:
    """Whether clone3 is blocked, as it is by Docker's default seccomp filter.

    The probe passes invalid arguments, so a kernel that receives the call answers EINVAL.
    """
    _libc.syscall(ctypes.c_long(_SYS_CLONE3), None, ctypes.c_size_t(0))
    return ctypes.get_errno() != errno.EINVAL


def string_array(strings: list[bytes]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * (len(strings) + 1))(*strings)


def execve(path: bytes, argv: ctypes.Array[ctypes.c_char_p], env: ctypes.Array[ctypes.c_char_p]) -> int:
    """Returns only on failure, with the errno. It allocates nothing, so it works under any RLIMIT_AS."""
    _execve(path, argv, env)
    return ctypes.get_errno()


def die_with_parent() -> None:
    if sys.platform == "linux":
        _prctl(_PR_SET_PDEATHSIG, _kill_argument)


def become_subreaper(name: bytes) -> None:
    """Adopt every orphan below this process, and show in `ps` under `name`."""
    if sys.platform == "linux":
        _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
        _prctl(_PR_SET_NAME, name)


def open_pidfd(pid: int) -> int | None:
    """A descriptor that turns readable when the process ends. None if it is gone, or the host has no pidfds."""
    # os.pidfd_open is not used, because conda's and uv's builds of Python lack it. They lack os.memfd_create too.
    fd: int = _libc.syscall(ctypes.c_long(_SYS_PIDFD_OPEN), pid, 0) if IS_LINUX else -1
    return None if fd < 0 else fd


def signal_fd(number: int) -> int | None:
    """A descriptor from which that signal can be read while it is blocked. None if the host has none."""
    mask = (ctypes.c_ulong * 32)(1 << number - 1)
    fd: int = _libc.signalfd(-1, mask, os.O_CLOEXEC | os.O_NONBLOCK) if IS_LINUX else -1
    return None if fd < 0 else fd


def memory_file() -> int:
    return checked(_libc.memfd_create(b"governor", 1))  # 1 is MFD_CLOEXEC.


def setns(fd: int) -> None:
    checked(_libc.setns(fd, 0))


def syscall(number: int, *arguments: object) -> int:
    """Make a system call that the C library has no function for. Raises OSError."""
    words = (ctypes.c_long(value) if isinstance(value, int) else value for value in (number, *arguments))
    return checked(_libc.syscall(*words))


def unshare(kinds: int) -> None:
    checked(_libc.unshare(kinds))


def drop_capabilities() -> None:
    """Drop all capabilities for good, so that no program that we or our children run can gain any, even as root."""
    for capability in range(64):
        if prctl(_PR_CAPBSET_DROP, capability) < 0:
            break  # Either that number was past the last capability, or we lack the right to drop any.
    forbid_new_privileges()
    checked(_libc.capset((ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()))


def keep_capabilities(for_programs: int, for_us: int) -> None:
    """Keep only the capabilities in the mask `for_us`, and bound those of any later program by `for_programs`."""
    for capability in range(64):
        if not for_programs >> capability & 1 and prctl(_PR_CAPBSET_DROP, capability) < 0:
            break
    sets = (ctypes.c_uint32 * 6)(for_us, for_us)
    checked(_libc.capset((ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0), sets))


def forbid_new_privileges() -> None:
    """From now on a setuid program runs as an ordinary one."""
    checked(prctl(_PR_SET_NO_NEW_PRIVS, 1))


def hide_from_peers() -> None:
    """Keep this user's other processes from tracing us or opening our descriptors. An exec undoes it."""
    checked(prctl(_PR_SET_DUMPABLE, 0))


def is_in_memory(file: int | str) -> bool:
    """Whether the file is on a tmpfs."""
    status = (ctypes.c_long * 32)()
    checked(_libc.fstatfs(file, status) if isinstance(file, int) else _libc.statfs(os.fsencode(file), status))
    return bool(status[0] == _TMPFS_MAGIC)


def allocate(fd: int, size_bytes: int) -> int:
    """Give a file its blocks, and leave its size and content as they are. Returns the errno, or 0."""
    keep_size = 1  # FALLOC_FL_KEEP_SIZE
    return ctypes.get_errno() if _libc.fallocate(fd, keep_size, ctypes.c_int64(0), ctypes.c_int64(size_bytes)) else 0


def ended_child() -> tuple[int, int | None] | None:
    """A child that has ended, which is left unreaped, and the signal that it died of, if any.

    Raises ChildProcessError if there is no child.
    """
    if sys.platform != "linux":
        return -1, None  # Here a child can't be examined without reaping it, so -1 stands for any child.
    ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    return ended and (ended.si_pid, None if ended.si_code == os.CLD_EXITED else ended.si_status)


def birth_time(path: str) -> float | None:
    """Return when a file was created, or None if the file system, the kernel or the C library doesn't say."""
    status = (ctypes.c_uint32 * 64)()
    if not hasattr(_libc, "statx") or _libc.statx(_AT_FDCWD, os.fsencode(path), 0, _STATX_BTIME, status) < 0:
        return None
    return float(status[20] + status[22] / 1e9) if status[0] & _STATX_BTIME else None


def prctl(option: int, value: int) -> int:
    return int(_libc.prctl(option, ctypes.c_ulong(value), None, None, None))


def checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
