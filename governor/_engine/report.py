"""What a harness can't see through Docker's API, and its user must know before trusting the scores."""

from __future__ import annotations

from dataclasses import dataclass, field

from governor._engine.fields import Json
from governor.result import Denial

_MOST_ENTRIES = 10_000


@dataclass
class Listing:
    """Entries past the bound are only counted."""

    count: int = 0
    entries: list[Json] = field(default_factory=list)

    def add(self, entry: Json) -> None:
        self.count += 1
        if len(self.entries) < _MOST_ENTRIES:
            self.entries.append(entry)


@dataclass
class Report:
    spoiled: Listing = field(default_factory=Listing)  # The host ended these containers, or had no room for them.
    killed: Listing = field(default_factory=Listing)  # These met a limit that they had not asked for.
    held: Listing = field(default_factory=Listing)
    denied: dict[tuple[str, int], int] = field(default_factory=dict)
    containers_made: int = 0
    containers_left: int = 0  # These were still there when the engine closed.

    def add_denial(self, denial: Denial) -> None:
        place = (denial.host, denial.port)
        if place in self.denied or len(self.denied) < _MOST_ENTRIES:
            self.denied[place] = self.denied.get(place, 0) + denial.count

    def to_dict(self) -> Json:
        return {
            "containers_made": self.containers_made,
            "containers_left": self.containers_left,
            "spoiled_count": self.spoiled.count,
            "spoiled": self.spoiled.entries,
            "killed_count": self.killed.count,
            "killed": self.killed.entries,
            "held_count": self.held.count,
            "held": self.held.entries,
            "denied": [{"host": host, "port": port, "count": count} for (host, port), count in self.denied.items()],
        }
