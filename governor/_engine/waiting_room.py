"""How long a container's start waits for its turn in the pool."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable

PATIENCE_S = 30


class WaitingRoom:
    """Starts wait for as long as their queue moves, so a crowd of short containers all get their turn."""

    def __init__(self, patience_s: float = PATIENCE_S) -> None:
        self._patience_s = patience_s
        self._timeouts: dict[str, asyncio.Timeout] = {}  # The keys are the ids of the containers that wait.

    async def wait(self, container_id: str, turn: Awaitable[None]) -> None:
        """Raise TimeoutError if no start gets its turn for too long, or if this one is given up."""
        try:
            async with asyncio.timeout(self._patience_s) as self._timeouts[container_id]:
                await turn
        finally:
            self._timeouts.pop(container_id, None)
        for timeout in self._timeouts.values():
            _set_to(timeout, self._patience_s)

    def give_up(self, container_id: str) -> None:
        if container_id in self._timeouts:
            _set_to(self._timeouts.pop(container_id), 0)


def _set_to(timeout: asyncio.Timeout, seconds: float) -> None:
    if not timeout.expired():
        timeout.reschedule(asyncio.get_running_loop().time() + seconds)
