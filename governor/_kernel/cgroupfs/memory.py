"""The memory controller's evidence."""

from __future__ import annotations

from governor._kernel.files import field, read

TYPE_CHECKING = False
if TYPE_CHECKING:
    from governor._kernel.cgroupfs.group import Group


def in_use_bytes(group: Group) -> int | None:
    """`memory.current`, less the page cache that the kernel would drop first."""
    current = group.number("memory.current")
    return None if current is None else max(0, current - (group.counter("memory.stat", b"inactive_file") or 0))


def _times_full(folder: str | None) -> int:
    """How often this very cgroup's `memory.max` called for the OOM killer."""
    return 0 if folder is None else field(read(folder + "/memory.events.local"), b"oom ") or 0


class Kills:
    """Whose limit each OOM kill in a run was for. The counters only add up, so it remembers where they stood."""

    def __init__(self, carriers: set[str], pool: str | None, is_fatal: bool) -> None:
        self._carriers = carriers  # the cgroups that may carry the run's limit
        self._pool = pool
        self._is_fatal = is_fatal
        self._times = self._own_was_full = 0
        self._pool_was_full = self._pool_at_start = _times_full(pool)
        self._by_owner: dict[str, int] = {}

    def by_owner(self, events: bytes | None) -> dict[str, int]:
        """How many times so far, for `agent`, `pool` and `host`. `events` is the tree's memory.events."""
        kills = field(events, b"oom_kill ") or 0
        # With memory.oom.group, oom_kill counts every task of the one blow.
        times = kills and (field(events, b"oom_group_kill ") or kills)
        if times > self._times:
            if owner := self._owner(field(events, b"oom ") or 0):
                self._by_owner[owner] = self._by_owner.get(owner, 0) + times - self._times
            self._times = times
        return self._by_owner

    def _owner(self, tree_was_full: int) -> str | None:
        # oom_kill also counts kills for a parent's limit; only oom shows that the limit was ours.
        own, pool = sum(map(_times_full, self._carriers)), _times_full(self._pool)
        own_rose, pool_rose = own > self._own_was_full, pool > self._pool_was_full
        self._own_was_full, self._pool_was_full = own, pool
        kill_was_due = self._is_fatal or (own > self._by_owner.get("agent", 0) and not pool_rose)
        if own_rose or (own and kill_was_due):
            return "agent"
        if tree_was_full > own and not pool_rose:
            return None  # a limit on a cgroup that the agent made: its own business
        return "pool" if pool > self._pool_at_start else "host"
