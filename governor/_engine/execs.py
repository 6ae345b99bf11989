"""An exec: a command that a client describes first, and then starts in a running container."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from governor._engine import fields
from governor._engine.config import check_workdir, variables_in
from governor._engine.errors import ApiError, BadRequest, refusal
from governor._engine.fields import Json, field
from governor._engine.hijack import Hijacked
from governor._engine.program import STDERR, STDOUT, CannotRun, Outlet, Program, checked_size, drop_input, exit_code_of
from governor.errors import EXPECTED

if TYPE_CHECKING:
    from governor._engine.container import Container


_MOST_ANNOUNCED_CHARACTERS = 1000


class Exec:
    def __init__(self, container: Container, body: Json) -> None:
        self.id = os.urandom(32).hex()
        self.container = container
        self.argv = fields.words(body, "Cmd")
        if not self.argv:
            raise BadRequest("No exec command specified.")
        if field(body, "Privileged", bool):
            raise refusal("Privileged (a privileged exec)")
        self.user = field(body, "User", str) or container.user or ""
        self.has_terminal = field(body, "Tty", bool)
        self.has_input = field(body, "AttachStdin", bool)
        wishes = {STDOUT: "AttachStdout", STDERR: "AttachStderr"}
        self.streams = {stream for stream, name in wishes.items() if field(body, name, bool)}
        self.size = checked_size(field(body, "ConsoleSize", list))
        self._variables = variables_in(fields.words(body, "Env"))
        self._workdir = field(body, "WorkingDir", str)
        check_workdir(self._workdir)
        self.was_started = False
        self.program: Program | None = None
        self.exit_code: int | None = None

    @property
    def is_running(self) -> bool:
        return self.was_started and self.exit_code is None

    def shown(self) -> Json:
        process = {"tty": self.has_terminal, "entrypoint": self.argv[0], "arguments": self.argv[1:], "user": self.user}
        return {
            "ID": self.id,
            "ContainerID": self.container.id,
            "Running": self.is_running,
            "ExitCode": self.exit_code,
            "Pid": self.program.pid_inside if self.program else 0,
            "ProcessConfig": process | {"privileged": False},
            "OpenStdin": self.has_input,
            "OpenStdout": STDOUT in self.streams,
            "OpenStderr": STDERR in self.streams,
            "CanRemove": False,
            "DetachKeys": "",
        }

    def resize(self, size: tuple[int, int] | None) -> None:
        """Clients ask for this as soon as the stream is open, which may be before the program has started."""
        self.size = size
        if self.program:
            self.program.resize(size)

    async def _launch(self, is_attached: bool) -> None:
        self.announce("exec_start")
        try:
            self.program = await self.container.start_program(
                self.argv,
                user=self.user,
                has_terminal=self.has_terminal,
                has_input=self.has_input and is_attached,
                variables=self._variables,
                workdir=self._workdir or None,
            )
        except Exception as error:
            self._end(error.exit_code if isinstance(error, CannotRun) else 126)
            raise
        self.program.resize(self.size)

    async def run_attached(self, client: Hijacked) -> None:
        """Once the stream is open, a failure to start can only be told on it."""
        try:
            await self._launch(is_attached=True)
        except (ApiError, *EXPECTED) as error:
            await client.send(min(self.streams, default=STDOUT), f"exec failed: {error}\r\n".encode(errors="replace"))
            return
        assert self.program
        taking = self.program.feed(client.input, closes_input=True) if self.has_input else drop_input(client.input)
        feeder = self.container.engine.spawn(taking)
        try:
            await self._follow(client)
        finally:
            feeder.cancel()

    async def start_detached(self) -> None:
        await self._launch(is_attached=False)
        self.container.engine.spawn(self._follow(Outlet()))

    def announce(self, action: str) -> None:
        self.container.announce(f"{action}: {' '.join(self.argv)[:_MOST_ANNOUNCED_CHARACTERS]}", execID=self.id)

    async def _follow(self, outlet: Outlet) -> None:
        assert self.program
        result = await self.program.relay(outlet)
        self.container.note_result(result)
        self._end(exit_code_of(result))

    def _end(self, exit_code: int) -> None:
        self.exit_code = exit_code
        self.program = None
        self._variables = {}
        self.container.announce("exec_die", execID=self.id, exitCode=str(exit_code))
