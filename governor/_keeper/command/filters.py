"""Waiting for output that is still on its way through a filter when a command exits.

After `exec > >(tee log)`, the shell exits without waiting for `tee`. A filter differs from a server in that it reads
from a pipe, and soon runs out of work. So we wait only while a process with such an input has something left to do.
"""

from __future__ import annotations

import os
import select
import stat
import time
from collections.abc import Callable, Collection

from governor._linux import procfs
from governor._linux.files import read
from governor._linux.process_tree import ProcessTree
from governor._linux.waiting import Steps, polled

_LONGEST_WAIT_S = 5
_SLOW_START_S = 0.25  # A filter may sleep this long on input that it has yet to read.
# A process that has used this much CPU time, and is still busy, counts as background work.
_FORK_CPU_S = 0.02  # This is for a fork of the shell, which may not have set up its input yet.
_FED_CPU_S = 0.2  # This applies while another process can still write to its input.
_LAST_CPU_S = 2  # This applies once its input has ended, which is when a filter such as `sort` does its work.


def pipes_among(fds: Collection[int]) -> set[int]:
    return {status.st_ino for status in map(os.fstat, fds) if stat.S_ISFIFO(status.st_mode)}


def until_drained(tree: ProcessTree, own_pipes: set[int], should_stop: Callable[[], bool]) -> Steps[None]:
    """`own_pipes` has the inodes of the command's own streams."""
    began = time.monotonic()
    first_cpu_s = {member.pid: _cpu_s(member.pid) for member in tree.live_members()}
    calm_looks = 0

    def is_busy(process: procfs.Process) -> bool:
        pid = process.pid
        used_s = _cpu_s(pid) - first_cpu_s.get(pid, 0)
        # The state is read first, because a fork that is asleep has already set up its input.
        was_running = _is_running(pid)
        source = _pipe_at(pid, 0)
        if source is None or source in own_pipes:
            return was_running and process.fresh_fork and pid in first_cpu_s and used_s < _FORK_CPU_S
        events = _poll(pid, 0, os.O_RDONLY)
        if used_s > (_LAST_CPU_S if events & select.POLLHUP else _FED_CPU_S):
            return False
        if was_running or _is_running(pid) or (events & select.POLLIN and time.monotonic() < began + _SLOW_START_S):
            return True
        # It may be waiting for the caller to read what it has printed so far.
        return has_full_output(pid, own_pipes)

    def is_drained() -> bool:
        nonlocal calm_looks
        members = tree.live_members()
        calm_looks = 0 if any(map(is_busy, members)) else calm_looks + 1
        # Data can pass from one filter to another during a look, so one calm look is not enough.
        return not members or calm_looks > 1 or should_stop()

    yield from polled(is_drained, _LONGEST_WAIT_S)


def has_full_output(pid: int, own_pipes: set[int]) -> bool:
    """Whether its stdout or stderr is one of these pipes, and has no room left."""
    return any(_pipe_at(pid, fd) in own_pipes and not _poll(pid, fd, os.O_WRONLY) for fd in (1, 2))


def _cpu_s(pid: int) -> float:
    return (procfs.cpu_clock_ns(pid) or 0) / 1e9


def _is_running(pid: int) -> bool:
    """Waiting for a CPU or a disk counts, and so does having exited since it was listed."""
    status = read(f"/proc/{pid}/stat")
    return not status or status.rpartition(b") ")[2][:1] in b"RDZ"


def _pipe_at(pid: int, fd: int) -> int | None:
    """Return the inode, if that descriptor is a pipe with no name. Reading the link touches no file system."""
    try:
        target = os.readlink(f"/proc/{pid}/fd/{fd}")
    except OSError:
        return None
    return int(target[6:-1]) if target.startswith("pipe:[") else None


def _poll(pid: int, fd: int, mode: int) -> int:
    try:
        end = os.open(f"/proc/{pid}/fd/{fd}", mode | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError:
        return select.POLLERR
    try:
        poller = select.poll()
        poller.register(end)
        return sum(events for _, events in poller.poll(0))
    finally:
        os.close(end)
