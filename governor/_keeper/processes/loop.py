"""A keeper's event loop: one poll over its descriptors, after which each task takes a step.

Tasks are the steps of `_kernel.waiting`. None may block, since the deadlines of all the others depend on it.
"""

from __future__ import annotations

import select
import time
from collections.abc import Callable
from typing import Any, TypeVar

from governor._linux import signals
from governor._linux.waiting import NEVER, Steps

T = TypeVar("T")

_LONGEST_POLL_S = 86400
_MOST_ROUNDS_UNPOLLED = 8  # What keeps a task busy may end only with a message that is waiting to be read.


class Loop:
    def __init__(self) -> None:
        self._poller = select.poll()
        self._callbacks: dict[int, Callable[[], object]] = {}
        self._tasks: list[Steps[Any]] = []
        self._has_news = False
        self.on_signal: dict[int, Callable[[], object]] = {}
        self._wakeup_fd = signals.wakeup_fd()
        self.watch(self._wakeup_fd, self._take_signals)

    def watch(self, fd: int, callback: Callable[[], object], mask: int = select.POLLIN) -> None:
        self._callbacks[fd] = callback
        self._poller.register(fd, mask)

    def forget(self, fd: int) -> None:
        """Call it before closing a watched descriptor. It does nothing for any other."""
        if self._callbacks.pop(fd, None):
            self._poller.unregister(fd)

    def add(self, task: Steps[Any]) -> None:
        """Run a task beside the others, until it ends or the present `run` does."""
        self._tasks.append(task)

    def stir(self) -> None:
        """A task has changed what another may be waiting for, so each takes one more step without waiting."""
        self._has_news = True

    def run(self, main: Steps[T]) -> T:
        """Until `main` ends. In each round it goes last, after the other tasks in the order that they were added."""
        tasks = self._tasks
        unpolled_rounds = 0
        try:
            while True:
                self._has_news = False
                due = self._step_tasks()
                stepped_count = len(tasks)
                due = min(due, next(main))
                if self._has_news or len(tasks) > stepped_count:
                    due = 0
                    unpolled_rounds += 1
                    if unpolled_rounds < _MOST_ROUNDS_UNPOLLED:
                        continue
                unpolled_rounds = 0
                self._poll(due)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        finally:
            while tasks:
                tasks.pop().close()

    def _step_tasks(self) -> float:
        """Have each task take a step, also one that is added meanwhile. Return when the first is due again."""
        due = NEVER
        index = 0
        while index < len(self._tasks):
            wish = next(self._tasks[index], None)
            if wish is None:
                del self._tasks[index]
                if index > 0:  # A task that has had its step may be waiting for this one's end.
                    self._has_news = True
            else:
                due = min(due, wish)
                index += 1
        return due

    def _poll(self, due: float) -> None:
        wait_s = min(max(due - time.monotonic(), 0), _LONGEST_POLL_S)
        for fd, _ in self._poller.poll(wait_s * 1000):
            callback = self._callbacks.get(fd)
            if callback:  # An earlier callback may have forgotten this descriptor.
                callback()

    def _take_signals(self) -> None:
        for number in set(signals.drain(self._wakeup_fd)).intersection(self.on_signal):
            self.on_signal[number]()
