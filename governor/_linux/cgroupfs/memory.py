"""The memory controller's evidence."""

from __future__ import annotations

import os
import sys
from collections import Counter

from governor._linux.cgroupfs.group import Group
from governor._linux.files import field, read

# Since Linux 5.18, memory.stat has a `kernel` total that replaces this sum.
_OF_KERNEL = ("kernel_stack", "pagetables", "percpu", "slab_unreclaimable")


def in_use_bytes(group: Group) -> int | None:
    """`memory.current`, less the page cache that the kernel would drop first."""
    current = group.number("memory.current")
    return None if current is None else max(0, current - (group.counter("memory.stat", b"inactive_file") or 0))


def firm_and_cached_bytes(group: Group) -> tuple[int, int]:
    """Return the memory that the kernel can't reclaim without swap, which includes tmpfs files, and the rest.

    The counters in memory.stat lag behind. So the first figure is worked out in two ways, by adding up its parts and by
    subtracting the caches from memory.current, and the smaller result is used.
    """
    current, words = group.number("memory.current") or 0, (group.read("memory.stat") or b"").decode().split()
    stat = Counter(dict(zip(words[::2], map(int, words[1::2]), strict=True)))
    kernel = stat["kernel"] - stat["slab_reclaimable"] if "kernel" in stat else sum(stat[key] for key in _OF_KERNEL)
    added_up = stat["anon"] + stat["shmem"] + stat["sock"] + stat["unevictable"] + kernel
    firm = max(0, min(added_up, current - stat["file"] + stat["shmem"] - stat["slab_reclaimable"]))
    return firm, current - firm


def kills_by_oomd(group: Group) -> int:
    """Return how often systemd-oomd has killed in the cgroup.

    It sends a plain SIGKILL, which no kernel counter shows, but it leaves a count in an extended attribute.
    """
    if sys.platform == "linux":
        try:
            return int(os.getxattr(group.path, "user.oomd_ooms"))
        except (OSError, ValueError):
            pass
        try:
            # An older systemd-oomd counts only the processes that it killed.
            return min(1, int(os.getxattr(group.path, "user.oomd_kill")))
        except (OSError, ValueError):
            pass
    return 0


def _times_full(folder: str) -> int:
    """How often this very cgroup's `memory.max` called for the OOM killer."""
    return field(read(folder + "/memory.events.local"), b"oom ") or 0


class Kills:
    """Works out whose limit caused each OOM kill in a run.

    The counters only rise, so it remembers their last values.
    """

    def __init__(self, tree: str, carriers: dict[str, set[str]], is_fatal: bool) -> None:
        """`carriers` maps `agent`, and each owner above it, nearest first, to the cgroups that may hold its limit."""
        self._tree = tree
        self._carriers = carriers
        self._is_fatal = is_fatal
        self._times = 0
        self._at_start = {owner: self._times_full(owner) if owner != "agent" else 0 for owner in carriers}
        self._was_full = self._at_start
        self._by_owner: dict[str, int] = {}

    def by_owner(self, events: bytes | None) -> dict[str, int]:
        """Return the number of OOM kills so far for each owner and for `host`. `events` is the tree's memory.events."""
        kills = field(events, b"oom_kill ") or 0
        # With memory.oom.group, oom_kill counts every task that one OOM event killed, and oom_group_kill counts the
        # event.
        blows = field(events, b"oom_group_kill ")  # Linux has had this counter since 5.17.
        times = min(kills, 1) if blows is None and self._is_fatal else kills and (blows or kills)
        if times > self._times:
            if owner := self._owner(field(events, b"oom ") or 0):
                self._by_owner[owner] = self._by_owner.get(owner, 0) + times - self._times
            self._times = times
        return self._by_owner

    def hand_over(self, folder: str, owner: str) -> None:
        """Attribute the limit on this cgroup to `owner` from now on."""
        for folders in self._carriers.values():
            folders.discard(folder)
        self._carriers[owner].add(folder)
        self._was_full = self._at_start = {owner: self._times_full(owner) for owner in self._carriers}

    def _times_full(self, owner: str) -> int:
        return sum(map(_times_full, self._carriers[owner]))

    def _owner(self, tree_was_full: int) -> str | None:
        # oom_kill also counts kills for a parent's limit; only oom shows that the limit was ours.
        full = {owner: self._times_full(owner) for owner in self._carriers}
        risen = [owner for owner in full if full[owner] > self._was_full[owner]]
        self._was_full, own = full, full["agent"]
        kill_was_due = self._is_fatal or (own > self._by_owner.get("agent", 0) and not risen)
        if own > self._at_start["agent"] and kill_was_due:
            return "agent"
        # systemd removes a scope whose anchor has died. If it did so meanwhile, the counters above prove nothing.
        if read(self._tree + "/memory.events") is None:
            return None
        if risen:
            return risen[0]
        if tree_was_full > max(own, _times_full(self._tree)):
            return None  # The limit was on a cgroup that the agent made, which is its own business.
        return next((owner for owner in full if owner != "agent" and full[owner] > self._at_start[owner]), "host")
