"""A keeper's life: wait for a request, serve it, and retire when idle."""

from __future__ import annotations

import os

from governor import _sweep as sweep
from governor import errors
from governor._keeper.link import Link
from governor._keeper.run import Run
from governor._kernel import calls, signals
from governor._limits.choice import remove_pool
from governor._state import journal, live
from governor._state.pools import Membership
from governor._values.names import KEEPER_NAME

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from governor._limits.base import Backend
    from governor._protocol.wire import Channel
    from governor._state.pools import Ceiling

_REST_AFTER_MS = 250
_RETIRE_AFTER_MS = 30_000


class Keeper:
    def __init__(self, name: str, channel: Channel, caller_ended_fd: int | None, backend: Backend | Exception) -> None:
        calls.become_subreaper(KEEPER_NAME)
        self._link = Link(channel, caller_ended_fd, signals.wakeup_fd(), live.Post(name))
        self._backend = backend
        self._journal = journal.Journal()
        self._is_spent = False
        self._pool: Membership | None = None

    def serve(self) -> int:
        """Returns the exit status. Any but 0 has the template clean up."""
        link, backend = self._link, self._backend
        try:
            link.tell(
                ("ready", None, "") if isinstance(backend, Exception) else ("ready", backend.name, backend.reason)
            )
            while not self._is_spent and (message := self._next_request()):
                try:
                    reply = self._hold(message[1]) if message[0] == "hold" else self._run(message[1])
                except errors.EXPECTED as error:
                    reply = ("error", errors.pack(error))
                link.tell(reply)
        except BaseException:
            from traceback import format_exc

            link.tell(("crashed", format_exc()))
            return 1
        link.post.close()
        return int(self._is_spent)

    def _next_request(self) -> tuple[Any, ...] | None:
        link = self._link
        timeout_ms = _REST_AFTER_MS
        while link.has_caller:
            while link.inbox:
                message = link.inbox.pop(0)
                if message[0] in ("run", "hold"):
                    return message
                if message[0] == "release" and self._pool:
                    return ("hold", None)
                if message[0] == "connect":  # for a run that has ended
                    os.close(link.channel.take_fds(1)[0])
            events = link.poller().poll(timeout_ms)
            for fd, _ in events:
                if connection := link.attend(fd):
                    connection.close()
            if not events and timeout_ms == _REST_AFTER_MS:
                timeout_ms = -1 if self._pool else _RETIRE_AFTER_MS
                if not isinstance(self._backend, Exception):
                    self._backend.rest()
            elif not events and not link.channel.backlog_bytes:
                break
        self._hold(None)
        return None

    def _hold(self, ceiling: Ceiling | None) -> tuple[Any, ...]:
        """Keep a pool up for the caller, or let go of it. If the caller dies, we still leave it properly."""
        if self._pool:
            self._pool.leave()
            self._pool = None
        if ceiling:
            self._pool = Membership.join(ceiling, remove_pool)
        return ("done",)

    def _run(self, request: dict[str, Any]) -> tuple[Any, ...]:
        fds = self._link.channel.take_fds(len(request["fd_numbers"]) + request["has_cwd_fd"])
        keepers = sweep.sweep() if request["sweep"] else None
        run = Run(request, self._link, self._journal)
        self._is_spent = isinstance(self._backend, Exception)
        try:
            return ("result", run.carry_out(self._backend, fds), keepers)
        finally:
            for fd in fds:  # those that the run has not closed itself
                os.close(fd)
            self._is_spent |= bool(run.evidence.survivors)  # they must not be taken for the next run's
