"""A keeper's event loop: one poll over its descriptors, after which each task takes a step.

Tasks are the steps of `_kernel.waiting`. None may block, since the deadlines of all the others depend on it.
"""

from __future__ import annotations

import select
import time

from governor._kernel import signals
from governor._kernel.waiting import NEVER

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    from governor._kernel.waiting import Steps

    T = TypeVar("T")

_LONGEST_POLL_S = 86400
_LEAST_LENT_S = 0.2  # A sample that is due sooner than this is of a tree that ran a moment ago.
_LONGEST_LENT_S = 60  # In case the template is stuck.


class Loop:
    def __init__(self) -> None:
        self._poller = select.poll()
        self._callbacks: dict[int, Callable[[], object]] = {}
        self._tasks: list[Steps[Any]] = []
        self._has_news = False
        self.on_signal: dict[int, Callable[[], object]] = {}
        self.lend_watch: Callable[[float, float], bool] | None = None  # See `night_watch`.
        self._sample_at = self._sampled_at = self._interval_s = NEVER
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
        """A task has changed what another may be waiting for, so each takes one more step before the next poll."""
        self._has_news = True

    def sample_by(self, due: float, last_taken_at: float) -> None:
        """For this round: a task has a sample due, which can find nothing new unless some process has run."""
        self._sample_at, self._sampled_at = min(self._sample_at, due), min(self._sampled_at, last_taken_at)
        self._interval_s = min(self._interval_s, due - last_taken_at)

    def run(self, main: Steps[T]) -> T:
        """Until `main` ends. In each round it goes last, after the other tasks in the order that they were added."""
        tasks = self._tasks
        try:
            while True:
                self._has_news, due, index = False, NEVER, 0
                self._sample_at = self._sampled_at = self._interval_s = NEVER
                while index < len(tasks):
                    if (wish := next(tasks[index], None)) is None:
                        del tasks[index]
                        self._has_news |= index > 0
                    else:
                        due, index = min(due, wish), index + 1
                due = min(due, next(main))
                if self._has_news or len(tasks) > index:
                    continue
                for fd, _ in self._poller.poll(self._timeout_s(due) * 1000):
                    if callback := self._callbacks.get(fd):
                        callback()
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        finally:
            while tasks:
                tasks.pop().close()

    def _timeout_s(self, due: float) -> float:
        now = time.monotonic()
        if self._sample_at < due:
            pause_s = self._sample_at - now
            lend = self.lend_watch
            is_lent = pause_s >= _LEAST_LENT_S and lend and lend(round(self._interval_s, 3), self._sampled_at)
            due = min(due, now + max(pause_s, _LONGEST_LENT_S)) if is_lent else self._sample_at
        return min(max(due - now, 0), _LONGEST_POLL_S)

    def _take_signals(self) -> None:
        for number in set(signals.drain(self._wakeup_fd)).intersection(self.on_signal):
            self.on_signal[number]()
