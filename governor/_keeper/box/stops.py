"""Noticing that systemd stops a box's unit, and leaving word of how the box stands in case its keeper is killed."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NamedTuple

from governor._keeper.processes.site import Site
from governor._keeper.processes.starters import LOST, DirectStarter, SpawnerLink
from governor._limits.base import Enclosure
from governor._linux.stop_signal import is_manager_busy
from governor._linux.waiting import NEVER, Steps, polled

CALLER_GAVE_UP = "its caller, which gave up on it or died"
_MANAGER_WAIT_S = 2
# A lost run's duration ends at the last sign of life. They come often enough for that to be short by a twentieth.
_SIGNS_PER_LIFE = 20
_SHORTEST_GAP_S = 1
_LONGEST_GAP_S = 30


class Interruption(NamedTuple):
    """Something outside Governor has ended the box."""

    outcome: str  # This is `cancelled` or `lost`.
    who: str


class Stops:
    def __init__(self, site: Site, enclosure: Enclosure, note_stop: Callable[[str], None]) -> None:
        self._site = site
        self._signal = site.stop_signal
        self._enclosure = enclosure
        self._note_stop = note_stop
        self._has_come = False

    def interruption(self, starter: DirectStarter | SpawnerLink, final: bool) -> Steps[Interruption | None]:
        """Find out whether the box's unit was stopped, or one of its helpers has died."""
        was_lost = starter.is_lost
        if was_lost:  # The stop of a unit may be what ended a helper.
            yield from self.await_signal()
        if self._is_stopping():
            return Interruption("cancelled", "systemd")
        outcome = yield from self._enclosure.interruption(final or was_lost)
        if outcome:
            return Interruption(outcome, "systemd")
        if starter.is_lost:
            return Interruption("lost", LOST)
        return None

    def await_signal(self) -> Steps[None]:
        """Call this when a process has died as if of a stop. systemd may have yet to reach the keeper or the anchor."""
        cgroup = self._enclosure.cgroup or self._signal.unit_path
        if cgroup:
            yield from polled(lambda: self._has_come or not is_manager_busy(cgroup), _MANAGER_WAIT_S)

    def watch(self, on_stop: Callable[[], None], has_runs: Callable[[], object]) -> Steps[None]:
        site = self._site
        fd = self._signal.fd
        began = time.monotonic()
        due = began + _SHORTEST_GAP_S
        had_caller = True

        def take_signal() -> None:
            if self._is_stopping():
                on_stop()

        try:
            if fd is not None:
                self._signal.listen(True)
                site.loop.watch(fd, take_signal)
            while True:
                if had_caller and not site.peers.caller.is_there:
                    # Under KillMode=mixed, systemd kills the keeper as soon as it hears that the caller has gone.
                    had_caller = False
                    self._note_stop(CALLER_GAVE_UP)
                now = time.monotonic()
                if has_runs() and now >= due:
                    site.entry.touch()
                    due = now + min(max((now - began) / _SIGNS_PER_LIFE, _SHORTEST_GAP_S), _LONGEST_GAP_S)
                yield due if has_runs() else NEVER
        finally:
            if fd is not None:
                site.loop.forget(fd)
                self._signal.listen(False)

    def _is_stopping(self) -> bool:
        """Whether systemd has sent SIGTERM to a unit that holds the box's processes, and not only their keeper."""
        if self._signal.has_come() and not self._has_come:
            self._has_come = True
            self._note_stop("systemd")
        cgroup = self._enclosure.cgroup
        return self._has_come and (cgroup is None or self._signal.unit_path + "/" in cgroup)
