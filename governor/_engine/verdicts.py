"""What the results of a container's commands mean for its state, and for the engine's report."""

from __future__ import annotations

import errno
from typing import TYPE_CHECKING

from governor._engine.fields import Json
from governor.errors import SandboxGone, SandboxNotAvailable
from governor.result import LimitHit, Outcome, SandboxResult
from governor.sandbox_async import AsyncSandbox

if TYPE_CHECKING:
    from governor._engine.container import Container

_REPORTED_HOLD_S = 1
_NOT_AT_A_LIMIT = (Outcome.EXITED, Outcome.SIGNALED, Outcome.CANCELLED)


def is_lack_of_the_hosts(error: Exception) -> bool:
    """Whether the host kept a command from starting. A lack of memory or tasks may be the container's own doing."""
    if isinstance(error, OSError):
        return error.errno in (errno.EMFILE, errno.ENFILE)
    return isinstance(error, SandboxNotAvailable) and not isinstance(error, SandboxGone)


class Verdicts:
    def __init__(self, container: Container) -> None:
        self._container = container
        self._record = container.record
        self._report = container.engine.report

    def note_spoiled(self, outcome: str, message: str, run_id: str | None = None) -> None:
        """One fault of the host's ends all of a container's commands, and is reported once."""
        if not self._record.error:
            self._record.error = message
            self._report.spoiled.add(self._entry(run_id=run_id, outcome=outcome, message=message))

    def note_limits(self, result: SandboxResult, asked_for: frozenset[str]) -> None:
        limits = {hit.limit for hit in result.hits if hit.limit in ("memory", "pids")}
        if result.outcome not in _NOT_AT_A_LIMIT:
            limits.add(result.outcome.value)
        if "memory" in limits:
            self._note_oom_kill()
        unasked = sorted(limits - asked_for)
        if unasked:
            self._report.killed.add(self._entry(run_id=result.run_id, limits=unasked, message=result.message))

    def note_event(self, event: object) -> None:
        if isinstance(event, LimitHit) and event.limit == "memory":
            self._note_oom_kill()

    async def note_holds(self, sandbox: AsyncSandbox) -> None:
        """Call this just before the sandbox closes."""
        usage = await sandbox.usage()
        if (usage.held_s or 0) > _REPORTED_HOLD_S:
            self._report.held.add(self._entry(held_s=usage.held_s))

    def note_denials(self, result: SandboxResult) -> None:
        """Give it the main program's result. That runs for as long as the sandbox does, so it has every refusal."""
        for denial in result.denied:
            self._report.add_denial(denial)

    def _note_oom_kill(self) -> None:
        if not self._record.was_oom_killed:
            self._record.was_oom_killed = True
            self._container.announce("oom")

    def _entry(self, **facts: object) -> Json:
        return {"container": self._record.name, "id": self._record.id, "image": self._record.config["Image"]} | facts
