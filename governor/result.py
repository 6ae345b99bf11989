"""What a run gives back."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import StrEnum

from governor.errors import SandboxKilled

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Outcome(StrEnum):
    """Why a run ended."""

    EXITED = "exited"
    SIGNALED = "signaled"
    MEMORY = "memory"
    PIDS = "pids"
    CPU_TIME = "cpu_time"
    WALL_TIME = "wall_time"
    FILE_SIZE = "file_size"
    DISK = "disk"
    OUTPUT = "output"
    CROWDED_OUT = "crowded_out"
    CANCELLED = "cancelled"
    LOST = "lost"


@dataclass(frozen=True)
class LimitHit:
    """A limit that was touched: whose it was (`agent`, `pool` or `host`), how often, and when it was first seen."""

    limit: str
    owner: str
    count: int
    at_s: float


@dataclass(frozen=True)
class BudgetWarning:
    """A run has used 80% of its `cpu_time`, `wall_time` or `disk` budget, in seconds or bytes."""

    limit: str
    used: float
    budget: float


@dataclass(frozen=True)
class Usage:
    """What the whole tree used. A figure that the host can't give is None."""

    cpu_s: float | None = None
    memory_peak_bytes: int | None = None
    tasks_peak: int | None = None
    write_bytes: int | None = None
    throttled_s: float | None = None
    cpu_stall_s: float | None = None
    memory_stall_s: float | None = None


@dataclass(frozen=True)
class SandboxResult:
    """A finished run: its output, why it ended, and the evidence."""

    exit_code: int
    stdout: bytes
    stderr: bytes
    duration_s: float
    timed_out: bool
    rlimit_hit: str | None
    killed: bool
    outcome: Outcome = Outcome.EXITED
    message: str = ""
    retryable: bool = False
    hits: tuple[LimitHit, ...] = ()
    usage: Usage = field(default_factory=Usage)
    enforced: dict[str, str] = field(default_factory=dict, hash=False)
    stdout_dropped: int = 0
    stderr_dropped: int = 0
    orphans_killed: int = 0
    run_id: str = ""
    agent: str = ""
    backend: str = ""

    @property
    def ok(self) -> bool:
        return self.outcome is Outcome.EXITED and self.exit_code == 0

    def raise_if_killed(self) -> None:
        """Raise SandboxKilled unless the run ended by itself, with whatever code."""
        if self.outcome is not Outcome.EXITED:
            raise SandboxKilled(self)

    def to_dict(self) -> dict[str, Any]:
        """Every field but the two streams, ready for JSON."""
        return {name: value for name, value in vars(self).items() if name not in ("stdout", "stderr")} | {
            "outcome": self.outcome.value,
            "hits": [dict(vars(hit)) for hit in self.hits],
            "usage": dict(vars(self.usage)),
            "enforced": dict(self.enforced),
            "ok": self.ok,
        }


def result_from(report: dict[str, Any], stdout: bytes, stderr: bytes) -> SandboxResult:
    """The inverse of `to_dict`."""
    fields: dict[str, Any] = report | {
        "outcome": Outcome(report["outcome"]),
        "hits": tuple(LimitHit(**hit) for hit in report["hits"]),
        "usage": Usage(**report["usage"]),
    }
    del fields["ok"]
    return SandboxResult(stdout=stdout, stderr=stderr, **fields)
