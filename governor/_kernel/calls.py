"""System calls that the standard library lacks, or makes too slowly for the launch path."""

from __future__ import annotations

import ctypes
import os
import sys

# PyDLL keeps the GIL across a call, so the child of a raw clone3 wakes up holding it.
_libc = ctypes.PyDLL(None, use_errno=True)

_SYS_CLONE3 = 435  # the same on every architecture but Alpha and MIPS
_CLONE_INTO_CGROUP = 0x200000000
_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36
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
    if sys.platform != "linux":
        return None
    try:
        return os.pidfd_open(pid)
    except (OSError, AttributeError):
        return None


def memory_file() -> int:
    if sys.platform != "linux":
        raise NotImplementedError
    return os.memfd_create("governor")
