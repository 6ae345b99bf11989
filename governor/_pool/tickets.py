"""A run's ticket for a `PoolQueue`, and what the ledger, other processes and operators are told of it."""

from __future__ import annotations

import time
from typing import Any

from governor._policy.limits import in_force
from governor._pool.accounts import expected
from governor._pool.admission import Admission, Ticket
from governor._pool.capacity import Settings, capacity_of, late_s_of, need_of
from governor._pool.forks import Waiter
from governor._pool.lending import Account
from governor._state.journal import records_commands
from governor._text.names import command_line
from governor.policy import SandboxPolicy

_SHOWN = ("memory_bytes", "memory_reserved_bytes", "nproc")


class PoolTicket(Ticket):
    """Its need is a reservation of memory, a number of tasks, and one run."""

    def __init__(
        self,
        queue: Admission[PoolTicket],
        policy: SandboxPolicy,
        settings: Settings,
        run_id: str,
        agent: str,
        argv: list[bytes],
    ) -> None:
        super().__init__(queue, need_of(policy), capacity_of(settings), late_s_of(policy))
        self.settings = settings
        self.overcommit: float = settings["overcommit"]
        self.max_hold_seconds: float | None = settings["max_hold_seconds"]
        self.policy = policy
        self.run_id = run_id
        self._agent = agent
        self._argv = argv
        self._description: dict[str, Any] | None = None

    def follow(self, policy: SandboxPolicy) -> None:
        """Take up as much of the pool as the run needs after a live change."""
        self.policy = policy
        self.resize(need_of(policy))

    def account(self) -> Account:
        """Return the account that the run's keeper will open."""
        return expected(self.run_id, int(self.need[0]), self.policy.memory_bytes or 0, int(self.need[1]))

    def waiter(self, changes: Settings) -> Waiter:
        """`changes` are the settings that an operator has replaced."""
        capacity = capacity_of(self.settings | changes)
        return Waiter(self.turn_at, self.entered_at, self.parent, self.need, self.policy.memory_bytes or 0, capacity)

    def description(self) -> dict[str, Any]:
        """Return what operators are shown of the run while it waits."""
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
