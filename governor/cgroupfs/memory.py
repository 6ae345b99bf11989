"""The memory controller's evidence."""

from __future__ import annotations

from governor.kernel.files import field

TYPE_CHECKING = False
if TYPE_CHECKING:
    from governor.cgroupfs.group import Group


def in_use_bytes(group: Group) -> int | None:
    """`memory.current`, less the page cache that the kernel would drop first."""
    current = group.number("memory.current")
    return None if current is None else max(0, current - (group.counter("memory.stat", b"inactive_file") or 0))


def times_full(group: Group) -> int:
    """How often this very group's `memory.max` called for the OOM killer."""
    return group.counter("memory.events.local", b"oom") or 0


def oom_kills(events: bytes | None, *carriers: Group) -> tuple[str, int] | None:
    """Whose limit killed the tree's processes, `agent` or `ancestor`, and how many times.

    `events` is the tree's memory.events, and `carriers` the groups that may carry its limit.
    """
    kills = field(events, b"oom_kill ")
    if not kills:
        return None
    # With memory.oom.group, oom_kill counts every task of the one blow.
    times = field(events, b"oom_group_kill ") or kills
    # oom_kill also counts kills for a parent's limit; only oom shows that the limit was ours.
    if any(map(times_full, carriers)):
        return "agent", times
    if field(events, b"oom "):
        return None  # a limit on a cgroup that the agent made: its own business
    return "ancestor", times
