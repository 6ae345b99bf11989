"""A handle on a long-lived agent."""

from __future__ import annotations

import errno
import io
import os
import queue
import select
import subprocess
import threading
import time
from collections.abc import Iterable
from typing import IO, Any, Self

from governor._client import green
from governor._client.arguments import Arguments, Argv, Env, Path
from governor._client.handle import Handle, guarded
from governor._client.one_off import OneOffSession
from governor._client.pump import Pump, typed_in
from governor._client.session import Event, OnEvent, Session
from governor._client.steps import READABLE, WRITABLE, drive
from governor._client.streams import PIPE, Stream, Streams
from governor._named_pool import pool_named
from governor._protocol.messages import Pause, Resume
from governor.policy import SandboxPolicy
from governor.pool import Pool
from governor.result import SandboxResult, Usage

_LEAKED_PIPE_LOOK_S = 0.2


class SandboxedProcess(Handle):
    """A run that starts at once, like `subprocess.Popen`. Leaving its `with` block ends the tree.

    With `pty=True`, `stdin` and `stdout` are the terminal's other side. `on_event` is called on a thread of its own.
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
    ) -> None:
        arguments = Arguments(argv, policy, env, cwd, extra_env, agent, backend)
        streams = Streams(stdin, stdout, stderr, pass_fds, pty)
        self._start(OneOffSession(arguments, streams, pool_named(pool)), on_event)

    def _start(self, session: Session, on_event: OnEvent | None) -> None:
        self._adopt(session, on_event)
        self._owner_pid = os.getpid()
        self._ended = threading.Event()
        self._events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self._dispatcher = threading.Thread(target=self._dispatch, name="governor-events", daemon=True)
        self._pump: Pump | None = None
        session.on_event = self._events.put if on_event else None
        drive(session.launch())
        try:
            if on_event:
                self._dispatcher.start()
            self._listener = threading.Thread(target=self._listen, name="governor-run", daemon=True)
            self._listener.start()
        except BaseException:
            drive(session.abandon())
            session.close()
            session.streams.close()
            self._events.put(None)
            raise
        ours, session.streams.ours = session.streams.ours, {}
        self.stdin: IO[bytes] | None = io.BufferedWriter(_Sink(ours[0], "w")) if 0 in ours else None
        self.stdout: IO[bytes] | None = io.BufferedReader(_Source(ours[1], session)) if 1 in ours else None
        self.stderr: IO[bytes] | None = io.BufferedReader(_Source(ours[2], session)) if 2 in ours else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if os.getpid() != self._owner_pid:
            return  # a fork of the caller: the run is its parent's
        try:
            self.terminate()
            self._listener.join()
            if self._pump:  # a communicate() timed out, and may be called again for the rest
                self._pump_for(memoryview(b"")).drain()
        except BaseException:  # a second Ctrl-C
            self.kill()
            raise
        finally:
            self._close_streams()
        if self._on_event and threading.current_thread() is not self._dispatcher:
            self._dispatcher.join()

    def wait(self, timeout: float | None = None) -> SandboxResult:
        """Raises subprocess.TimeoutExpired, and leaves the run alone, if time is up first."""
        self._check_owner()
        if not self._ended.wait(timeout):
            raise subprocess.TimeoutExpired(self._argv, timeout or 0)
        return self._ended_result()

    def communicate(self, input: bytes | str | None = None, timeout: float | None = None) -> SandboxResult:
        """Send the input, close stdin, and capture the output until the end. After a timeout it may be called again."""
        self._check_owner()
        deadline = None if timeout is None else time.monotonic() + timeout
        pump = self._pump_for(self._input_for(input, 0 in self._open_streams()))
        poller = green.new_poller()
        for fd in pump.numbers:
            poller.register(fd, pump.wish(fd))
        try:
            while pump.numbers and not self._has_ended:
                left_s = _LEAKED_PIPE_LOOK_S if deadline is None else deadline - time.monotonic()
                if left_s < 0:
                    raise subprocess.TimeoutExpired(self._argv, timeout or 0)
                for fd, _ in poller.poll(min(left_s, _LEAKED_PIPE_LOOK_S) * 1000):
                    is_input = not pump.numbers[fd]
                    if pump.step(fd):
                        poller.unregister(fd)
                        if is_input:
                            _close(self.stdin)
            if not self._ended.wait(None if deadline is None else max(0, deadline - time.monotonic())):
                raise subprocess.TimeoutExpired(self._argv, timeout or 0)
            pump.drain()
        finally:
            for stream in self._open_streams().values():  # the caller may go back to readline
                os.set_blocking(stream.fileno(), True)
        self._close_streams()
        return self._result_with_output()

    def pause(self) -> None:
        """Freeze the tree. The wall clock stands still meanwhile."""
        drive(self._session.ask(Pause))

    def resume(self) -> None:
        drive(self._session.ask(Resume))

    def update(self, **limits: float | str | None) -> None:
        """Change limits and budgets, by their policy names. If any can't be changed, it raises and none is."""
        drive(self._session.update(limits))

    def usage(self) -> Usage:
        """The figures so far."""
        return drive(self._session.live_usage()) or self.wait().usage

    def _check_owner(self) -> None:
        if os.getpid() != self._owner_pid:
            raise ChildProcessError(errno.ECHILD, "Only the process that started a run can wait for it, not its fork")

    def _listen(self) -> None:
        session = self._session
        try:
            drive(session.until_over())
        finally:
            session.close()
            self._events.put(None)
            self._has_ended = True
            self._ended.set()

    def _dispatch(self) -> None:
        assert self._on_event
        on_event = guarded(self._on_event)
        while (event := self._events.get()) is not None:
            on_event(event)

    def _open_streams(self) -> dict[int, IO[bytes]]:
        streams = enumerate((self.stdin, self.stdout, self.stderr))
        return {number: stream for number, stream in streams if stream and not stream.closed}

    def _close_streams(self) -> None:
        if stdin := self._open_streams().get(0):
            os.set_blocking(stdin.fileno(), False)  # closing flushes, and nobody may be reading
        for stream in self._open_streams().values():
            _close(stream)

    def _pump_for(self, data: memoryview) -> Pump:
        """A pump over the streams that are open now, with whatever input an earlier one left unsent."""
        streams = self._open_streams()
        if self._pump:
            data = self._pump.unsent
        elif 0 in streams:
            if buffered := _take_buffered(streams[0]):
                data = memoryview(buffered + data)
            data = typed_in(data) if self._session.streams.is_terminal else data
        self._pump = Pump({number: stream.fileno() for number, stream in streams.items()}, data, self._session.output)
        for number, stream in streams.items():
            # What an earlier readline left in the buffer.
            if isinstance(stream, io.BufferedReader) and (buffered := stream.read(len(stream.peek()))):
                self._session.output.add(number, buffered)
        return self._pump


