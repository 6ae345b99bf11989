"""One command as its caller sees it, from the request to the result. `one_off` and `member` each say where it runs."""

from __future__ import annotations

import _thread
import os
from collections.abc import Callable, Coroutine, Mapping, Sequence
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from governor._client.hints import hints_for
from governor._client.interrupts import calling_back
from governor._client.output import OnOutput, Output
from governor._client.pump import Pump
from governor._client.secrets import Masker
from governor._client.steps import Call, Steps
from governor._client.streams import Streams
from governor._client.talking import replies_on
from governor._client.updates import checked_update
from governor._linux.green import READABLE
from governor._protocol import messages
from governor._protocol.connection import Connection, Message
from governor._protocol.specs import StreamSpec
from governor._text.warnings import warn_of
from governor.errors import SandboxPolicyError

if TYPE_CHECKING:  # Dataclasses are slow to import, and the `governor` command needs only a session's `report`.
    from governor._client.events import OnEvent
    from governor.result import SandboxResult, Usage


class Session:
    may_leave_background = False

    def __init__(
        self, run_id: str, argv: list[bytes], streams: Streams, output_bytes: int | None, masker: Masker
    ) -> None:
        self.masker = masker
        self.run_id = run_id
        self.argv = argv
        self.streams = streams
        self.output = Output(output_bytes, self._tell_of_output)
        self.on_event: OnEvent | None = None
        self.on_waiting: Callable[[], object] = lambda: None  # This is called if the command's sandbox is paused.
        self.started: messages.Started | None = None
        self.is_over = False  # The keeper has no more to say.
        self.has_background = False
        self.is_suspended = False  # The command has stopped itself. Whoever lets it go on clears this.
        self._channel: Connection | None = None  # Ours from when the request is sent until `close`.
        self._lock = _thread.RLock()
        self._captures = False
        self._pump: Pump | None = None
        self._finished: messages.Finished | None = None
        self._report: dict[str, Any] | None = None
        self._error: Exception | None = None
        self._is_abandoned = False
        self._has_said_more = False  # Whether anything has followed the request.
        self._unread: list[Message] = []  # Kept here, so that an interrupt inside `on_event` loses none.
        self._unshown: list[tuple[str, bytes]] = []  # This output has yet to be handed to `on_output`.

    @property
    def channel(self) -> Connection:
        assert self._channel
        return self._channel

    def run_to_end(self, data: memoryview, on_output: OnOutput | None = None) -> Steps[SandboxResult]:
        """Launch it, feed it, capture its output, and give its result. Whatever goes wrong here ends it first."""
        self._captures = True
        if on_output:
            self.output.on_output = lambda stream, chunk: self._unshown.append((stream, chunk))
        try:
            data = yield from self.masker.data(data, "stdin")
            yield from self._request()
            yield from self._pump_until_over(data, on_output)
        except GeneratorExit:
            raise
        except BaseException:
            yield from self.abandon()
            raise
        finally:
            try:
                self.close()
                self.let_go_of_output([fd for number, fd in self.streams.ours.items() if number])
            except BaseException:  # After a second Ctrl-C, a pool's slot must not stay taken.
                self.close()
                raise
            finally:
                self.streams.close()
        return self.result()

    def launch(self) -> Steps[None]:
        """For a handle. Raises, with nothing left open, if the program never started."""
        try:
            yield from self._request()
            while self.started is None and not self.is_over:
                self._take((yield from replies_on(self.channel)))
            if self.started is None:  # The keeper may have died with the request unread.
                yield from self.until_over()
            if self._error:
                raise self._error
        except BaseException as error:
            try:
                if not isinstance(error, GeneratorExit):
                    yield from self.abandon()
            finally:
                self.close()
                self.streams.close()
            raise

    def hear(self) -> None:
        self._take(self.channel.hear())

    def until_over(self) -> Steps[None]:
        while not self.is_over:
            self._take((yield from replies_on(self.channel)))
        if self._channel and self._report is None and self._error is None:
            self._report = yield Call(self._settle)

    def abandon(self) -> Steps[None]:
        """End the run, however far its launch has got, and wait until it is gone."""
        self._is_abandoned = True
        self._pump = None
        self.on_event = None
        if self._channel:
            self._take([])
            try:
                if not self.is_over:
                    self._channel.finish_sending()
            except OSError:
                return
            yield from self.until_over()

    def stop(self, has_grace: bool, who: str | None = None) -> None:
        self._tell(messages.Stop(run_id=self.run_id, who=who, has_grace=has_grace))

    def send_signal(self, number: int) -> None:
        self._tell(messages.Signal(self.run_id, number))

    def ask(self, action: messages.Action, argument: object = None) -> Steps[Any]:
        """A request with an answer, on a connection of its own so that any thread or task may make one."""
        connection, their_fd = Connection.pair()
        try:
            try:
                connection.tell_whole(messages.Control(action, self.run_id, argument))
                self._tell(messages.Connect(), (their_fd,))
            finally:
                os.close(their_fd)
            for reply in (yield from replies_on(connection)):
                if isinstance(reply, messages.Error):
                    raise reply.exception()
                if isinstance(reply, messages.Value):
                    return reply.value
            raise ProcessLookupError(3, f"Run {self.run_id} has ended")
        finally:
            connection.close()

    def update(self, changes: Mapping[str, Any]) -> Steps[None]:
        yield from self.ask("update", checked_update(changes))

    def live_usage(self) -> Steps[Usage | None]:
        """None if the run has ended."""
        from governor.result import Usage

        try:
            status = yield from self.ask("status")
        except ProcessLookupError:
            return None
        return Usage(**status["usage"])

    def close(self) -> None:
        """Give back what the run held. A keeper that is let go in mid-run kills the tree."""
        with self._lock:
            channel = self._channel
            self._channel = None
            is_sound = channel is not None and channel.is_open and self.is_over and not self._is_abandoned
            self.is_over = True
            self._release(channel, is_sound)
        self.streams.close_theirs()

    def let_go_of_output(self, fds: list[int]) -> None:
        """Call it before closing our ends of the output."""

    def result(self, relayed: bytes = b"") -> SandboxResult:
        from governor.result import result_from

        return result_from(self.report(relayed), self.output.streams[1].value(), self.output.streams[2].value())

    def report(self, relayed: bytes = b"") -> dict[str, Any]:
        """The result as plain data. `relayed` is the end of the output, for a caller that has carried the streams."""
        if self._error:
            raise self._error
        assert self._report is not None
        out = self.output.streams[1]
        err = self.output.streams[2]
        report = self._report
        if out.dropped_bytes or err.dropped_bytes:  # What was cut after the verdict changes only these.
            report = report | {"stdout_dropped": out.dropped_bytes, "stderr_dropped": err.dropped_bytes}
        if self._finished and (out.seen_bytes or err.seen_bytes or relayed):
            hints = hints_for(self._finished, relayed or self.output.tail())
            report = report | {"message": " ".join((report["message"], *hints))}
        return report

    def _request(self) -> Steps[None]:
        """Send the request, and set `_channel`."""
        raise NotImplementedError

    def _settle(self) -> dict[str, Any]:
        """The keeper died with our request. See that the run is gone, which can block, and give its report."""
        raise NotImplementedError

    def _release(self, channel: Connection | None, is_sound: bool) -> None:
        raise NotImplementedError

    def _note(self, message: Message) -> None:
        """For what only one kind of session has to know."""

    def _open_streams(self) -> tuple[StreamSpec, list[int]]:
        streams = self.streams
        streams.open()
        has_output_pipe = any(streams.ours)
        captures = self._captures and has_output_pipe
        spec = StreamSpec(
            numbers=list(streams.theirs),
            file_numbers=streams.file_numbers,
            terminal_number=streams.terminal_fd,
            has_output_pipe=has_output_pipe,
            captures=captures,
            is_near_limit=captures and self.output.is_near,
            has_job_control=streams.has_job_control,
        )
        return spec, list(streams.theirs.values())

    def _pump_until_over(self, data: memoryview, on_output: OnOutput | None) -> Steps[None]:
        ours = self.streams.ours
        channel_fd = self.channel.fd
        pump = Pump(ours, data, self.output)
        self._pump = pump
        if self._unread:
            self._take([])
        wishes = {fd: pump.wish(fd) for fd in pump.numbers} | {channel_fd: READABLE}
        while not self.is_over:
            ready = yield wishes
            for fd in ready:
                number = pump.numbers.get(fd)
                if fd == channel_fd:
                    self.hear()
                elif number is not None and pump.step(fd):
                    del wishes[fd]
                    os.close(ours.pop(number))
            if on_output:
                yield from self._show_output(on_output)
        pump.drain()
        yield from self.until_over()
        if on_output:
            yield from self._show_output(on_output)

    def _show_output(self, on_output: OnOutput) -> Steps[None]:
        while self._unshown:
            stream, chunk = self._unshown.pop(0)
            outcome = calling_back(on_output, stream, chunk)
            if isinstance(outcome, CoroutineType):
                yield _awaiting(outcome)

    def _tell(self, message: Message, fds: Sequence[int] = ()) -> None:
        """Does nothing once the run is over."""
        with self._lock:
            try:
                if self._channel and not self.is_over:
                    self._channel.tell_whole(message, fds)
                    self._has_said_more = True
            except OSError:
                pass  # The keeper has died, which the reader will find.

    def _tell_of_output(self, dropped: tuple[int, int], is_final: bool) -> None:
        self._tell(messages.OutputSeen(self.run_id, dropped, is_final))

    def _tell_of_event(self, reply: Message, on_event: OnEvent) -> None:
        from governor._client.events import event_in

        event = event_in(reply, self.run_id)
        if event:
            on_event(event)

    def _take(self, replies: list[Message]) -> None:
        self._unread += replies
        while self._unread:
            if isinstance(self._unread[0], messages.Ended) and not (self._pump or self._is_abandoned):
                return  # It came with the first reply, and the answer has to wait for the output to be read.
            reply = self._unread.pop(0)
            self._note(reply)
            if isinstance(reply, messages.Finished):
                self._finished = reply
                self._report = reply.report
                self.has_background = reply.has_background
                self.is_over = True
                if reply.history_failure:
                    warn_of({"history": reply.history_failure})
            elif isinstance(reply, messages.Started):
                self.started = reply
                if reply.unenforced or reply.fallback:
                    warn_of(reply.unenforced, reply.fallback)
            elif isinstance(reply, messages.Error):
                self._error = reply.exception()
                self.is_over = True
            elif isinstance(reply, messages.Ended):
                if self._pump:
                    self._pump.drain()
                self._tell_of_output(self.output.dropped, is_final=True)
            elif isinstance(reply, messages.Suspended):
                self.is_suspended = True
            elif isinstance(reply, messages.Waiting):
                self.on_waiting()
            elif isinstance(reply, messages.Crashed):
                warn_of_crash(reply)
            elif self.on_event:
                self._tell_of_event(reply, self.on_event)
        if not self.channel.is_open:
            self.is_over = True


def _awaiting(coroutine: Coroutine[Any, Any, object]) -> Call:
    def refuse() -> None:
        coroutine.close()
        raise SandboxPolicyError("on_output is a coroutine function, which only the async calls can await.")

    return Call(refuse, lambda: coroutine)


def warn_of_crash(crash: messages.Crashed) -> None:
    warn_of({"crash": f"A keeper crashed, which is a bug in Governor:\n{crash.trace}"})
