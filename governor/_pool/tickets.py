"""What a run asks of a pool, and by which values it is admitted."""

from __future__ import annotations

import time
from typing import Any

from governor._policy.limits import PASSED_OVER_S, PRIORITIES, in_force, reservation
from governor._policy.quantities import format_size
from governor._pool.admission import Admission, Amounts, Ticket
from governor._pool.forks import Waiter
from governor._pool.lending import Account
from governor._text.names import command_line
from governor.errors import SandboxPolicyError
from governor.policy import SandboxPolicy

Settings = dict[str, Any]  # a `Pool`'s arguments, but for its name

UNBOUNDED = float("inf")
_SHOWN = ("memory_bytes", "memory_reserved_bytes", "nproc")


class PoolTicket(Ticket):
    """Its need is a reservation of memory, a number of tasks, and one run."""

    def __init__(
        self, queue: Admission, policy: SandboxPolicy, settings: Settings, run_id: str, agent: str, argv: list[bytes]
    ) -> None:
        super().__init__(queue, need_of(policy), capacity_of(settings), late_s_of(policy))
        self.settings = settings
        self.policy = policy
        self.run_id = run_id
        self._agent = agent
        self._argv = argv
        self._description: dict[str, Any] | None = None

    def account(self) -> Account:
        """As its keeper will open it."""
        from governor._pool.accounts import expected

        return expected(self.run_id, int(self.need[0]), self.policy.memory_bytes or 0, int(self.need[1]))

    def waiter(self, changes: Settings) -> Waiter:
        """`changes` are an operator's."""
        capacity = capacity_of(self.settings | changes)
        return Waiter(self.turn_at, self.entered_at, self.parent, self.need, self.policy.memory_bytes or 0, capacity)

    def description(self) -> dict[str, Any]:
        """For operators, while it waits."""
        from governor._state.journal import records_commands

        if self._description is None:
            command = command_line(self._argv) if self._argv and records_commands() else None
            asked = in_force(vars(self.policy))
            self._description = {
                "run_id": self.run_id,
                "agent": self._agent,
                "command": command,
                "limits": {name: asked[name] for name in _SHOWN if name in asked},
                "waiting_since": time.time() - (time.monotonic() - self.entered_at),
            }
        return self._description


def need_of(policy: SandboxPolicy) -> Amounts:
    return reservation(vars(policy)), policy.nproc or 0, 1


def late_s_of(policy: SandboxPolicy) -> float:
    return PASSED_OVER_S[PRIORITIES.index(policy.priority)]


def capacity_of(settings: Settings) -> Amounts:
    """Memory, tasks and runs."""
    return (
        (settings["memory_bytes"] or UNBOUNDED) * settings["overcommit"],
        (settings["nproc"] or UNBOUNDED) * settings["overcommit"],
        settings["max_running"] or UNBOUNDED,
    )


def refusal_of(pool: str, policy: SandboxPolicy, settings: Settings, changes: Settings) -> SandboxPolicyError | None:
    """The error for a run that could never fit. `changes` are an operator's."""
    need, (room_bytes, room_tasks, _) = need_of(policy), capacity_of(settings | changes)
    fix = "Lower the run's limit"
    if need[0] > room_bytes:
        field = "memory_bytes" if need[0] == policy.memory_bytes else "memory_reserved_bytes"
        asked, is_changed = f"{format_size(need[0])}, and it has {format_size(room_bytes)}", "memory_bytes" in changes
        fix = "Lower the run's limit or its memory_reserved_bytes" if field == "memory_bytes" else "Reserve less"
    elif need[1] > room_tasks:
        field, asked, is_changed = "nproc", f"{need[1]}, and it has {room_tasks:g}", "nproc" in changes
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
