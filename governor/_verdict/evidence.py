"""All that is known about a run when it is judged."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from governor._values.limits import Limits

UNKNOWN_USAGE: dict[str, Any] = dict.fromkeys(
    ("cpu_s", "memory_peak_bytes", "tasks_peak", "write_bytes", "throttled_s", "cpu_stall_s", "memory_stall_s")
)


class Evidence:
    """Plain data. It is no dataclass because importing that module would double a keeper's size."""

    def __init__(self, run_id: str, agent: str, backend: str, limits: Limits) -> None:
        self.run_id = run_id
        self.agent = agent
        self.backend = backend
        self.limits = limits  # as in force at the end
        self.enforced: dict[str, str] = {}
        self.kill_on: tuple[str, ...] = ()
        self.pool: Limits | None = None  # its name and ceiling

        self.returncode = -9
        self.may_be_exit_code = False  # bwrap gives 128+N for signal N
        self.duration_s = 0.0
        self.stopped_for: str | None = None  # the outcome for which Governor ended the run
        self.stopped_by = "the caller"  # who asked, when that is `cancelled`
        self.signals_sent: tuple[int, ...] = ()
        self.hits: dict[tuple[str, str], tuple[int, float]] = {}  # (limit, owner): (count, first seen at)
        self.last_owners: dict[str, str] = {}  # by limit
        self.raised_from: Limits = {}  # by limit: what it was when the agent last hit it, if it has been raised since
        self.usage = UNKNOWN_USAGE
        self.starved_s: float | None = None  # time spent waiting for a CPU that others held
        self.full_file: str | None = None
        self.full_tmpfs: tuple[str, int] | None = None  # where, and its size
        self.dropped = (0, 0)
        self.orphans_killed = 0
        self.survivors = 0

    def add_hit(self, limit: str, owner: str, count: int, at_s: float) -> bool:
        """Note a limit's count so far. True if that is news."""
        known, first_at_s = self.hits.get((limit, owner), (0, at_s))
        if count > known:
            self.hits[limit, owner] = (count, first_at_s)
            self.last_owners[limit] = owner
            if owner == "agent":
                self.raised_from.pop(limit, None)
        return count > known

    def as_when_hit(self, limit: str, name: str) -> Any:
        """The value of the field `name` that the agent ran into."""
        return self.raised_from.get(limit, self.limits.get(name))

    def own(self, limit: str) -> bool:
        return (limit, "agent") in self.hits

    def crowded_by(self, limit: str) -> str | None:
        """`pool` or `host`, if that one's limit was hit."""
        return next((owner for owner in ("pool", "host") if (limit, owner) in self.hits), None)

    def listed_hits(self) -> list[dict[str, Any]]:
        return [
            {"limit": limit, "owner": owner, "count": count, "at_s": at_s}
            for (limit, owner), (count, at_s) in self.hits.items()
        ]
