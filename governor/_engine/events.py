"""What has happened to containers, images, networks and volumes. Only the latest events are kept."""

from __future__ import annotations

import asyncio
import itertools
import time
from collections import deque
from collections.abc import AsyncIterator, Mapping

from governor._engine.fields import Json
from governor._engine.times import NS_PER_S

_MOST_KEPT = 4096


class Events:
    def __init__(self) -> None:
        self._kept: deque[Json] = deque(maxlen=_MOST_KEPT)
        self.count = 0
        self._arrival = asyncio.Event()

    def add(self, kind: str, action: str, actor_id: str, attributes: Mapping[str, str]) -> None:
        now_ns = time.time_ns()
        event = {
            "Type": kind,
            "Action": action,
            "Actor": {"ID": actor_id, "Attributes": dict(attributes)},
            "scope": "local",
            "time": now_ns // NS_PER_S,
            "timeNano": now_ns,
        }
        if kind in ("container", "image"):
            event |= {"status": action, "id": actor_id}
        if kind == "container":
            event["from"] = attributes["image"]
        self._kept.append(event)
        self.count += 1
        self._arrival.set()
        self._arrival = asyncio.Event()

    async def follow(self, seen: int, until_ns: int) -> AsyncIterator[Json]:
        """Give the events after the first `seen`. A reader that falls too far behind misses some."""
        while True:
            unseen = list(itertools.islice(reversed(self._kept), self.count - seen))
            seen = self.count
            arrival = self._arrival
            for event in reversed(unseen):
                yield event
            left_s = (until_ns - time.time_ns()) / NS_PER_S if until_ns else None
            try:
                async with asyncio.timeout(left_s):
                    await arrival.wait()
            except TimeoutError:
                return
