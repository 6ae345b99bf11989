"""A keeper's life: wait for a request, serve it, and retire when idle."""

from __future__ import annotations

import os
import time

from governor import _sweep as sweep
from governor import errors
from governor._keeper.box.lasting import LastingBox
from governor._keeper.box.one_off import OneOffBox
from governor._keeper.processes.site import Site
from governor._limits.base import Backend
from governor._limits.choice import remove_pool
from governor._linux import children
from governor._linux.waiting import NEVER, Steps
from governor._policy.limits import Ceiling
from governor._pool.membership import Membership
from governor._protocol.connection import Message
from governor._protocol.messages import VERSION, Crashed, Error, Hold, Open, Ready, Run, Value
from governor._text.names import KEEPER_NAME

_REST_AFTER_S = 0.25
_RETIRE_AFTER_S = 30


class Keeper:
    def __init__(self, site: Site, backend: Backend | Exception) -> None:
        children.adopt_orphans(KEEPER_NAME)
        self._site = site
        self._backend = backend
        self._is_spent = False
        self._pool: Membership | None = None

    def serve(self) -> int:
        """Returns the exit status. Any but 0 has the template clean up."""
        site = self._site
        backend = self._backend
        caller = site.peers.caller
        try:
            name, reason = (None, "") if isinstance(backend, Exception) else (backend.name, backend.reason)
            caller.tell(Ready(version=VERSION, backend=name, reason=reason))
            while not self._is_spent:
                request = site.loop.run(self._next_request())
                if not request:
                    break
                try:
                    caller.tell(self._hold(request.pool) if isinstance(request, Hold) else self._host(request))
                except errors.EXPECTED as error:
                    caller.tell(Error.of(error))
                if name is None and not isinstance(request, Hold):  # The next keeper may find a backend.
                    self._is_spent = True
            self._hold(None)
        except BaseException:
            from traceback import format_exc

            caller.tell(Crashed(format_exc()))
            return 1
        site.entry.close()
        return int(self._is_spent)

    def _next_request(self) -> Steps[Run | Open | Hold | None]:
        peers = self._site.peers
        idle_since = time.monotonic()
        rest_at = idle_since + _REST_AFTER_S
        retire_at = NEVER if self._pool else idle_since + _RETIRE_AFTER_S
        while peers.caller.is_there:
            for peer, message in iter(peers.take, None):
                if peer is peers.caller and isinstance(message, (Run, Open, Hold)):
                    return message
            if peers.others:  # They came for a box that has ended.
                peers.close_others()
            now = time.monotonic()
            if now >= rest_at:
                rest_at = NEVER
                if not isinstance(self._backend, Exception):
                    self._backend.rest()
            if not self._site.door.is_open and not self._pool:  # The next template's keeper can have a proxy.
                retire_at = now
            if now >= retire_at and not peers.caller.connection.backlog_bytes:
                break
            yield min(rest_at, retire_at if now < retire_at else NEVER)
        return None

    def _hold(self, ceiling: Ceiling | None) -> Value:
        """Keep a pool up for the caller, or let go of it. If the caller dies, we still leave it properly."""
        if self._pool:
            self._pool.leave()
            self._pool = None
        if ceiling:
            self._pool = Membership.join(ceiling, remove_pool)
        return Value()

    def _host(self, request: Run | Open) -> Message:
        """Serve a box from start to finish, and return the last word on it."""
        fds: list[int] = []
        box: OneOffBox | LastingBox
        if isinstance(request, Open) or request.box.policy.new_session:
            _leave_callers_session()
        keepers_swept = sweep.sweep() if request.should_sweep else None
        if isinstance(request, Run):
            count = len(request.command.streams.numbers) + request.has_folder_fd
            fds = self._site.peers.caller.connection.take_fds(count)
            box = OneOffBox(request, self._site, fds, keepers_swept)
        else:
            box = LastingBox(request.box, self._site)
        try:
            return box.carry_out(self._backend)
        finally:
            for fd in fds:  # The box has taken out those that it closed itself.
                os.close(fd)
            if box.facilities.has_survivors:  # They must not be taken for the next box's.
                self._is_spent = True


def _leave_callers_session() -> None:
    """Take a session of our own, for good.

    A kernel with autogroups shares the CPU among sessions first. In their caller's session, all keepers together would
    get as much as a single busy command, and so could not stop a crowd of those in time.
    """
    if os.getsid(0) != os.getpid():
        os.setsid()
