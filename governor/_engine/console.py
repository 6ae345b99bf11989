"""Where the streams of a container's main program go: to its log, and to the clients that are attached."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

from governor._engine.fields import field
from governor._engine.hijack import Hijacked
from governor._engine.program import Outlet, drop_input

if TYPE_CHECKING:
    from governor._engine.container import Container


class Console(Outlet):
    def __init__(self, container: Container) -> None:
        self.clients: set[Hijacked] = set()
        self.has_program = asyncio.Event()
        self.keeps_log: bool = field(container.record.host_config, "LogConfig", dict).get("Type") != "none"
        self._container = container

    async def attach(self, client: Hijacked, has_input: bool) -> None:
        """Carry the program's streams until it ends. A container that doesn't run yet is waited for."""
        self.clients.add(client)
        feeder = self._container.engine.spawn(self._feed(client, has_input))
        try:
            await client.closed.wait()
        finally:
            self.clients.discard(client)
            if not self.has_program.is_set():  # Otherwise it ends by itself, once it has passed on all the input.
                feeder.cancel()

    async def send(self, stream: int, data: bytes) -> None:
        """As under Docker, an attached client that doesn't read holds the program up."""
        if self.keeps_log:
            self._container.log.add(stream, data)
        for client in list(self.clients):
            await client.send(stream, data)

    def stop_holding_back(self) -> None:
        for client in self.clients:
            client.stop_holding_back()

    def end_streams(self) -> None:
        self.has_program.clear()
        self._container.log.wake_readers()
        for client in self.clients:
            client.close()

    async def _feed(self, client: Hijacked, has_input: bool) -> None:
        config = self._container.record.config
        if not has_input or not config["OpenStdin"]:
            await drop_input(client.input)
            return
        await self.has_program.wait()
        if self._container.program:
            await self._container.program.feed(client.input, closes_input=config["StdinOnce"])
        if not config["StdinOnce"]:
            client.close()
