"""The C library's posix_spawn on Linux. Python's own wrapper can't start a child in a cgroup."""

from __future__ import annotations

import ctypes
import os

# As a process group, this keeps the child in ours. A number would not do, because a child in a new PID namespace has
# none for a group outside it.
INHERITED = -1
_RESET_IDS, _SET_GROUP, _DEFAULT_SIGNALS, _SET_SESSION, _SET_CGROUP = 1, 2, 4, 0x80, 0x100

_libc = ctypes.PyDLL(None)
CAN_ENTER_CGROUP = hasattr(_libc, "posix_spawnattr_setcgroup_np")  # glibc has it since 2.39.

# These buffers are larger than the structures of any C library.
_attributes, _actions = (ctypes.c_uint64 * 64)(), (ctypes.c_uint64 * 16)()
_pid = (ctypes.c_int * 1)()
_libc.posix_spawnattr_init(_attributes)
# All signals are reset to their default, because glibc would otherwise query each one's action first.
_libc.posix_spawnattr_setsigdefault(_attributes, b"\xff" * 128)


def spawn(
    path: bytes,
    argv: ctypes.Array[ctypes.c_char_p],
    env: ctypes.Array[ctypes.c_char_p],
    fds: dict[int, int],
    process_group: int | None,
    cgroup_fd: int | None,
    as_real_user: bool,
) -> int:
    """The pid, once the exec has succeeded. With no `process_group`, the child gets a session of its own."""
    flags = _DEFAULT_SIGNALS | _RESET_IDS * as_real_user
    if process_group is None:
        flags |= _SET_SESSION
    elif process_group != INHERITED:
        flags |= _SET_GROUP
        _check(_libc.posix_spawnattr_setpgroup(_attributes, process_group))
    if cgroup_fd is not None:
        flags |= _SET_CGROUP
        _check(_libc.posix_spawnattr_setcgroup_np(_attributes, cgroup_fd))
    _check(_libc.posix_spawnattr_setflags(_attributes, flags))
    _check(_libc.posix_spawn_file_actions_init(_actions))
    try:
        for number, fd in fds.items():
            _check(_libc.posix_spawn_file_actions_adddup2(_actions, fd, number))
        _check(_libc.posix_spawn(_pid, path, _actions, _attributes, argv, env))
    finally:
        _libc.posix_spawn_file_actions_destroy(_actions)
    return int(_pid[0])


def _check(number: int) -> None:
    if number:
        raise OSError(number, os.strerror(number))
