"""One run as its caller sees it, from the request to the result. It never blocks, but in `settle`."""

from __future__ import annotations

import _socket
import _thread
import os
import time

from governor import errors
from governor._client.exchange import Exchange, replies_on
from governor._client.output import Output
from governor._client.warnings import warn_of
from governor._kernel import files
from governor._protocol.wire import Channel
from governor._values.limits import checked_changes, in_force
from governor.result import BudgetWarning, LimitHit, Usage, result_from

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from governor._client.admission import Ticket
    from governor._client.arguments import Arguments
    from governor._client.exchange import Steps
    from governor._client.keepers import Keeper
    from governor._client.streams import Streams
    from governor._protocol.wire import Message
    from governor._values.limits import Limits
    from governor.pool import Pool
    from governor.result import SandboxResult


class Session:
    def __init__(self, arguments: Arguments, streams: Streams, pool: Pool | None) -> None:
        self._arguments = arguments
        self._policy = arguments.policy
        self.streams = streams
        self._bwrap = None
        if self._policy.use_bubblewrap:
            from governor._isolation.bubblewrap.diagnosis import find_bwrap

            self._bwrap = find_bwrap()
        self._pool = pool
        self.ticket: Ticket | None = pool._ticket(self._policy.memory_bytes, self._policy.nproc) if pool else None
        self.run_id = os.urandom(8).hex()
        self.output = Output(self._policy.output_bytes, self.tell)
        self.on_event: Callable[[LimitHit | BudgetWarning], object] | None = None
        self.facts: dict[str, Any] = {"pid": None, "unit": None, "cgroup": None}
        self.is_over = False  # the keeper has no more to say
        self._exchange = Exchange(arguments.backend)
        self._lock = _thread.RLock()
        self._captures = False
        self._cwd_fd: int | None = None
        self._started_at = 0.0
        self._report: dict[str, Any] | None = None
        self._error: Exception | None = None
        self._is_abandoned = False

    @property
    def channel(self) -> Channel:
        assert self._exchange.keeper
        return self._exchange.keeper.channel

    @property
    def is_lost(self) -> bool:
        """The keeper died with our request, so `settle` is due."""
        had_request = bool(self._exchange.keeper and self._started_at)
        return had_request and self.is_over and self._report is None and self._error is None

    def launch(self, captures: bool) -> Steps[None]:
        """Raises if the agent never started. `captures` says that we read its output from the first."""
        self._captures = captures
        self._take(*(yield from self._exchange.begin(self._compose, self._close_theirs)))
        while self.facts["pid"] is None and not self.is_over:
            self._take(*(yield from replies_on(self.channel)))
        if self._error:
            raise self._error

    def hear(self, wait: bool = False) -> None:
        self._take(*self.channel.receive(wait))

    def until_over(self) -> Steps[None]:
        while not self.is_over:
            self._take(*(yield from replies_on(self.channel)))

    def tell(self, verb: str, argument: object = None, fds: tuple[int, ...] = ()) -> None:
        """Does nothing once the run is over."""
        with self._lock:
            try:
                if self._exchange.keeper and not self.is_over:
                    self.channel.send((verb, self.run_id, argument), fds)
            except OSError:
                pass  # the keeper has died, which the reader will find

    def ask(self, verb: str, argument: object = None) -> Steps[Any]:
        """A request with an answer, on a connection of its own so that any thread or task may make one."""
        connection, their_fd = Channel.pair()
        try:
            try:
                connection.send((verb, self.run_id, argument))
                self.tell("connect", fds=(their_fd,))
            finally:
                os.close(their_fd)
            for kind, value in (yield from replies_on(connection)):
                if kind == "error":
                    raise errors.unpack(value)
                return value
            raise ProcessLookupError(3, f"Run {self.run_id} has ended")
        finally:
            connection.close()

    def update(self, changes: Limits) -> Steps[None]:
        changes = checked_changes(changes)
        policy = self._policy.replace(**changes)
        need = self._pool and self._pool._need(policy.memory_bytes, policy.nproc)
        yield from self.ask("update", changes)
        self._policy = policy
        if self.ticket and need:
            self.ticket.resize(need)

    def live_usage(self) -> Steps[Usage | None]:
        """None if the run has ended."""
        try:
            return Usage(**(yield from self.ask("status"))["usage"])
        except ProcessLookupError:
            return None

    def abandon(self) -> Steps[None]:
        """End the run, however far its launch has got, and wait until it is gone."""
        self._is_abandoned = True
        keeper = self._exchange.keeper
        if keeper and keeper.is_ready and not self.is_over:
            try:
                keeper.channel.socket.shutdown(_socket.SHUT_WR)  # to a keeper, the same as its caller's death
            except OSError:
                return
            yield from self.until_over()

    def settle(self) -> None:
        """For a lost run: the template has cleaned up already, unless it died too. This can block."""
        from governor import _sweep as sweep

        keeper = self._exchange.keeper
        assert keeper
        description = self.facts | {
            "run_id": self.run_id,
            "agent": self._arguments.agent,
            "backend": keeper.backend or self._arguments.backend,
            "limits": in_force(vars(self._policy)),
            "started_at": self._started_at,
        }
        sweep.sweep_after(keeper.name)
        sweep.end_run(description)
        self._report = sweep.lost_report(description)

    def close(self) -> None:
        """Give back the keeper and the place in the pool. A keeper that is let go in mid-run kills its tree."""
        with self._lock:
            self._exchange.close(reusable=self.is_over and self._is_keeper_sound())
            self.is_over = True
        self._close_theirs()
        if self.ticket:
            self.ticket.leave()

    def result(self) -> SandboxResult:
        if self._error:
            raise self._error
        assert self._report is not None
        report = self._report
        if any(self.output.dropped):
            from governor._verdict.judge import with_output_cut

            report = with_output_cut(report, self.output.dropped, vars(self._policy))
        return result_from(report, self.output.streams[1].value(), self.output.streams[2].value())

    def _is_keeper_sound(self) -> bool:
        return bool(self._exchange.keeper) and self.channel.is_open and not self._is_abandoned

    def _compose(self, keeper: Keeper) -> tuple[Message, list[int]]:
        import resource

        arguments, streams, folder = self._arguments, self.streams, self._arguments.folder
        self._close_theirs()
        streams.open()
        fds, has_output_pipe = list(streams.theirs.values()), any(streams.ours)
        request = {
            "run_id": self.run_id,
            "agent": arguments.agent,
            "backend": arguments.backend,
            "argv": arguments.argv,
            "env": arguments.env,
            "policy": vars(self._policy),
            "pool": self._pool and self._pool._ceiling,
            "fd_numbers": list(streams.theirs),
            "file_numbers": streams.file_numbers,
            "terminal_fd": streams.terminal_fd,
            "umask": _umask(),
            "nofile": resource.getrlimit(resource.RLIMIT_NOFILE),
            "caller_pid": os.getpid(),
            "process_group": os.getpgrp(),
            "wants_events": self.on_event is not None,
            "has_output_pipe": has_output_pipe,
            "captures": self._captures and has_output_pipe,
            "counts_output": self._captures and has_output_pipe and self.output.is_near,
            "sweep": keeper.template.should_sweep(),
        }
        if self._bwrap:
            request["bwrap"], request["home_is_given"] = self._bwrap, arguments.home_is_given
            request["folder"], request["callers_folder"] = folder and os.path.abspath(folder), _current_folder()
        else:
            self._cwd_fd = _open_folder(folder)
        if self._cwd_fd is not None:
            fds.append(self._cwd_fd)
        request["has_cwd_fd"] = self._cwd_fd is not None
        self._started_at = time.time()
        return ("run", request), fds

    def _close_theirs(self) -> None:
        self.streams.close_theirs()
        if self._cwd_fd is not None:
            os.close(self._cwd_fd)
            self._cwd_fd = None

    def _take(self, *messages: Message) -> None:
        for kind, *details in messages:
            if kind == "started":
                self.facts = details[0]
                if self.facts["unenforced"] or self.facts["fallback"]:
                    warn_of(self.facts["unenforced"], self.facts["fallback"])
            elif kind == "result":
                self._report, self.is_over = details[0], True
                if details[1] is not None and self._exchange.keeper:
                    self._exchange.keeper.template.note_sweep(details[1])
            elif kind == "error":
                self._error, self.is_over = errors.unpack(details[0]), True
            elif kind == "crashed":
                warn_of({"crash": f"A keeper crashed, which is a bug in Governor:\n{details[0]}"})
            elif self.on_event:
                self.on_event(LimitHit(*details) if kind == "hit" else BudgetWarning(*details))
        if not self.channel.is_open:
            self.is_over = True


def _umask() -> int:
    if line := (files.read("/proc/self/status") or b"").partition(b"\nUmask:")[2][:8].split():
        return int(line[0], 8)
    umask = os.umask(0o077)  # not safe beside other threads, so only where there is no other way to ask
    os.umask(umask)
    return umask


def _current_folder() -> str | None:
    try:
        return os.getcwd()
    except OSError:
        return None


def _open_folder(folder: str | None) -> int | None:
    """None if we may not enter our own current folder, as after `sudo -u`: the agent then starts in /."""
    flags = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY
    try:
        return os.open(os.path.join(folder or "", "."), flags)
    except PermissionError as error:
        if folder is None:
            return None
        error.filename = folder
        raise
