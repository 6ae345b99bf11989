"""The keeper's part in renaming a folder on an overlay. It holds the listener, and has an answerer while one is needed.

So an idle box has no process for this, and the keeper's loop never touches a command's memory or files.
"""

from __future__ import annotations

import fcntl
import os
import socket

from governor import errors
from governor._isolation.listener import Listener
from governor._isolation.renames.answerer import Answerer
from governor._keeper.processes.loop import Loop
from governor._keeper.processes.peers import Peer
from governor._linux import calls, children
from governor._linux.namespaces import Namespaces
from governor._linux.waiting import until
from governor._protocol.messages import Crashed

_EXIT_WAIT_S = 60
_MOST_TRACEBACK_BYTES = 65536


class Renames:
    def __init__(self, listener_fd: int, namespaces: Namespaces, loop: Loop, caller: Peer) -> None:
        self._caller = caller
        self._listener = Listener(listener_fd)
        self._namespaces = namespaces
        self._loop = loop
        self._lock_fd = calls.memory_file()
        # The line ends when the answerer and its movers have. Nothing but the traceback of a bug is ever sent on it.
        self._line: socket.socket | None = None
        loop.watch(listener_fd, self._start_answerer)

    def hold_off(self) -> None:
        """For a fork that reads the layers: wait until no folder is half moved, and keep it so until this fork ends."""
        fcntl.lockf(self._lock_fd, fcntl.LOCK_EX)

    def close(self) -> None:
        """The commands have been killed, so a mover stops as soon as it has left no folder half moved."""
        if self._line:
            self._line.shutdown(socket.SHUT_WR)
            self._loop.watch(self._line.fileno(), self._drop_line)
            self._loop.run(until(lambda: not self._line, _EXIT_WAIT_S))
            self._drop_line()
        self._loop.forget(self._listener.fd)
        os.close(self._listener.fd)
        os.close(self._lock_fd)

    def _start_answerer(self) -> None:
        # The question is taken before the fork, because until then a signal can interrupt the caller's wait.
        question = self._listener.receive()
        if self._listener.is_abandoned:
            self._loop.forget(self._listener.fd)
        if not question:
            return
        try:
            ours, theirs = socket.socketpair()
            pid = os.fork()
        except OSError:
            self._listener.answer(question)
            return
        if not pid:
            try:
                Answerer(self._listener, theirs.fileno(), self._lock_fd).serve(question, self._namespaces.get("owner"))
            except Exception as error:
                theirs.sendall(errors.traceback_of(error).encode(errors="replace"))
            finally:
                os._exit(0)
        theirs.close()
        children.helpers.add(pid)
        self._line = ours
        self._loop.forget(self._listener.fd)
        self._loop.watch(ours.fileno(), self._hear_answerer)

    def _hear_answerer(self) -> None:
        assert self._line
        traceback = self._line.recv(_MOST_TRACEBACK_BYTES)
        if traceback:
            self._caller.tell(Crashed(traceback.decode(errors="replace")))
            return
        self._drop_line()
        self._loop.watch(self._listener.fd, self._start_answerer)

    def _drop_line(self) -> None:
        if self._line:
            self._loop.forget(self._line.fileno())
            self._line.close()
            self._line = None
