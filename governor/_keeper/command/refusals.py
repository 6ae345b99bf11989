"""What the proxy has refused a whole box, whichever of its commands asked."""

from __future__ import annotations

_MOST_PLACES = 1000


class Refusals:
    def __init__(self) -> None:
        self.counts: dict[tuple[str, int], int] = {}  # This says how often each host and port was refused.
        self._told: set[tuple[str, int]] = set()
        self._new_count = 0

    def note(self, host: str, port: int) -> None:
        self._new_count += 1
        self.counts[host, port] = self.counts.get((host, port), 0) + 1
        if len(self.counts) > _MOST_PLACES:
            oldest = next(iter(self.counts))
            del self.counts[oldest]
            self._told.discard(oldest)

    def is_news(self, host: str, port: int) -> bool:
        """This is true only the first time that it is asked for a place."""
        was_told = (host, port) in self._told
        self._told.add((host, port))
        return not was_told

    def take_new_count(self) -> int:
        """Return how many refusals there have been since the last call."""
        count = self._new_count
        self._new_count = 0
        return count
