"""A handle on a long-lived agent."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import queue
import subprocess
import threading
import time
from collections.abc import Iterable
from typing import IO, Any, Self

from governor._client.arguments import Argv, Env, Path
from governor._client.box_arguments import Arguments
from governor._client.events import Event, OnEvent
from governor._client.handle import Handle, guarded, seconds_to_wait
from governor._client.handle_streams import Sink, Source, take_buffered
from governor._client.interrupts import Deferred, allowing
from governor._client.one_off import OneOffSession
from governor._client.pump import Pump, typed_in
from governor._client.session import Session
from governor._client.steps import drive
from governor._client.streams import PIPE, Stream, Streams
from governor._linux import green
from governor._linux.green import READABLE
from governor._named_pool import pool_request
from governor.policy import SandboxPolicy
from governor.pool import Pool
from governor.result import SandboxResult, Usage

_LEAKED_PIPE_LOOK_S = 0.2
_TERMINAL_LOOK_S = 0.1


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
        keep_changes: bool = True,
    ) -> None:
        arguments = Arguments(argv, policy, env, cwd, extra_env, agent, backend, keep_changes=keep_changes)
        streams = Streams(stdin, stdout, stderr, pass_fds, pty)
        self._start(OneOffSession(arguments, streams, pool_request(pool)), on_event)

    def _start(self, session: Session, on_event: OnEvent | None) -> None:
        self._adopt(session, on_event)
        self._owner_pid = os.getpid()
        self._waiters: list[threading.Lock] = []
        self._events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self._dispatcher = threading.Thread(target=self._dispatch, name="governor-events", daemon=True)
        self._listener = threading.Thread(target=self._listen, name="governor-run", daemon=True)
        self._pump: Pump | None = None
        self._streams_lock = threading.RLock()
        self._sources: dict[int, Source] = {}
        self.stdin: IO[bytes] | None = None
        self.stdout: IO[bytes] | None = None
        self.stderr: IO[bytes] | None = None
        session.on_event = self._events.put if on_event else None
        try:
            with Deferred():
                drive(session.launch())
                self._take_streams(session.streams.ours)
                if on_event:
                    self._dispatcher.start()
                self._listener.start()
        except BaseException:
            if self._listener.ident:
                self.kill()
                self._listener.join()
            else:
                drive(session.abandon())
                session.close()
                self._events.put(None)
            session.streams.close()
            self._close_streams()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        try:
            if os.getpid() != self._owner_pid:
                return  # This is a fork of the caller, and the run is its parent's.
            with Deferred():
                self.terminate()
                self._await_end(None)
                self._listener.join()
                if self._pump:  # A communicate() timed out, and may be called again for the rest.
                    self._pump_for(memoryview(b"")).drain()
                self._close_streams()
        except BaseException:  # Ctrl-C skips the grace.
            if os.getpid() == self._owner_pid:
                self.kill()
                self._close_streams()
            raise
        if self._on_event and threading.current_thread() is not self._dispatcher:
            self._dispatcher.join()

    def wait(self, timeout: float | str | None = None) -> SandboxResult:
        """Raises subprocess.TimeoutExpired, and leaves the run alone, if time is up first."""
        self._check_owner()
        timeout = seconds_to_wait(timeout)
        if not self._await_end(timeout):
            raise subprocess.TimeoutExpired(self._argv, timeout or 0)
        return self._ended_result()

    def communicate(self, input: bytes | str | None = None, timeout: float | str | None = None) -> SandboxResult:
        """Send the input, close stdin, and capture the output until the end. After a timeout it may be called again."""
        self._check_owner()
        timeout = seconds_to_wait(timeout)
        deadline = None if timeout is None else time.monotonic() + timeout
        with Deferred():
            try:
                data = drive(self._input_for(input, 0 in self._open_streams()))
                with self._streams_lock:
                    pump = self._pump_for(data)
                if not self._pump_until_end(pump, deadline):
                    raise subprocess.TimeoutExpired(self._argv, timeout or 0)
                pump.drain()
            finally:
                self._restore_blocking()
            self._close_streams()
        return self._result_with_output()

    def pause(self) -> None:
        """Freeze the tree. The wall clock stands still meanwhile."""
        drive(self._session.ask("pause"))

    def resume(self) -> None:
        drive(self._session.ask("resume"))

    def update(self, **fields: Any) -> None:
        """Change limits, budgets, `allow_hosts` or `host_ports`. If any can't be changed, it raises and none is."""
        drive(self._session.update(fields))

    def usage(self) -> Usage:
        """The figures so far."""
        return drive(self._session.live_usage()) or self.wait().usage

    def _check_owner(self) -> None:
        if os.getpid() != self._owner_pid:
            raise ChildProcessError(errno.ECHILD, "Only the process that started a run can wait for it, not its fork")

    def _take_streams(self, ours: dict[int, int]) -> None:
        self.stdin = io.BufferedWriter(Sink(ours.pop(0), "w")) if 0 in ours else None
        self.stdout = self._reader(1, ours) if 1 in ours else None
        self.stderr = self._reader(2, ours) if 2 in ours else None

    def _reader(self, number: int, ours: dict[int, int]) -> IO[bytes]:
        self._sources[number] = Source(ours[number], self._session, self._streams_lock)
        del ours[number]
        return io.BufferedReader(self._sources[number])

    def _await_end(self, timeout_s: float | None) -> bool:
        """Not with an Event, since Ctrl-C at the wrong moment leaves one locked, and the listener could not set it."""
        woken = threading.Lock()
        woken.acquire()
        self._waiters.append(woken)
        try:
            return self._has_ended or allowing(woken.acquire, True, -1 if timeout_s is None else max(timeout_s, 0))
        finally:
            self._waiters.remove(woken)

    def _pump_until_end(self, pump: Pump, deadline: float | None) -> bool:
        """False if time is up first."""
        poller = green.new_poller()
        for fd in pump.numbers:
            poller.register(fd, pump.wish(fd))
        for source in self._sources.values():
            if not source.closed and source.ended_fd >= 0:
                poller.register(source.ended_fd, READABLE)
        while pump.numbers and not self._has_ended and not self._session.has_background:
            left_s = _LEAKED_PIPE_LOOK_S if deadline is None else deadline - time.monotonic()
            if left_s < 0:
                return False
            for fd, _ in allowing(poller.poll, min(left_s, _LEAKED_PIPE_LOOK_S) * 1000):
                with self._streams_lock:
                    number = pump.numbers.get(fd)
                    if number is not None and pump.step(fd):
                        poller.unregister(fd)
                        if number == 0:
                            _close(self.stdin)
        return self._await_end(None if deadline is None else deadline - time.monotonic())

    def _restore_blocking(self) -> None:
        """The caller may go back to readline. But a terminal that the keeper now reads too must never block."""
        with self._streams_lock:
            if not self._session.has_background:
                for stream in self._open_streams().values():
                    os.set_blocking(stream.fileno(), True)

    def _listen(self) -> None:
        session = self._session
        try:
            try:
                self._keep_unread_output()
                drive(session.until_over())
            finally:
                session.close()
            if session.has_background:
                for source in self._sources.values():
                    source.end()
        finally:
            self._events.put(None)
            self._has_ended = True
            for woken in self._waiters.copy():
                woken.release()

    def _keep_unread_output(self) -> None:
        """Serve the streams that the caller has yet to read, until there is none or the run is over."""
        session = self._session
        resting: set[Source] = set()
        while not session.is_over:
            with contextlib.ExitStack() as copies:
                with self._streams_lock:
                    unread = [one for one in self._sources.values() if one.unread and not (one.is_at_end or one.closed)]
                    # The caller may begin to read meanwhile, and eventlet allows one waiter for each descriptor.
                    watched = {_copy_of(source.fd, copies): source for source in unread if source not in resting}
                if not unread:
                    return
                poller = green.new_poller()
                for fd in (session.channel.fd, *watched):
                    poller.register(fd, READABLE)
                ready = poller.poll(_TERMINAL_LOOK_S * 1000 if resting else None)
            resting = set()
            for fd, _ in ready:
                if fd not in watched:
                    session.hear()
                elif not watched[fd].keep_unread():
                    resting.add(watched[fd])

    def _dispatch(self) -> None:
        assert self._on_event
        on_event = guarded(self._on_event)
        for event in iter(self._events.get, None):
            on_event(event)

    def _open_streams(self) -> dict[int, IO[bytes]]:
        streams = enumerate((self.stdin, self.stdout, self.stderr))
        return {number: stream for number, stream in streams if stream and not stream.closed}

    def _close_streams(self) -> None:
        stdin = self._open_streams().get(0)
        if stdin:
            os.set_blocking(stdin.fileno(), False)  # Closing flushes the stream, and nobody may be reading it.
        for stream in self._open_streams().values():
            _close(stream)

    def _pump_for(self, data: memoryview) -> Pump:
        """A pump over the streams that are open now, with whatever input an earlier one left unsent."""
        streams = self._open_streams()
        if self._pump:
            data = self._pump.unsent
        elif 0 in streams:
            buffered = take_buffered(streams[0])
            if buffered:
                data = memoryview(buffered + data)
            data = typed_in(data) if self._session.streams.is_terminal else data
        for number, source in self._sources.items():
            unread = None if source.closed else source.take_unread()
            if unread:
                self._session.output.adopt(number, unread)
        self._pump = Pump({number: stream.fileno() for number, stream in streams.items()}, data, self._session.output)
        for number, stream in streams.items():
            if isinstance(stream, io.BufferedReader):
                buffered = stream.read(len(stream.peek()))  # An earlier readline may have left this in the buffer.
                if buffered:
                    self._session.output.add(number, buffered)
        return self._pump


def _copy_of(fd: int, copies: contextlib.ExitStack) -> int:
    """The descriptor itself, except among green threads."""
    return copies.enter_context(io.FileIO(os.dup(fd))).fileno() if green.is_green() else fd


def _close(stream: IO[bytes] | None) -> None:
    try:
        if stream:
            stream.close()
    except OSError:
        pass  # The buffer held input that the agent will never read.
