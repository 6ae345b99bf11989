"""What is noted about a command while it runs. `box/judgment.py` joins it with the last readings into the evidence."""

from __future__ import annotations

from governor._verdict.evidence import Crowding, Hits

_MOST_DESTINATIONS = 100
_MOST_UNREACHED = 2


class Findings:
    def __init__(self) -> None:
        self.hits = Hits()
        self.stopped_for: str | None = None  # This is the outcome that Governor ended it for, if it did.
        self.stopped_by = "the caller"
        self.signals_sent: tuple[int, ...] = ()  # Its caller sent these to its main process.
        self.survivors = 0  # This many of its processes could not be killed.

        # These two are noted when its wall time runs out.
        self.starved_s: float | None = None
        self.was_unread = False  # It was blocked on output that its caller didn't read.

        self.is_bystander = False  # It lost a process at its sandbox's ceiling, which another command had filled.
        self.crowding: Crowding | None = None  # This is set if it was ended to save its container.
        self.full_tmpfs: tuple[str, int] | None = None  # This is a private folder that it filled, and its size.
        self.denied: dict[tuple[str, int], int] = {}  # This says how often the proxy refused each host and port.
        self.unreached: list[str] = []  # These sentences say why the latest allowed connections failed.
        self.dropped = (0, 0)  # Its caller cut this many bytes from stdout and from stderr.

        # These counters of its box are noted at its start, so that the verdict counts only what came later.
        self.container_times: list[int] = []  # Each of the container's limits had been enforced this often.
        self.boxs_held_s_at_start = 0.0

    def note_unreached(self, why: str) -> None:
        if why not in self.unreached:
            self.unreached = [*self.unreached, why][-_MOST_UNREACHED:]

    def note_refused(self, host: str, port: int) -> None:
        if (host, port) in self.denied or len(self.denied) < _MOST_DESTINATIONS:
            self.denied[host, port] = self.denied.get((host, port), 0) + 1
