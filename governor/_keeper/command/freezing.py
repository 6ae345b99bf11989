"""Why a command is frozen. It can have several reasons at once, and it goes on only when none is left.

To add a reason, name it in `FreezeReason`. Then have its owner call `Command.freeze` and `Command.unfreeze` with it.
"""

from __future__ import annotations

import enum
import time

from governor._limits.base import Enclosure


class FreezeReason(enum.Enum):
    PAUSE = enum.auto()  # A caller or an operator has paused this command.
    HOLD = enum.auto()  # Its box is waiting for its pool to lend it memory.
    SNAPSHOT = enum.auto()  # It is a one-off run whose files are being copied.
    # Its whole sandbox is paused, or is being copied for a snapshot. For this reason alone, it is the sandbox's
    # enclosure that is frozen, and not the command's own.
    SANDBOX = enum.auto()


class FreezeReasons:
    """The set of reasons for which one command is frozen, and how long each has applied."""

    def __init__(self, enclosure: Enclosure) -> None:
        self._enclosure = enclosure
        self._since: dict[FreezeReason, float] = {}
        self._past_s: dict[FreezeReason, float] = {}

    def __contains__(self, reason: FreezeReason) -> bool:
        return reason in self._since

    def add(self, reason: FreezeReason) -> None:
        self._since.setdefault(reason, time.monotonic())

    def discard(self, reason: FreezeReason) -> None:
        if reason in self._since:
            self._past_s[reason] = self.total_s(reason)
            del self._since[reason]

    def present_s(self, reason: FreezeReason) -> float | None:
        """Return for how long the reason has applied without a break, or None if it doesn't apply now."""
        return time.monotonic() - self._since[reason] if reason in self._since else None

    def total_s(self, reason: FreezeReason) -> float:
        return self._past_s.get(reason, 0.0) + (self.present_s(reason) or 0.0)

    def needs_own_freeze(self) -> bool:
        """Whether the command's own enclosure must stay frozen."""
        return any(reason is not FreezeReason.SANDBOX for reason in self._since)

    def stops_clock(self) -> bool:
        """Whether the command's clock should stand still.

        For a pause, the enclosure is asked. `systemctl freeze` is a pause too, and `systemctl thaw` ends one.
        """
        return any(reason is not FreezeReason.PAUSE for reason in self._since) or self._enclosure.is_frozen()
