"""Waiting for what the kernel gives no event for."""

from __future__ import annotations

import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


def wait_until(condition: Callable[[], object], timeout_s: float) -> bool:
    """Poll, quickly at first. False if time ran out."""
    deadline, pause_s = time.monotonic() + timeout_s, 0.0002
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause_s)
        pause_s = min(pause_s * 1.4, 0.05)
    return True
