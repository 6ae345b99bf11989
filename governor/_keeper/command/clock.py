"""A command's running time."""

from __future__ import annotations

import time


class RunningClock:
    """It stands still while the command is frozen, and once its main process has ended."""

    def __init__(self) -> None:
        self._started_at = 0.0  # This moves forward by the length of each stop.
        self._stopped_at: float | None = None

    @property
    def is_stopped(self) -> bool:
        return self._stopped_at is not None

    def elapsed_s(self) -> float:
        return (self._stopped_at or time.monotonic()) - self._started_at

    def start(self, started_at: float) -> None:
        self._started_at = started_at

    def stop(self) -> None:
        if self._stopped_at is None:
            self._stopped_at = time.monotonic()

    def go_on(self) -> None:
        if self._stopped_at is not None:
            self._started_at += time.monotonic() - self._stopped_at
            self._stopped_at = None
