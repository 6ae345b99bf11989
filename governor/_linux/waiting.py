"""Waiting for what the kernel gives no event for.

Code that runs in a keeper's loop never sleeps. It is written as steps: a generator that yields the time, on the
monotonic clock, at which it must next run. The loop also runs it after every event, so it checks what it waits for.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Steps: TypeAlias = Generator[float, None, T]

NEVER = float("inf")
_LONGEST_PAUSE_S = 0.05
# Each pause is this many times the CPU time of the last check, so that on a slow or busy host the process that we wait
# for gets the CPU.
_PAUSE_PER_LOOK = 10


def polled(condition: Callable[[], object], timeout_s: float) -> Steps[bool]:
    """Poll the condition, quickly at first, until it holds. Return False if time runs out."""
    deadline, pause_s = time.monotonic() + timeout_s, 0.0002
    looked_at_s = time.thread_time()
    while not condition():
        if (now := time.monotonic()) > deadline:
            return False
        yield now + min(max(pause_s, _PAUSE_PER_LOOK * (time.thread_time() - looked_at_s)), _LONGEST_PAUSE_S)
        pause_s, looked_at_s = min(pause_s * 1.3, _LONGEST_PAUSE_S), time.thread_time()
    return True


def until(condition: Callable[[], object], timeout_s: float = NEVER) -> Steps[bool]:
    """Wait for something that one of the loop's events brings about. False if time ran out."""
    deadline = None
    while not condition():
        now = time.monotonic()
        # The timeout starts after the first check, so that the keeper's loop always gets a turn.
        deadline = deadline or now + timeout_s
        if now >= deadline:
            return False
        yield deadline
    return True


def pause(duration_s: float) -> Steps[None]:
    yield from until(lambda: False, duration_s)


def finish(steps: Steps[T]) -> T:
    """Run steps to their end outside a keeper's loop, by sleeping between them."""
    try:
        while True:
            time.sleep(min(max(next(steps) - time.monotonic(), 0), _LONGEST_PAUSE_S))
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]


def wait_until(condition: Callable[[], object], timeout_s: float) -> bool:
    """As `polled`, but it blocks."""
    return finish(polled(condition, timeout_s))
