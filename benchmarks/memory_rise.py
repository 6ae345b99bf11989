"""Print how far the host's anonymous memory rose, in bytes, between this program's first line and the end of its stdin.

It is a process of its own, at real-time priority where that is allowed, because a burst starves others for seconds.
"""

import contextlib
import os
import re
import select
import sys
from pathlib import Path


def anonymous_bytes():
    return 1024 * int(re.search(r"AnonPages: +(\d+)", Path("/proc/meminfo").read_text())[1])


if __name__ == "__main__":
    with contextlib.suppress(PermissionError):
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    first_bytes = most_bytes = anonymous_bytes()
    print("watching", flush=True)
    while not select.select([sys.stdin], [], [], 0.01)[0]:
        most_bytes = max(most_bytes, anonymous_bytes())
    print(most_bytes - first_bytes)
