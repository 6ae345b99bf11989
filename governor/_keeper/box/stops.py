"""Noticing that systemd stops a box's unit, and leaving word of how the box stands in case its keeper is killed."""

from __future__ import annotations

import time
from collections.abc import Callable

from governor._keeper.processes.site import Site
from governor._limits.base import Enclosure
from governor._linux.stop_signal import is_manager_busy
from governor._linux.waiting import NEVER, Steps, polled

_MANAGER_WAIT_S = 2
# A lost run's duration ends at the last sign of life. They come often enough for that to be short by a twentieth.
_SIGNS_PER_LIFE, _SHORTEST_GAP_S, _LONGEST_GAP_S = 20, 1, 30


class Stops:
    def __init__(self, site: Site, enclosure: Enclosure, note_stop: Callable[[str], None]) -> None:
        self._site = site
        self._signal = site.stop_signal
        self._enclosure = enclosure
        self._note_stop = note_stop
        self._has_come = False

    def is_stopping(self) -> bool:
        """Whether systemd has sent SIGTERM to a unit that holds the box's processes, and not only their keeper."""
        if self._signal.has_come() and not self._has_come:
            self._has_come = True
            self._note_stop("systemd")
        cgroup = self._enclosure.cgroup
        return self._has_come and (cgroup is None or self._signal.unit_path + "/" in cgroup)

    def await_signal(self) -> Steps[None]:
        """For when a process has died as if of a stop. systemd may have yet to get to the keeper or the anchor."""
        if place := self._enclosure.cgroup or self._signal.unit_path:
            yield from polled(lambda: self._has_come or not is_manager_busy(place), _MANAGER_WAIT_S)

    def watch(self, on_stop: Callable[[], None], has_runs: Callable[[], object]) -> Steps[None]:
        site, fd = self._site, self._signal.fd
        began = time.monotonic()
        due, had_caller = began + _SHORTEST_GAP_S, True
        try:
            if fd is not None:
                self._signal.listen(True)
                site.loop.watch(fd, lambda: on_stop() if self.is_stopping() else None)
            while True:
                if had_caller and not site.peers.caller.is_there:
                    # Under KillMode=mixed, systemd kills the keeper as soon as it hears of that.
                    had_caller = False
                    self._note_stop("its caller, which gave up on it or died")
                if has_runs() and (now := time.monotonic()) >= due:
                    site.entry.touch()
                    due = now + min(max((now - began) / _SIGNS_PER_LIFE, _SHORTEST_GAP_S), _LONGEST_GAP_S)
                yield due if has_runs() else NEVER
        finally:
            if fd is not None:
                site.loop.forget(fd)
                self._signal.listen(False)
