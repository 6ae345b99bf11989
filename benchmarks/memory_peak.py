"""Print the most anonymous memory that the processes with the given pids held together, in bytes.

It watches from printing `watching` until stdin ends. It is a process of its own, at real-time priority where that is
allowed, because a burst starves others.
"""

import contextlib
import os
import select
import sys
from pathlib import Path


def anonymous_bytes(pid):
    try:
        _, resident, shared, *_ = map(int, Path(f"/proc/{pid}/statm").read_bytes().split())
    except (OSError, ValueError):
        return 0
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")


if __name__ == "__main__":
    with contextlib.suppress(PermissionError):
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    most_bytes = 0
    print("watching", flush=True)
    while not select.select([sys.stdin], [], [], 0.02)[0]:
        most_bytes = max(most_bytes, sum(map(anonymous_bytes, sys.argv[1:])))
    print(most_bytes)
