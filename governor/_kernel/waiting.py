"""Waiting for what the kernel gives no event for."""

from __future__ import annotations

import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_LONGEST_PAUSE_S = 0.05
_PAUSE_PER_LOOK = 10  # so that on a slow or busy host, looking leaves the CPU to whoever we are waiting for


def wait_until(condition: Callable[[], object], timeout_s: float) -> bool:
    """Poll, quickly at first. False if time ran out."""
    deadline, pause_s = time.monotonic() + timeout_s, 0.0002
    looked_at_s = time.thread_time()
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(min(max(pause_s, _PAUSE_PER_LOOK * (time.thread_time() - looked_at_s)), _LONGEST_PAUSE_S))
        pause_s, looked_at_s = min(pause_s * 1.3, _LONGEST_PAUSE_S), time.thread_time()
    return True
