"""The memory controller's evidence."""

from __future__ import annotations

import os
import sys
from collections import Counter

from governor._kernel.cgroupfs.group import Group
from governor._kernel.files import field, read

_OF_KERNEL = ("kernel_stack", "pagetables", "percpu", "slab_unreclaimable")  # Linux has their sum since 5.18.


def in_use_bytes(group: Group) -> int | None:
    """`memory.current`, less the page cache that the kernel would drop first."""
    current = group.number("memory.current")
    return None if current is None else max(0, current - (group.counter("memory.stat", b"inactive_file") or 0))


def firm_and_cached_bytes(group: Group) -> tuple[int, int]:
    """What it uses that the kernel can't reclaim without swap, and what it can. Files in a tmpfs are the first kind.

    The counters of memory.stat lag behind, so the first kind is both added up and subtracted, and the lesser counts.
    """
    current, words = group.number("memory.current") or 0, (group.read("memory.stat") or b"").decode().split()
    stat = Counter(dict(zip(words[::2], map(int, words[1::2]), strict=True)))
    kernel = stat["kernel"] - stat["slab_reclaimable"] if "kernel" in stat else sum(stat[key] for key in _OF_KERNEL)
    added_up = stat["anon"] + stat["shmem"] + stat["sock"] + stat["unevictable"] + kernel
    firm = max(0, min(added_up, current - stat["file"] + stat["shmem"] - stat["slab_reclaimable"]))
    return firm, current - firm


def kills_by_oomd(group: Group) -> int:
    """systemd-oomd sends a plain SIGKILL, which no counter of the kernel's shows. It leaves a note on the cgroup."""
    if sys.platform == "linux":
        try:
            return int(os.getxattr(group.path, "user.oomd_ooms"))
        except (OSError, ValueError):
            pass
        try:
            return min(1, int(os.getxattr(group.path, "user.oomd_kill")))  # An older one counts only the processes.
        except (OSError, ValueError):
            pass
    return 0


def _times_full(folder: str) -> int:
    """How often this very cgroup's `memory.max` called for the OOM killer."""
    return field(read(folder + "/memory.events.local"), b"oom ") or 0


class Kills:
    """Whose limit each OOM kill in a run was for. The counters only add up, so it remembers where they stood."""

    def __init__(self, tree: str, carriers: dict[str, set[str]], is_fatal: bool) -> None:
        """`carriers` has the cgroups that may carry a limit, for `agent` and for each owner above it, nearest first."""
        self._tree = tree
        self._carriers = carriers
        self._is_fatal = is_fatal
        self._times = 0
        self._at_start = {owner: self._times_full(owner) if owner != "agent" else 0 for owner in carriers}
        self._was_full = self._at_start
        self._by_owner: dict[str, int] = {}

    def by_owner(self, events: bytes | None) -> dict[str, int]:
        """How many times so far, for each owner and for `host`. `events` is the tree's memory.events."""
        kills = field(events, b"oom_kill ") or 0
        # With memory.oom.group, oom_kill counts every task of the one blow.
        blows = field(events, b"oom_group_kill ")  # Linux has it since 5.17.
        times = min(kills, 1) if blows is None and self._is_fatal else kills and (blows or kills)
        if times > self._times:
            if owner := self._owner(field(events, b"oom ") or 0):
                self._by_owner[owner] = self._by_owner.get(owner, 0) + times - self._times
            self._times = times
        return self._by_owner

    def hand_over(self, folder: str, owner: str) -> None:
        """From now on the limit on this cgroup is that owner's."""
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
        if risen:
            return risen[0]
        if tree_was_full > max(own, _times_full(self._tree)):
            return None  # The limit was on a cgroup that the agent made, which is its own business.
        return next((owner for owner in full if owner != "agent" and full[owner] > self._at_start[owner]), "host")
