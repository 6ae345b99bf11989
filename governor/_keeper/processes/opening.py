"""How the spawner opens a file for `read` or `write`, from inside the view."""

from __future__ import annotations

import errno
import os
import stat

from governor._linux import calls, files, spawn


def admit(pid: int, cgroup_fd: int) -> None:
    """The descriptor is the cgroup's folder, or else its cgroup.procs."""
    if stat.S_ISDIR(os.fstat(cgroup_fd).st_mode):
        files.write("cgroup.procs", b"%d" % pid, cgroup_fd)
    else:
        os.write(cgroup_fd, b"%d" % pid)


def open_regular(path: bytes, is_for_writing: bool) -> int:
    """Anything else is refused before it is opened, since a FIFO would block and a device could act on it.

    A file that is opened for writing keeps its content, which the caller needs if the new one doesn't fit.
    """
    name = os.fsdecode(path)
    try:
        _check_regular(os.stat(name), name)
    except FileNotFoundError:
        if not is_for_writing:
            raise
        _make_parents(name)
    flags = os.O_NONBLOCK | os.O_NOCTTY
    try:
        fd = os.open(name, flags | (os.O_RDWR | os.O_CREAT if is_for_writing else os.O_RDONLY), 0o666)
    except PermissionError:
        if not is_for_writing:
            raise
        fd = os.open(name, flags | os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        _check_regular(os.fstat(fd), name)
    except OSError:
        os.close(fd)
        raise
    return fd


def check_workdir(workdir: bytes, error: OSError) -> None:
    """After a relative path has failed to open: raise a better error, if the folder that it starts at is to blame."""
    try:
        os.stat(workdir + b"/.")
    except OSError:
        hint = f"The sandbox's workdir can't be entered. Repair {os.fsdecode(workdir)}, or give a whole path"
        raise OSError(error.errno, f"{error.strerror}. {hint}") from None


def _make_parents(name: str) -> None:
    """os.makedirs recurses, and a path can be deeper than Python's stack."""
    missing = []
    parent = os.path.dirname(name)
    while parent and not os.path.exists(parent):
        missing.append(parent)
        parent = os.path.dirname(parent)
    for folder in reversed(missing):
        os.makedirs(folder, exist_ok=True)


def _check_regular(status: os.stat_result, name: str) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), name)
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "Not a regular file. Use a command for a pipe, a socket or a device", name)


def charge(fd: int, size_bytes: int, cgroup_fd: int) -> None:
    """A tmpfs page is charged to whoever first touches it, so a child in the box does that before the caller writes."""
    gate_read, gate_write = os.pipe()
    spawn.set_oom_score(spawn.FIRST_VICTIM)
    try:
        pid = calls.clone(cgroup_fd)
        needs_moving = pid is None
        if pid is None:
            pid = os.fork()
        if not pid:
            number: int | None = errno.EIO
            try:
                if needs_moving:
                    admit(0, cgroup_fd)
                os.close(gate_write)
                os.read(gate_read, 1)  # Until the spawner has its own score back, it could be killed in our place.
                number = calls.allocate(fd, size_bytes)
            finally:
                os._exit(number or 0)
    finally:
        spawn.set_oom_score(None)
        os.close(gate_read)
        os.close(gate_write)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if code:
        number = code if code > 0 else errno.ENOMEM
        raise OSError(number, os.strerror(number))
