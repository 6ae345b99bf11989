"""The pids controller's evidence.

Before Linux 6.11, and with the `pids_localevents` mount option, a refused fork is counted in the cgroup that forked.
Since 6.11 it is counted in the cgroup whose limit refused it.
"""

from __future__ import annotations

import os

from governor._linux.cgroupfs.group import Group
from governor._linux.files import field, read


class Refusals:
    """Tells the forks that a run's own limit refused from those that an ancestor's limit refused."""

    def __init__(self, carrier: Group, counted_at_limit: bool) -> None:
        self._carrier = carrier
        self._counted_at_limit = counted_at_limit
        self._own = self._others = self._unclaimed = 0
        # Before Linux 6.1 no pids.peak shows which cgroup was full, so we take the one with the least room left.
        self._has_peak = counted_at_limit or carrier.read("pids.peak") is not None
        self._tightest_at_start = None if self._has_peak else self._tightest(carrier.number("pids.max"))
        self._blamed: str | None = None
        self._before: dict[str, int] = {}
        folder = os.path.dirname(carrier.path)
        while counted_at_limit and (count := _refused_by(folder)) is not None:
            self._before[folder] = count
            folder = os.path.dirname(folder)

    def own(self, events: bytes | None) -> int:
        """Forks refused at the run's own limit, given its pids.events."""
        if not field(events, b"max "):
            return self._own
        if self._counted_at_limit:
            return _refused_by(self._carrier.path) or 0
        self.share_out(events, self._carrier.number("pids.max"))
        return self._own

    def share_out(self, events: bytes | None, limit: int | None) -> None:
        """Attribute each new refusal to the run's own `limit` or to an ancestor's.

        Only kernels before 6.11 need this.
        """
        new = (field(events, b"max ") or 0) - self._own - self._others - self._unclaimed
        if new <= 0 or self._counted_at_limit:
            return
        if not self._has_peak:
            self._share_out_by_room(new, limit)
        elif self._has_reached(limit):
            self._own += new
        else:
            self._others += new

    def by_ancestor(self) -> tuple[str, int] | None:
        """Return the folder of an ancestor that refused forks, and how many. The folder may be a guess.

        Call `own` first.
        """
        if self._counted_at_limit:
            risen = ((folder, (_refused_by(folder) or 0) - before) for folder, before in self._before.items())
            return next(((folder, count) for folder, count in risen if count > 0), None)
        # If the run's cgroup has been removed, nothing shows that the limit was not its own.
        if not self._others or self._carrier.read("pids.max") is None:
            return None
        if self._blamed:
            return self._blamed, self._others
        folder = os.path.dirname(self._carrier.path)
        while limit := read(folder + "/pids.max"):
            if limit.strip().isdigit() and int(read(folder + "/pids.peak") or limit) >= int(limit):
                break
            folder = os.path.dirname(folder)
        return folder, self._others

    def _share_out_by_room(self, new: int, limit: int | None) -> None:
        """Attribute new refusals to the cgroup with the least room left, on kernels that have no pids.peak.

        A run's tasks count at every level, so the tightest level is still the same after they have exited.
        """
        now, before = self._tightest(limit), self._tightest_at_start
        # If no level is full now and an ancestor was tightest at the start, a neighbour may have filled that ancestor
        # and ended since. Such refusals are attributed to nobody.
        if now is None or (now[0] > 0 and before is not None and len(before[1]) < len(now[1])):
            self._unclaimed += new
        elif now[1] == self._carrier.path:
            self._own += new
        else:
            self._others, self._blamed = self._others + new, now[1]

    def _tightest(self, own_limit: int | None) -> tuple[int, str] | None:
        """The least room that any level has left, and that level's folder. In a tie, the nearest refuses first."""
        rooms, folder = [], self._carrier.path
        while current := read(folder + "/pids.current"):
            limit = own_limit if folder == self._carrier.path else (read(folder + "/pids.max") or b"").strip()
            if limit and limit != b"max":
                rooms.append((int(limit) - int(current), folder))
            folder = os.path.dirname(folder)
        return min(rooms, key=lambda room: room[0], default=None)

    def _has_reached(self, limit: int | None) -> bool:
        if limit is None or (self._carrier.number("pids.peak") or 0) < limit:
            return False
        # The peak also counts a fork that an ancestor then refused. If an ancestor has a smaller limit, the run's own
        # can't have been reached.
        folder = os.path.dirname(self._carrier.path)
        while above := read(folder + "/pids.max"):
            if above.strip().isdigit() and int(above) < limit:
                return False
            folder = os.path.dirname(folder)
        return True


def _refused_by(folder: str) -> int | None:
    return field(read(folder + "/pids.events.local"), b"max ")
