"""The answerer: a fork of the keeper that answers a box's questions about renames, and exits when they stop coming.

It has every capability over the box, but is outside its filter, its limits and its PID namespace. Its working folder is
the host's /proc, and its root is that of the process that it is answering, so it can import nothing. Work on a folder
can take long, so that is done by a further fork, a **mover**, while other renames go on.
"""

from __future__ import annotations

import contextlib
import errno
import os
import select
import signal
from functools import partial

from governor._isolation.listener import Listener, Question
from governor._isolation.renames.entries import entry_at
from governor._isolation.renames.links import answer_to_link
from governor._isolation.renames.moves import Move, may_need_work
from governor._isolation.renames.questions import AskedCall
from governor._isolation.renames.turn import RESTART, Turn
from governor._linux import calls, files, signals
from governor._text.names import ANSWERER_NAME

_IDLE_MS = 2000
_MOST_MOVERS = 16


class Answerer:
    """It exits when `keeper_fd` turns readable. A mover holds a lock on `lock_fd` while a folder may be half moved."""

    def __init__(self, listener: Listener, keeper_fd: int, lock_fd: int) -> None:
        self._listener = listener
        self._keeper_fd = keeper_fd
        self._lock_fd = lock_fd
        self._movers: dict[int, Question] = {}

    def serve(self, first: Question, owner_fd: int | None) -> None:
        """`owner_fd` is the user namespace that owns the view."""
        try:
            self._settle_in(owner_fd)
            self._answer(first)
        except BaseException:
            self._listener.answer(first)
            raise
        wakeup_fd = signals.wakeup_fd()
        poller = select.poll()
        for fd in (self._listener.fd, self._keeper_fd, wakeup_fd):
            poller.register(fd, select.POLLIN)
        while not self._listener.is_abandoned:
            ready = dict(poller.poll(_IDLE_MS))
            if wakeup_fd in ready or not ready:
                signals.drain(wakeup_fd)
                self._reap(os.WNOHANG)
            if self._keeper_fd in ready or not (ready or self._movers):
                break
            question = self._listener.receive()
            if question:
                self._answer(question)
        while self._movers:
            self._reap(0)

    def _settle_in(self, owner_fd: int | None) -> None:
        signal.set_wakeup_fd(-1)
        calls.become_subreaper(ANSWERER_NAME)
        # Root stays in the host's user namespace, where the owner of every file has an id.
        if owner_fd is not None and os.geteuid() != 0:
            calls.setns(owner_fd)
        files.close_all_above(2, keep=[self._listener.fd, self._keeper_fd, self._lock_fd])
        os.chdir("/proc")
        os.umask(0)

    def _answer(self, question: Question) -> None:
        call = AskedCall(question)
        error = 0
        try:
            os.chroot(call.process + b"/root")  # An absolute symlink must lead where it does for the caller.
            if call.is_link:
                error = answer_to_link(call)
            elif may_need_work(call):
                self._start_mover(call)
                return
        except (OSError, OverflowError):
            pass  # The call is likely to fail too, and the kernel then says why.
        self._listener.answer(question, error)

    def _start_mover(self, call: AskedCall) -> None:
        while len(self._movers) >= _MOST_MOVERS:
            self._reap(0)
        try:
            pid = os.fork()
        except OSError as error:
            self._listener.answer(call.question, error.errno or errno.EAGAIN)
            return
        if pid:
            self._movers[pid] = call.question
            return
        status = 1
        try:
            signal.set_wakeup_fd(-1)
            with contextlib.suppress(OSError):
                self._move(call)
            status = 0
        finally:
            os._exit(status)

    def _move(self, call: AskedCall) -> None:
        def check_wanted() -> None:
            if not self._listener.is_awaited(call.question):
                raise InterruptedError

        turn = Turn(self._lock_fd)
        if not turn.take(call.question.pid):
            self._listener.answer(call.question, RESTART)
            return
        with entry_at(call.source()) as source, entry_at(call.target()) as target:
            move = Move(call, source, target, turn)
            check_wanted()  # This also shows that the pid has been the caller's all along.
            try:
                move.carry_out(partial(self._listener.answer, call.question), check_wanted)
            finally:
                self._listener.answer(call.question)
                turn.end()
                move.residents.move_and_release()

    def _reap(self, options: int) -> None:
        """A mover that has not answered must not leave its caller waiting."""
        while self._movers:
            pid, status = os.waitpid(-1, options)
            if not pid:
                return
            if pid in self._movers:
                self._listener.answer(self._movers.pop(pid), errno.EIO if status else 0)
            options = os.WNOHANG
