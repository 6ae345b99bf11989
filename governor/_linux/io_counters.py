"""Reading /proc/PID/io, also for the processes of an image's other users."""

from __future__ import annotations

import contextlib
import marshal
import os

from governor._linux import calls, procfs
from governor._linux.files import read

Counters = dict[int, tuple[int, int]]  # For each pid: bytes dirtied for storage, and bytes passed to any write call.


def io_of_each(processes: list[procfs.Process]) -> Counters:
    """Return each process's counters, which include those of the children that it has reaped.

    Both figures are 0 for a process that is gone or not dumpable.
    """
    texts = {one: read(f"/proc/{one.live_task}/io") for one in processes}
    counters = {one.pid: procfs.io_in(text) for one, text in texts.items()}
    if others := [one for one, text in texts.items() if text is None and _is_another_users(one)]:
        with contextlib.suppress(OSError, EOFError):
            counters |= _from_their_namespace(others)
    return counters


def _is_another_users(process: procfs.Process) -> bool:
    try:
        return process.is_alive and os.stat(f"/proc/{process.live_task}/io").st_uid not in (0, os.geteuid())
    except OSError:
        return False


def _from_their_namespace(processes: list[procfs.Process]) -> Counters:
    """Read the counters in a fork that joins the processes' user namespace.

    /proc/PID/io is open only to its owner and to root in that namespace, which the fork becomes by joining.
    """
    read_fd, write_fd = os.pipe()
    with open(read_fd, "rb") as answer:
        with open(write_fd, "wb", buffering=0) as pipe:
            if not (pid := os.fork()):
                try:
                    for one in processes:
                        with contextlib.suppress(OSError):
                            calls.setns(os.open(f"/proc/{one.live_task}/ns/user", os.O_RDONLY))
                            break
                    marshal.dump({one.pid: procfs.io_in(read(f"/proc/{one.live_task}/io")) for one in processes}, pipe)
                finally:
                    os._exit(0)
        text = answer.read()
    os.waitpid(pid, 0)
    counters: Counters = marshal.loads(text)
    return counters
