"""Print how far the host's anonymous memory rose, in bytes, from printing `watching` until stdin ends.

It is a process of its own, at real-time priority where that is allowed, because a burst starves others for seconds.
"""

import contextlib
import os
import select
import sys

from governor._kernel.files import field, read


def anonymous_bytes():
    return 1024 * field(read("/proc/meminfo"), b"AnonPages:")


if __name__ == "__main__":
    with contextlib.suppress(PermissionError):
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    first_bytes = most_bytes = anonymous_bytes()
    print("watching", flush=True)
    while not select.select([sys.stdin], [], [], 0.01)[0]:
        most_bytes = max(most_bytes, anonymous_bytes())
    print(most_bytes - first_bytes)
