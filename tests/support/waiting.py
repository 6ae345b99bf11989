"""Waiting for a condition that has no event to wait on."""

import time


def until(condition, timeout_s=30.0):
    """Return the first true value of `condition()`. The time-out is only for a failing test."""
    deadline = time.monotonic() + timeout_s
    interval_s = 0.005
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout_s} s"
        time.sleep(interval_s)
        interval_s = min(interval_s * 2, 0.2)
    return value
