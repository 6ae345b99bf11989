"""What a run gives back."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from governor._policy.limits import checked_number
from governor._policy.news import has_news
from governor.errors import SandboxKilled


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
    """A limit that was touched: whose it was (`agent`, `sandbox`, `pool` or `host`), how often, and when."""

    limit: str
    owner: str
    count: int
    at_s: float
    run_id: str = field(default="", compare=False, repr=False, kw_only=True)


@dataclass(frozen=True)
class BudgetWarning:
    """A run has used 80% of its `cpu_time`, `wall_time` or `disk` budget, in seconds or bytes."""

    limit: str
    used: float
    budget: float
    run_id: str = field(default="", compare=False, repr=False, kw_only=True)


@dataclass(frozen=True)
class Held:
    """A run has been frozen until its pool can lend it more of `limit`, which is `memory`; or it goes on."""

    limit: str
    is_held: bool
    run_id: str = field(default="", compare=False, repr=False, kw_only=True)


@dataclass(frozen=True)
class Denial:
    """A place that the proxy refused, and how often. `host` is a name or an address that the agent chose."""

    host: str
    port: int
    count: int


@dataclass(frozen=True)
class Denied:
    """The proxy has refused a run or a sandbox this place, for the first time."""

    host: str
    port: int
    run_id: str = field(default="", compare=False, repr=False, kw_only=True)


class Change(NamedTuple):
    """A path of the host's that a sandbox has `added`, `modified` or `deleted` in a `bind_cow` folder.

    `ignored` says that the user's git would ignore it, so that `diff` and `apply` leave it out unless they are asked.
    """

    path: str
    kind: str
    ignored: bool = False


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
    held_s: float | None = None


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
    sandbox: str | None = None
    isolation: str = "none"
    denied: tuple[Denial, ...] = ()
    snapshot: str | None = None

    @property
    def ok(self) -> bool:
        return self.outcome is Outcome.EXITED and self.exit_code == 0

    @property
    def returncode(self) -> int:
        """`exit_code`, by the name that it has in `subprocess`."""
        return self.exit_code

    def check_returncode(self) -> None:
        """Raise `subprocess.CalledProcessError` unless the exit code is 0. The error's `cmd` is the agent's name."""
        if self.exit_code:
            from subprocess import CalledProcessError

            raise CalledProcessError(self.exit_code, self.agent, self.stdout, self.stderr)

    def for_model(self, max_chars: int = 16000) -> str:
        """One text for a tool's reply: both streams, then why the run ended, if that needs saying. Never longer."""
        from governor._text.for_model import tool_reply

        max_chars = int(checked_number("max_chars", max_chars, 1, 1 << 62, whole=True))
        notes = [
            f"[{dropped:,} bytes from the middle of {stream} were not kept]"
            for stream, dropped in (("stdout", self.stdout_dropped), ("stderr", self.stderr_dropped))
            if dropped
        ]
        if self._has_news():
            notes.append(f"[exit code {self.exit_code}] {self.message}")
        elif not self.ok:
            notes.append(f"[exit code {self.exit_code}]")
        return tool_reply(self.stdout, self.stderr, "\n".join(notes), max_chars)

    def _has_news(self) -> bool:
        return has_news(self.message, self.exit_code, self.duration_s)

    def raise_if_killed(self) -> None:
        """Raise SandboxKilled unless the run ended by itself, with whatever code."""
        if self.outcome is not Outcome.EXITED:
            raise SandboxKilled(self)

    def to_dict(self) -> dict[str, Any]:
        """Every field but the two streams, ready for JSON."""
        return {name: value for name, value in vars(self).items() if name not in ("stdout", "stderr")} | {
            "outcome": self.outcome.value,
            "hits": [{key: getattr(hit, key) for key in ("limit", "owner", "count", "at_s")} for hit in self.hits],
            "denied": [dict(vars(denial)) for denial in self.denied],
            "usage": dict(vars(self.usage)),
            "enforced": dict(self.enforced),
            "ok": self.ok,
        }


def result_from(report: dict[str, Any], stdout: bytes, stderr: bytes) -> SandboxResult:
    """The inverse of `to_dict`."""
    fields: dict[str, Any] = report | {
        "outcome": Outcome(report["outcome"]),
        "hits": tuple(LimitHit(**hit, run_id=report["run_id"]) for hit in report["hits"]),
        "denied": tuple(Denial(**denial) for denial in report.get("denied", ())),
        "usage": Usage(**report["usage"]),
    }
    del fields["ok"]
    return SandboxResult(stdout=stdout, stderr=stderr, **fields)
