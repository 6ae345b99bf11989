"""The events that a caller can follow while a command runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from governor._protocol import messages
from governor._protocol.connection import Message
from governor.result import BudgetWarning, Denied, Held, LimitHit

Event: TypeAlias = LimitHit | BudgetWarning | Held | Denied
OnEvent: TypeAlias = Callable[[Event], object]


def event_in(reply: Message, run_id: str) -> Event | None:
    if isinstance(reply, messages.Hit):
        return LimitHit(reply.limit, reply.owner, reply.times, reply.at_s, run_id=run_id)
    if isinstance(reply, messages.Warned):
        return BudgetWarning(reply.limit, reply.used, reply.budget, run_id=run_id)
    if isinstance(reply, messages.HoldChanged):
        return Held("memory", reply.is_held, run_id=run_id)
    if isinstance(reply, messages.FirstRefusal):
        return Denied(reply.host, reply.port, run_id=run_id)
    return None
