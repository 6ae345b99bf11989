"""What has happened to a sandbox's background processes since its last result. The next result's message says it."""

from __future__ import annotations

from governor._keeper.command.roster import Roster
from governor._limits.base import Enclosure

_MOST_NOTES = 5


class PendingNotes:
    def __init__(self, enclosure: Enclosure, roster: Roster) -> None:
        self._enclosure = enclosure
        self._roster = roster
        self._notes: list[str] = []
        self._kills_seen: int | None = 0

    def add(self, note: str) -> None:
        if len(self._notes) < _MOST_NOTES and note not in self._notes:
            self._notes.append(note)

    def take(self) -> tuple[str, ...]:
        if len(self._roster.commands) > 1:
            self._look_for_kills()
        notes = tuple(self._notes)
        self._notes.clear()
        return notes

    def _look_for_kills(self) -> None:
        """The kernel announces a kill up to 10 ms late, and a command that finds one adds its note."""
        kills = self._enclosure.oom_kills()
        if kills != self._kills_seen:
            self._kills_seen = kills
            for command in self._roster.started():
                command.look()
