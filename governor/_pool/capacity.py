"""What a run needs of a pool, how much the pool has, and the errors for a run that could never start."""

from __future__ import annotations

from typing import Any

from governor._policy.limits import PASSED_OVER_S, PRIORITIES, Ceiling, reservation
from governor._policy.quantities import format_size
from governor._pool.admission import Amounts
from governor.errors import SandboxPolicyError
from governor.policy import SandboxPolicy

Settings = dict[str, Any]  # These are the arguments of a `Pool`, without its name.

UNBOUNDED = float("inf")


def need_of(policy: SandboxPolicy) -> Amounts:
    """Return the run's reservation of memory, its number of tasks, and 1 for the run itself."""
    return reservation(vars(policy)), policy.nproc or 0, 1


def late_s_of(policy: SandboxPolicy) -> float:
    """Return for how long after it arrives a run of this priority lets later ones go first."""
    return PASSED_OVER_S[PRIORITIES.index(policy.priority)]


def capacity_of(settings: Settings) -> Amounts:
    """Return how much memory, how many tasks and how many runs the pool admits."""
    return (
        (settings["memory_bytes"] or UNBOUNDED) * settings["overcommit"],
        (settings["nproc"] or UNBOUNDED) * settings["overcommit"],
        settings["max_running"] or UNBOUNDED,
    )


def ceiling_of(pool: str, settings: Settings) -> Ceiling:
    """Return the settings that a keeper gives to the pool's cgroup."""
    return {
        "name": pool,
        "memory_bytes": settings["memory_bytes"],
        "nproc": settings["nproc"],
        "cpu_cores": settings["cpu_cores"],
    }


def refusal_of(pool: str, policy: SandboxPolicy, settings: Settings, changes: Settings) -> SandboxPolicyError | None:
    """Return the error for a run that could never fit. `changes` are the settings that an operator has replaced."""
    need_bytes, need_tasks, _ = need_of(policy)
    room_bytes, room_tasks, _ = capacity_of(settings | changes)
    if need_bytes > room_bytes:
        asked = f"{format_size(need_bytes)}, and it has {format_size(room_bytes)}"
        is_changed = "memory_bytes" in changes
        if need_bytes == policy.memory_bytes:
            field = "memory_bytes"
            fix = "Lower the run's limit or its memory_reserved_bytes"
        else:
            field = "memory_reserved_bytes"
            fix = "Reserve less"
    elif need_tasks > room_tasks:
        asked = f"{need_tasks}, and it has {room_tasks:g}"
        is_changed = "nproc" in changes
        field = "nproc"
        fix = "Lower the run's limit"
    else:
        return None
    since = " since `governor pool set`" if is_changed else ""
    return SandboxPolicyError(
        f"This run can never fit in pool {pool!r}: it asks for {field} of {asked}{since}. "
        f"{fix}, or raise the pool's limit or its overcommit."
    )


def refusal_of_fork(pool: str) -> SandboxPolicyError:
    return SandboxPolicyError(
        f"This fork would wait for ever in pool {pool!r}: the room that it needs is held by its own sandbox, or by "
        "others that are waiting for their forks. Raise the pool's limits, give the fork another pool, or take a "
        "snapshot, close the sandbox and open the snapshot."
    )