class _Sink(io.FileIO):
    diverted: bytearray | None = None

    def write(self, data: Any) -> int:
        if self.diverted is None:
            if green.is_green() and os.get_blocking(self.fileno()):
                green.wait_for(self.fileno(), WRITABLE)
                data = memoryview(data)[: select.PIPE_BUF]  # A pipe that is writable takes this much without blocking.
            return super().write(data)
        self.diverted += data
        return len(data)


def _take_buffered(stream: IO[bytes]) -> bytes:
    """What a flush would send. That could block, past a timeout or for good, if the agent waits for us to read."""
    sink = getattr(stream, "raw", None)
    if not isinstance(sink, _Sink):  # the caller has put a stream of its own there
        stream.flush()
        return b""
    sink.diverted = bytearray()
    try:
        stream.flush()
        return bytes(sink.diverted)
    finally:
        sink.diverted = None


class _Source(io.FileIO):
    """A terminal with no one left on it fails with EIO, where a pipe just ends."""

    def __init__(self, fd: int, session: Session) -> None:
        super().__init__(fd)
        self._session = session

    def close(self) -> None:
        if not self.closed:
            self._session.let_go_of_output([self.fileno()])
        super().close()

    def readinto(self, buffer: Any) -> int | None:
        if green.is_green() and os.get_blocking(self.fileno()):
            green.wait_for(self.fileno(), READABLE)
        try:
            return super().readinto(buffer)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            return 0

    read = io.RawIOBase.read  # type: ignore[assignment]
    readall = io.RawIOBase.readall


def _close(stream: IO[bytes] | None) -> None:
    try:
        if stream:
            stream.close()
    except OSError:
        pass  # input that the agent will never read
