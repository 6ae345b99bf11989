"""All that is known about a run when it is judged."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from governor._policy.limits import Limits

UNKNOWN_USAGE: dict[str, Any] = dict.fromkeys(
    (
        *("cpu_s", "memory_peak_bytes", "tasks_peak", "write_bytes"),
        *("throttled_s", "cpu_stall_s", "memory_stall_s", "held_s"),
    )
)


class Touch(NamedTuple):
    """A limit that a run has hit, whose it was, how often, and when that was first seen."""

    limit: str
    owner: str
    times: int
    at_s: float


class Hits(NamedTuple):
    """The limits that a run has hit so far."""

    touches: tuple[Touch, ...] = ()
    last_owners: tuple[tuple[str, str], ...] = ()  # For each limit, this has its owner at the latest hit.
    # For each limit that was raised after its last hit, this has the value from before.
    raised_from: tuple[tuple[str, Any], ...] = ()
    last_at_s: tuple[tuple[str, float], ...] = ()  # For each limit, this has when its latest hit was seen.

    def find(self, limit: str, owner: str) -> Touch | None:
        return next((touch for touch in self.touches if (touch.limit, touch.owner) == (limit, owner)), None)

    def with_count(self, limit: str, owner: str, count: int, at_s: float) -> Hits:
        """Return the hits with a limit's count updated, or this very object if the count has not risen."""
        known = self.find(limit, owner)
        if count <= (known.times if known else 0):
            return self
        new = Touch(limit, owner, count, known.at_s if known else at_s)
        return Hits(
            tuple(new if touch is known else touch for touch in self.touches) + (new,) * (known is None),
            tuple((dict(self.last_owners) | {limit: owner}).items()),
            tuple(pair for pair in self.raised_from if (pair[0], owner) != (limit, "agent")),
            tuple((dict(self.last_at_s) | {limit: at_s}).items()),
        )

    def with_raise(self, limit: str, before: Any) -> Hits:
        if not self.find(limit, "agent") or limit in dict(self.raised_from):
            return self
        return self._replace(raised_from=(*self.raised_from, (limit, before)))

    def listed(self) -> list[dict[str, Any]]:
        return [dict(zip(("limit", "owner", "count", "at_s"), touch, strict=True)) for touch in self.touches]


class Neighbours(NamedTuple):
    """For a command that met a ceiling of its sandbox: the ceilings, and what else was taking room under them."""

    memory_bytes: int | None = None
    nproc: int | None = None
    others_bytes: int = 0
    others_tasks: int = 0
    tmpfs_bytes: int = 0


class Crowding(NamedTuple):
    """A limit of the caller's container that a run has met."""

    limit: str  # This is `memory` or `pids`.
    size: int
    room: int  # This much of the limit was available to runs.
    is_alone: bool  # This run took nearly all of the room.


class Evidence(NamedTuple):
    run_id: str
    agent: str
    backend: str
    limits: Limits  # These are the limits that were in force at the end.
    enforced: dict[str, str] | None = None
    kill_on: tuple[str, ...] = ()
    pool: Limits | None = None  # This has the pool's name and ceilings.
    sandbox: str | None = None
    isolation: str = "none"

    returncode: int = -9
    duration_s: float = 0.0
    stopped_for: str | None = None  # This is the outcome for which Governor ended the run.
    stopped_by: str = "the caller"  # This says who asked for the stop, if `stopped_for` is `cancelled`.
    signals_sent: tuple[int, ...] = ()
    hits: Hits = Hits()
    usage: dict[str, Any] = UNKNOWN_USAGE
    starved_s: float | None = None  # This is the time spent waiting for a CPU that others held.
    others_held_s: float = 0  # While this command ran, its sandbox had a command on hold for this long.
    was_unread: bool = False  # At its timeout, the run had long been blocked writing to a full pipe.
    is_bystander: bool = False  # The kernel killed it at its sandbox's ceiling, though another command held more.
    full_file: str | None = None
    full_tmpfs: tuple[str, int] | None = None  # This has the path and the size of the tmpfs.
    dropped: tuple[int, int] = (0, 0)
    orphans_killed: int = 0
    survivors: int = 0
    crowdings: tuple[Crowding, ...] = ()
    neighbours: Neighbours = Neighbours()
    denied: tuple[tuple[str, int, int], ...] = ()  # Each entry is a host, a port and a count.
    snapshot: str | None = None  # This is the id of the snapshot that holds a one-off run's changes.
    notes: tuple[str, ...] = ()  # These sentences are added to the end of the message.

    def as_when_hit(self, limit: str, name: str) -> Any:
        """Return the value that the policy's field `name` had when the run hit `limit`.

        It may have been raised since.
        """
        return dict(self.hits.raised_from).get(limit, self.limits.get(name))

    def own(self, limit: str) -> bool:
        """Whether it hit a limit of its own or of its sandbox's. Either is the agent's doing."""
        if limit == "memory" and self.is_bystander:
            return self.hits.find(limit, "agent") is not None
        return any(touch.limit == limit and touch.owner in ("agent", "sandbox") for touch in self.hits.touches)

    def last_owner(self, limit: str) -> str | None:
        return dict(self.hits.last_owners).get(limit)

    def container_hit(self, limit: str) -> Crowding | None:
        found = (crowding for crowding in self.crowdings if crowding.limit == limit)
        return next(found, None) if self.crowded_by(limit) == "host" else None

    def crowded_by(self, limit: str) -> str | None:
        """Whose limit was hit through no fault of this run's: `sandbox`, `pool` or `host`."""
        owners = ("sandbox", "pool", "host") if limit == "memory" and self.is_bystander else ("pool", "host")
        return next((owner for owner in owners if self.hits.find(limit, owner)), None)


def listed_denials(counts: Mapping[tuple[str, int], int]) -> list[dict[str, Any]]:
    """Give the count of refusals for each host and port as a result's JSON has it."""
    return [{"host": host, "port": port, "count": count} for (host, port), count in counts.items()]
