"""What a run asks of a pool, and by which values it is admitted."""

from __future__ import annotations

import time
from typing import Any

from governor._client.admission import Admission, Amounts, Ticket
from governor._values.names import command_line
from governor._values.quantities import format_size
from governor.errors import SandboxPolicyError

Settings = dict[str, Any]  # a `Pool`'s arguments, but for its name

UNBOUNDED = float("inf")


class PoolTicket(Ticket):
    def __init__(
        self,
        queue: Admission,
        need: Amounts,
        settings: Settings,
        run_id: str | None,
        agent: str | None,
        argv: list[bytes] | None,
    ) -> None:
        super().__init__(queue, need, capacity_of(settings))
        self.settings = settings
        self._who = {"run_id": run_id, "agent": agent}
        self._argv = argv
        self._description: dict[str, Any] | None = None

    def description(self) -> dict[str, Any]:
        """For operators, while it waits."""
        from governor._state.journal import records_commands

        if self._description is None:
            command = command_line(self._argv) if self._argv and records_commands() else None
            limits = {
                name: amount for name, amount in zip(("memory_bytes", "nproc"), self.need, strict=False) if amount
            }
            since = time.time() - (time.monotonic() - self.entered_at)
            self._description = self._who | {"command": command, "limits": limits, "waiting_since": since}
        return self._description


def capacity_of(settings: Settings) -> Amounts:
    """Memory, tasks and runs."""
    return (
        (settings["memory_bytes"] or UNBOUNDED) * settings["overcommit"],
        (settings["nproc"] or UNBOUNDED) * settings["overcommit"],
        settings["max_running"] or UNBOUNDED,
    )


def refusal_of(pool: str, need: Amounts, settings: Settings, changes: Settings) -> SandboxPolicyError | None:
    """The error for a run that could never fit. `changes` are an operator's."""
    room_bytes, room_tasks, _ = capacity_of(settings | changes)
    if need[0] > room_bytes:
        field, asked = "memory_bytes", f"{format_size(need[0])}, and it has {format_size(room_bytes)}"
    elif need[1] > room_tasks:
        field, asked = "nproc", f"{need[1]}, and it has {room_tasks:g}"
    else:
        return None
    since = " since `governor pool set`" if field in changes else ""
    return SandboxPolicyError(
        f"This run can never fit in pool {pool!r}: it asks for {field} of {asked}{since}. "
        "Lower the run's limit, or raise the pool's limit or its overcommit."
    )
