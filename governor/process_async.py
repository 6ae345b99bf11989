"""A handle on a long-lived agent, for asyncio."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import subprocess
from collections.abc import Iterable, Iterator
from typing import Any, Self, SupportsIndex

from governor._client.arguments import Argv, Env, Path
from governor._client.box_arguments import Arguments
from governor._client.events import Event, OnEvent
from governor._client.handle import Handle, dispatch_async, seconds_to_wait
from governor._client.one_off import OneOffSession
from governor._client.output import Kept
from governor._client.pump import typed_in, waiting_in
from governor._client.session import Session
from governor._client.steps import drive_async
from governor._client.streams import PIPE, Stream, Streams
from governor._named_pool import pool_request
from governor.errors import SandboxPolicyError
from governor.policy import SandboxPolicy
from governor.pool import Pool
from governor.result import SandboxResult, Usage

_LEAKED_PIPE_WAIT_S = 1


class _TimeoutExpired(subprocess.TimeoutExpired, TimeoutError):
    """Caught by those used to `subprocess` and by those used to asyncio."""

    def __init__(self, argv: list[str], timeout: float) -> None:
        subprocess.TimeoutExpired.__init__(self, argv, timeout)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.cmd, self.timeout)


class AsyncSandboxedProcess(Handle):
    """As `SandboxedProcess`, but it starts in `async with`, and whatever waits for an answer is a coroutine.

    The streams are asyncio's. `on_event` is called on the loop, and may be a coroutine function.
    """

    def __init__(
        self,
        argv: Argv,
        policy: SandboxPolicy,
        *,
        stdin: Stream = None,
        env: Env | None = None,
        cwd: Path | None = None,
        extra_env: Env | None = None,
        stdout: Stream = PIPE,
        stderr: Stream = PIPE,
        pass_fds: Iterable[int] = (),
        agent: str | None = None,
        pool: Pool | str | None = None,
        backend: str | None = None,
        pty: bool = False,
        on_event: OnEvent | None = None,
        keep_changes: bool = True,
    ) -> None:
        arguments = Arguments(argv, policy, env, cwd, extra_env, agent, backend, keep_changes=keep_changes)
        streams = Streams(stdin, stdout, stderr, pass_fds, pty)
        self._adopt(OneOffSession(arguments, streams, pool_request(pool)), on_event)

    def _adopt(self, session: Session, on_event: OnEvent | None) -> None:
        super()._adopt(session, on_event)
        self.stdin: asyncio.StreamWriter | None = None
        self.stdout: asyncio.StreamReader | None = None
        self.stderr: asyncio.StreamReader | None = None
        self._sources: dict[int, tuple[asyncio.ReadTransport, _Reader]] = {}
        self._events: asyncio.Queue[Event | None] = asyncio.Queue()
        self._was_entered = False
        self._listener: asyncio.Task[None] | None = None
        self._dispatcher: asyncio.Task[None] | None = None
        self._capture: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        if self._was_entered:
            raise SandboxPolicyError("A handle runs once. Make a new AsyncSandboxedProcess for another run.")
        self._was_entered = True
        if self._listener is None:  # One from a sandbox has started already.
            await self._start()
        return self

    async def _start(self) -> None:
        session = self._session
        session.on_event = self._events.put_nowait if self._on_event else None
        await drive_async(session.launch())
        try:
            await self._connect_streams()
        except BaseException as error:
            try:
                if isinstance(error, (Exception, asyncio.CancelledError)):
                    await drive_async(session.abandon())
            finally:
                session.close()
                self._close_streams()
            raise
        self._listener = asyncio.create_task(self._listen())
        self._listener.add_done_callback(self._let_go)
        if self._on_event:
            self._dispatcher = asyncio.create_task(dispatch_async(self._events.get, self._on_event))

    async def __aexit__(self, kind: type[BaseException] | None, *error: object) -> None:
        is_cancelled = kind is not None and issubclass(kind, asyncio.CancelledError)
        if is_cancelled:
            self.kill()
        else:
            self.terminate()
        try:
            await self._finished(self._started(), None)
            for task in (self._capture, self._dispatcher):
                if task and not is_cancelled:
                    await task
        except asyncio.CancelledError:
            self.kill()
            await self._finished(self._started(), None)
            raise
        finally:
            for task in (self._dispatcher, self._capture):
                if task:
                    task.cancel()
            self._close_streams()
        await asyncio.sleep(0)  # A transport closes its descriptor on the loop's next turn.

    async def wait(self, timeout: float | str | None = None) -> SandboxResult:
        """Raises subprocess.TimeoutExpired, which is a TimeoutError too, and leaves the run alone, if time is up."""
        await self._finished(self._started(), seconds_to_wait(timeout))
        return self._ended_result()

    async def communicate(self, input: bytes | str | None = None, timeout: float | str | None = None) -> SandboxResult:
        """Send the input, close stdin, and capture the output until the end. After a timeout it may be called again."""
        self._started()
        timeout = seconds_to_wait(timeout)
        is_stdin_open = self.stdin is not None and not getattr(self.stdin, "was_closed", False)
        data = await drive_async(self._input_for(input, is_stdin_open))
        if self._capture is None:
            if self.stdin and not self.stdin.is_closing():
                self.stdin.write(typed_in(data) if self._session.streams.is_terminal else data)
                self.stdin.close()
            self._capture = asyncio.create_task(self._capture_output())
        await self._finished(self._capture, timeout)
        return self._result_with_output()

    async def pause(self) -> None:
        """Freeze the tree. The wall clock stands still meanwhile."""
        await drive_async(self._session.ask("pause"))

    async def resume(self) -> None:
        await drive_async(self._session.ask("resume"))

    async def update(self, **fields: Any) -> None:
        """Change limits, budgets, `allow_hosts` or `host_ports`. If any can't be changed, it raises and none is."""
        await drive_async(self._session.update(fields))

    async def usage(self) -> Usage:
        """The figures so far."""
        return await drive_async(self._session.live_usage()) or (await self.wait()).usage

    def _started(self) -> asyncio.Task[None]:
        if self._listener is None:
            raise SandboxPolicyError("The run has not started. Use the handle in `async with`.")
        return self._listener

    async def _finished(self, task: asyncio.Task[None], timeout: float | None) -> None:
        """Unlike `await task`, this leaves the task running when we are cancelled."""
        if not (await asyncio.wait([task], timeout=timeout))[0]:
            raise _TimeoutExpired(self._argv, timeout or 0)
        if task is not self._capture or not task.cancelled():
            task.result()

    async def _listen(self) -> None:
        await drive_async(self._session.until_over())
        self._has_ended = True

    def _let_go(self, listener: object) -> None:
        self._session.close()
        self._events.put_nowait(None)
        if self._session.has_background:
            self._end_output()

    def _end_output(self) -> None:
        """Background processes hold the pipes, so the readers get what was printed until now, and then their end."""
        for source, reader in self._sources.values():
            if not source.is_closing():
                fd = source.get_extra_info("pipe").fileno()
                reader.feed_data(waiting_in(fd))
                self._session.let_go_of_output([fd])
                source.close()

    async def _capture_output(self) -> None:
        output = self._session.output

        async def read(number: int, stream: asyncio.StreamReader) -> None:
            unread = stream.take_unread() if isinstance(stream, _Reader) else None
            if unread:
                output.adopt(number, unread)
            while True:
                chunk = await stream.read(1 << 18)
                if not chunk:
                    return
                output.add(number, chunk)

        async def read_both() -> None:
            await asyncio.gather(*(read(n, stream) for n, stream in ((1, self.stdout), (2, self.stderr)) if stream))
            output.finish()

        reading = asyncio.create_task(read_both())
        try:
            await self._finished(self._started(), None)
            await asyncio.wait([reading], timeout=_LEAKED_PIPE_WAIT_S)  # Someone outside the tree may hold a pipe.
        finally:
            reading.cancel()

    async def _connect_streams(self) -> None:
        loop = asyncio.get_running_loop()
        ours = self._session.streams.ours
        if 0 in ours:
            protocol = _Protocol(asyncio.StreamReader())
            sink, _ = await loop.connect_write_pipe(lambda: protocol, open(ours.pop(0), "wb", 0))  # noqa: SIM115
            self.stdin = _Writer(sink, protocol, None, loop)
        self.stdout = await self._connect_source(ours.pop(1)) if 1 in ours else None
        self.stderr = await self._connect_source(ours.pop(2)) if 2 in ours else None

    async def _connect_source(self, fd: int) -> asyncio.StreamReader:
        reader = _Reader(self._session.output.limit_bytes)
        loop = asyncio.get_running_loop()
        source, _ = await loop.connect_read_pipe(lambda: _Protocol(reader), open(fd, "rb", 0))  # noqa: SIM115
        self._sources[fd] = (source, reader)
        return reader

    def _close_streams(self) -> None:
        self._session.streams.close()
        if self.stdin and (not self.stdin.is_closing() or self.stdin.transport.get_write_buffer_size()):
            self.stdin.transport.abort()
        for source, _ in self._sources.values():
            source.close()


