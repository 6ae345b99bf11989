"""This process's children: reaping them with their figures, and signalling processes.

A keeper, a spawner and a sandbox's init each adopt orphans, and each has one thread. Whatever a dead process used can
be learnt only by the parent that reaps it, so all three reap through this module.
"""

from __future__ import annotations

import os
import resource
import signal
import sys
from collections.abc import Iterator
from typing import NamedTuple

from governor._linux import calls, mark, procfs
from governor._linux.prlimit import prlimit

helpers: set[int] = set()  # These are Governor's own processes below this one, which belong to no command.
_io_fd: int | None = None


class Ending(NamedTuple):
    """A process that has been reaped. The figures include those of the children that it reaped itself."""

    pid: int
    mark: int | None
    status: int
    cpu_s: float
    peak_rss_bytes: int
    file_limit_bytes: int | None  # This is the process's RLIMIT_FSIZE, if it died of SIGXFSZ.
    io: tuple[int, int]  # Bytes dirtied for storage, and bytes passed to any write call.


def adopt_orphans(name: bytes) -> None:
    """Become a subreaper, which `ps` lists under `name`. Call this in a new fork, while /proc still shows it."""
    global _io_fd
    helpers.clear()
    calls.become_subreaper(name)
    _io_fd = os.open("/proc/self/io", os.O_RDONLY) if procfs.COUNTS_WRITES else None


def reap() -> Iterator[Ending]:
    """Reap the children that have ended. Until then, they count against pids.max."""
    try:
        while ended := calls.ended_child():
            # The mark and the limit can be read only before the process is reaped.
            number, file_limit_bytes = mark.mark_on(ended[0]), _fatal_file_limit(*ended)
            before = _own_io()
            pid, status, usage = os.wait4(ended[0], os.WNOHANG)
            if not pid:
                return
            after = _own_io()  # The kernel has just added the child's counters to ours.
            io = (after[0] - before[0], after[1] - before[1])
            yield Ending(pid, number, status, usage.ru_utime + usage.ru_stime, _rss_bytes(usage), file_limit_bytes, io)
    except ChildProcessError:
        pass


def has_children() -> bool:
    try:
        calls.ended_child()
    except ChildProcessError:
        return False
    return True


def has_helper_ended(pid: int) -> bool:
    """Whether a helper has ended. If it has, this also reaps it."""
    if pid in helpers and os.waitpid(pid, os.WNOHANG)[0]:
        helpers.remove(pid)
    return pid not in helpers


def kill(pid: int, number: int = signal.SIGKILL) -> bool:
    """Send a signal, and return False if permission is denied. A process that has gone counts as success."""
    try:
        os.kill(pid, number)
    except ProcessLookupError:
        pass
    except PermissionError:
        return False
    return True


def kill_all(processes: list[procfs.Process]) -> int:
    """Send SIGKILL to each process, and return how many we were allowed to signal.

    Their process groups are killed too, because a fork can't outrun a signal to its group.
    """
    own_session = os.getsid(0)  # Groups in our own session are spared, because one may be the caller's.
    for group in {found.group for found in processes if found.session != own_session and found.group > 1}:
        kill(-group)
    return sum(kill(found.pid) for found in processes)


def own_peak_rss_bytes() -> int:
    return _rss_bytes(resource.getrusage(resource.RUSAGE_SELF))


def _own_io() -> tuple[int, int]:
    return (0, 0) if _io_fd is None else procfs.io_in(os.pread(_io_fd, 512, 0))


def _fatal_file_limit(pid: int, fatal_signal: int | None) -> int | None:
    """Return the RLIMIT_FSIZE of a process that died of SIGXFSZ.

    The signal alone doesn't tell the policy's limit from one that the program set for itself.
    """
    if sys.platform == "linux" and fatal_signal == signal.SIGXFSZ:
        try:
            return prlimit(pid, resource.RLIMIT_FSIZE)[0]
        except OSError:
            pass
    return None


def _rss_bytes(usage: resource.struct_rusage) -> int:
    return usage.ru_maxrss if sys.platform == "darwin" else usage.ru_maxrss << 10
