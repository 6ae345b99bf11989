"""A state folder that root reaches through a `delegate`, whose answers may be late or malformed."""

from __future__ import annotations

import json
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from governor._operator.state_folders import shapes
from governor._operator.state_folders.base import Lost, Page, StateSurvey
from governor._operator.state_folders.location import StateLocation
from governor._operator.state_folders.parent import Parent
from governor._state.history import HistoryCursor

_Value = TypeVar("_Value")
_PATIENCE_S = 10
_SWEEP_S = 120
_MOST_ANSWER_BYTES = 16 << 20
_ERRORS = {kind.__name__: kind for kind in (ProcessLookupError, TimeoutError)}


class DelegatedFolder:
    """A `Folder` that is safe to call from several threads.

    A delegate that dies or hangs is replaced at the next call.
    """

    def __init__(self, site: StateLocation, parent: Parent) -> None:
        self.site = site
        self._parent = parent
        self._pid: int | None = None
        self._control: socket.socket | None = None
        self._is_closed = False
        self._lock = threading.Lock()

    def start(self) -> None:
        """Start the delegate if there is none. This waits for Python to start, but not for the user's folder."""
        with self._lock:
            self._started()

    def survey(self, with_pools: bool) -> StateSurvey:
        return self._call(shapes.survey, "survey", with_pools)

    def lost(self) -> list[Lost]:
        return self._call(shapes.lost, "lost")

    def page(self, cursor: HistoryCursor) -> Page:
        return self._call(shapes.page, "page", cursor)

    def start_of_newest(self, most_bytes: int) -> HistoryCursor | None:
        return self._call(lambda value: None if value is None else shapes.cursor(value), "start_of_newest", most_bytes)

    def ask(self, run_id: str, verb: str, argument: object, timeout_s: float) -> Any:
        check = shapes.status if verb == "status" else lambda _: None
        return self._call(check, "ask", run_id, verb, argument, timeout_s, patience_s=timeout_s + _PATIENCE_S)

    def sweep(self) -> None:
        self._call(lambda _: None, "sweep", patience_s=_SWEEP_S)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._stop()

    def _call(
        self, check: Callable[[Any], _Value], method: str, *arguments: object, patience_s: float = _PATIENCE_S
    ) -> _Value:
        ours, theirs = socket.socketpair()
        with ours:
            with theirs, self._lock:
                control = self._started()
                socket.send_fds(control, [b"."], [theirs.fileno()])
            patience_s *= self._parent.slowness
            try:
                text = _exchange(ours, json.dumps([method, arguments]).encode(), patience_s)
            except TimeoutError:
                with self._lock:
                    if self._control is control:
                        self._stop()
                raise TimeoutError(f"It gave no answer in {patience_s:.0f} s") from None
        if not text:
            raise ConnectionError("The process that reads it was ended")
        try:
            answer = json.loads(text)
            if "error" in answer:
                kind, words = answer["error"]
                raise _ERRORS.get(kind, OSError)(f"{words!s:.1000}")
            return check(answer["value"])
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise OSError(f"What it holds is malformed ({error!r:.200})") from None

    def _started(self) -> socket.socket:
        if self._is_closed:
            raise ConnectionError("It is no longer watched")
        if self._control is not None and not _is_closed(self._control):
            return self._control
        if not self._stop():
            raise TimeoutError("The process that reads it is stuck in the kernel")
        self._control, theirs = socket.socketpair()
        self._control.setblocking(False)
        with theirs:
            self._pid = self._parent.fork(self.site, theirs)
        return self._control

    def _stop(self) -> bool:
        if self._control is not None:
            self._control.close()
            self._control = None
        if self._pid is not None and self._parent.end(self._pid):
            self._pid = None
        return self._pid is None


def _is_closed(control: socket.socket) -> bool:
    """Whether the delegate has gone. It never writes to its control socket, so a readable one means end of file."""
    try:
        control.recv(1)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _exchange(connection: socket.socket, request: bytes, patience_s: float) -> bytearray:
    deadline = time.monotonic() + patience_s
    connection.settimeout(patience_s)
    connection.sendall(request)
    connection.shutdown(socket.SHUT_WR)
    answer = bytearray()
    while piece := connection.recv(1 << 18):
        answer += piece
        if len(answer) > _MOST_ANSWER_BYTES:
            raise OSError(f"Its answer is over {_MOST_ANSWER_BYTES >> 20} MiB")
        connection.settimeout(max(1e-3, deadline - time.monotonic()))
    return answer
