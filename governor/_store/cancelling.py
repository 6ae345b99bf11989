"""Stopping a long job from another thread, as when the asyncio task that waits for it is cancelled."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from concurrent.futures import Executor

T = TypeVar("T")

_current = threading.local()


class Cancelled(BaseException):
    """Like KeyboardInterrupt, it passes every handler that is meant for a failure."""


class CancellableJob:
    def __init__(self) -> None:
        self.is_cancelled = False
        self.on_cancel: list[Callable[[], None]] = []

    def run(self, call: Callable[[], T]) -> T:
        _current.job = self
        try:
            return call()
        finally:
            _current.job = None

    def cancel(self) -> None:
        self.is_cancelled = True
        for stop in list(self.on_cancel):
            stop()


async def run_on_thread(work: Callable[[], T], executor: Executor | None = None) -> T:
    """Cancelling the task stops the work, and waits until it has cleaned up."""
    import asyncio

    job = CancellableJob()
    future = asyncio.get_running_loop().run_in_executor(executor, job.run, work)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        job.cancel()
        await asyncio.gather(future, return_exceptions=True)
        raise


def check() -> None:
    """Call it in each loop whose length an agent can choose."""
    job: CancellableJob | None = getattr(_current, "job", None)
    if job and job.is_cancelled:
        raise Cancelled


@contextlib.contextmanager
def stopped_by(stop: Callable[[], None]) -> Iterator[None]:
    """Around a wait that `stop` cuts short."""
    job: CancellableJob = getattr(_current, "job", None) or CancellableJob()
    job.on_cancel.append(stop)
    try:
        check()
        yield
    finally:
        job.on_cancel.remove(stop)
        check()
