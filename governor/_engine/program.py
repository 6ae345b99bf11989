"""A container's main program or an exec, while it runs: one command in the container's sandbox."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import fcntl
import math
import os
import sys
import termios
from typing import Any

from governor._client.pump import FLOOD_BYTES, widen
from governor._client.streams import DEVNULL, PIPE
from governor._engine.errors import BadRequest
from governor._linux import procfs
from governor._text.names import quoted
from governor.errors import NoSuchUser
from governor.policy import SandboxPolicy
from governor.process_async import AsyncSandboxedProcess, pipe_behind
from governor.result import SandboxResult
from governor.sandbox_async import AsyncSandbox

STDOUT = 1
STDERR = 2
KILLED = 137
_CHUNK_BYTES = 1 << 18
_MOST_ROWS_OR_COLUMNS = 65535
_End = asyncio.Task[SandboxResult]


class CannotRun(BadRequest):
    """The program never started. Docker's command line finds its own exit status in the words of the message."""

    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class Outlet:
    """Where a program's output goes. This one drops it."""

    async def send(self, stream: int, data: bytes) -> None:
        """This may wait for a slow reader, and so hold the program up."""

    async def send_from(self, stream: int, fd: int, count: int) -> None:
        """Send that many bytes, which are waiting in this pipe."""
        await self.send(stream, os.read(fd, count))

    def stop_holding_back(self) -> None:
        """The program has ended. What is left of its output is bounded, so `send` must no longer wait."""


class Program:
    def __init__(self, process: AsyncSandboxedProcess, has_terminal: bool) -> None:
        self.process = process
        self._has_terminal = has_terminal

    @classmethod
    async def start(
        cls,
        sandbox: AsyncSandbox,
        argv: list[str],
        *,
        user: str,
        has_terminal: bool,
        has_input: bool,
        variables: dict[str, str],
        workdir: str | None = None,
        policy: SandboxPolicy,
    ) -> Program:
        try:
            process = await sandbox.start(
                argv,
                stdin=PIPE if has_input or has_terminal else DEVNULL,
                cwd=workdir,
                extra_env={"TERM": "xterm"} | variables if has_terminal else variables,
                pty=has_terminal,
                user=user or None,
                wall_seconds=policy.wall_seconds,
                cpu_seconds=policy.cpu_seconds,
            )
        except NoSuchUser as error:
            raise CannotRun(f"unable to find user {user}: {error}", 126) from None
        except OSError as error:
            if error.errno in (None, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.ENOSPC):
                raise
            raise _why_not_run(error, argv[0], workdir) from None
        return cls(process, has_terminal)

    @property
    def pid_inside(self) -> int:
        """Its number in the sandbox, which `kill` takes there. It is 0 once the program has ended."""
        return 0 if self.process.poll() else procfs.pid_inside(self.process.pid) or 0

    async def relay(self, outlet: Outlet) -> SandboxResult:
        """Hand on all its output, and return its result."""
        async with self.process, asyncio.TaskGroup() as tasks:
            end = tasks.create_task(self.process.wait())
            for stream, source in ((STDOUT, self.process.stdout), (STDERR, self.process.stderr)):
                if source:
                    tasks.create_task(self._carry(stream, source, outlet, end))
            result = await end
            outlet.stop_holding_back()
        return result

    async def _carry(self, stream: int, source: asyncio.StreamReader, outlet: Outlet, end: _End) -> None:
        """A stream that floods is taken straight from its pipe, so that the outlet needn't copy it."""
        await _copy(stream, source, outlet, most_bytes=math.inf if self._has_terminal else FLOOD_BYTES)
        if source.at_eof():
            return
        with pipe_behind(self.process, source) as fd:
            await _copy(stream, source, outlet, most_bytes=math.inf)
            if fd is not None:
                await _carry_from_pipe(stream, fd, outlet, end)

    async def feed(self, source: asyncio.StreamReader, closes_input: bool) -> None:
        """Pass a client's input on until it ends. A terminal stays open after that."""
        sink = self.process.stdin
        assert sink
        fed_bytes = 0
        try:
            with contextlib.suppress(OSError):  # The program has stopped reading.
                while not sink.is_closing():
                    chunk = await source.read(_CHUNK_BYTES)
                    if not chunk:
                        break
                    if fed_bytes <= FLOOD_BYTES < fed_bytes + len(chunk) and not sink.is_closing():
                        widen(sink.get_extra_info("pipe").fileno())
                    fed_bytes += len(chunk)
                    sink.write(chunk)
                    await sink.drain()
        finally:
            if closes_input and not self._has_terminal:
                sink.close()
        await drop_input(source)

    def resize(self, size: tuple[int, int] | None) -> None:
        terminal = self.process.stdin
        if size and self._has_terminal and terminal and not terminal.is_closing():
            termios.tcsetwinsize(terminal.get_extra_info("pipe"), size)


def checked_size(size: list[Any]) -> tuple[int, int] | None:
    """A terminal's rows and columns, or None if the client gave neither."""
    if not any(size):
        return None
    if len(size) != 2 or not all(isinstance(count, int) and 0 <= count <= _MOST_ROWS_OR_COLUMNS for count in size):
        raise BadRequest(f"A terminal's size must be a number of rows and a number of columns, not {quoted(size)}.")
    return size[0], size[1]


async def _copy(stream: int, source: asyncio.StreamReader, outlet: Outlet, most_bytes: float) -> None:
    while most_bytes > 0:
        chunk = await source.read(_CHUNK_BYTES)
        if not chunk:
            return
        await outlet.send(stream, chunk)
        most_bytes -= len(chunk)


async def _carry_from_pipe(stream: int, fd: int, outlet: Outlet, end: _End) -> None:
    """Background processes may hold the pipe, so the output ends with what is in it when the program has ended."""
    loop = asyncio.get_running_loop()
    widen(fd)
    has_news = asyncio.Event()
    end.add_done_callback(lambda _: has_news.set())
    is_last_turn = False
    while not is_last_turn:
        if not end.done():
            loop.add_reader(fd, has_news.set)
            try:
                await has_news.wait()
            finally:
                loop.remove_reader(fd)
                has_news.clear()
        is_last_turn = end.done()
        count = bytes_in(fd, termios.FIONREAD)
        if count:
            await outlet.send_from(stream, fd, count)
        else:
            is_last_turn = True  # A pipe that is readable and empty has no writer left.


def bytes_in(fd: int, queue: int) -> int:
    """How much is waiting in a pipe or a socket. `queue` is FIONREAD or TIOCOUTQ."""
    return int.from_bytes(fcntl.ioctl(fd, queue, bytes(4)), sys.byteorder)


async def drop_input(source: asyncio.StreamReader) -> None:
    """Read what no program takes. A client that still writes would otherwise never get to read."""
    while await source.read(_CHUNK_BYTES):
        pass


def exit_code_of(result: SandboxResult) -> int:
    """Docker gives 128 and the signal's number for a program that a signal ended."""
    if result.retryable:
        return KILLED
    return result.exit_code if result.exit_code >= 0 else 128 - result.exit_code


def _why_not_run(error: OSError, program: str, workdir: str | None) -> CannotRun:
    reason = os.strerror(error.errno or 0).lower()
    if workdir and error.filename == workdir:
        return CannotRun(f"unable to start container process: chdir to {quoted(workdir)} failed: {reason}", 126)
    if error.errno == errno.ENOENT and "/" not in program:
        reason = "executable file not found in $PATH"
    exit_code = 127 if error.errno == errno.ENOENT else 126
    return CannotRun(f"unable to start container process: exec: {quoted(program)}: {reason}", exit_code)