@contextlib.contextmanager
def pipe_behind(process: AsyncSandboxedProcess, stream: asyncio.StreamReader) -> Iterator[int | None]:
    """Take over the pipe of one of a handle's streams, or give None if it has ended.

    The stream ends after what it holds already. Leave the block only once the command has ended.
    """
    source = next(source for source, reader in process._sources.values() if reader is stream)
    if source.is_closing():
        yield None
        return
    fd = os.dup(source.get_extra_info("pipe").fileno())
    source.close()
    try:
        yield fd
    finally:
        process._session.let_go_of_output([fd])
        os.close(fd)


class _Reader(asyncio.StreamReader):
    """Until the caller begins to read, the output is kept aside, so that the command never blocks on a full pipe."""

    def __init__(self, limit_bytes: int | None) -> None:
        # This limit bounds `readline`, and agents' lines of JSON outgrow asyncio's default of 64 KiB.
        super().__init__(limit=4 << 20)
        self._unread: Kept | None = Kept(limit_bytes)
        self._has_ended = False

    def feed_data(self, data: Iterable[SupportsIndex]) -> None:
        if self._unread:
            self._unread.add(bytes(data))
        else:
            super().feed_data(data)

    def feed_eof(self) -> None:
        self._has_ended = True
        if not (self._unread and self._unread.seen_bytes):
            super().feed_eof()

    def take_unread(self) -> Kept | None:
        unread = self._unread
        self._unread = None
        if self._has_ended:
            super().feed_eof()
        return unread

    async def read(self, n: int = -1) -> bytes:
        self._begin()
        return await super().read(n)

    async def readexactly(self, n: int) -> bytes:
        self._begin()
        return await super().readexactly(n)

    async def readuntil(self, separator: Any = b"\n") -> bytes:
        self._begin()
        return await super().readuntil(separator)

    def _begin(self) -> None:
        if self._unread and self._unread.seen_bytes:
            super().feed_data(self._unread.value())
        self.take_unread()


class _Writer(asyncio.StreamWriter):
    was_closed = False  # By the caller. `is_closing` is also true once the agent has stopped reading.

    def close(self) -> None:
        self.was_closed = True
        super().close()

    def write_eof(self) -> None:
        self.was_closed = True
        super().write_eof()


class _Protocol(asyncio.StreamReaderProtocol):
    def connection_lost(self, exc: Exception | None) -> None:
        """A terminal with no one left on it fails with EIO, where a pipe just ends."""
        super().connection_lost(None if isinstance(exc, OSError) and exc.errno == errno.EIO else exc)
