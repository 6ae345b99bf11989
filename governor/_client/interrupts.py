"""Holding Ctrl-C back until we wait.

Python raises KeyboardInterrupt between any two steps, such as after making a pipe and before noting its ends, and no
`finally` can close what was never noted. So while we work, the interrupt is kept, and it is raised at the next wait,
where the clean-up knows all that is open. A second one is raised at once, so that Ctrl-C always gets through.

Only Python's own handler is stood in for, and only on the main thread, which is the one that it raises in.
"""

from __future__ import annotations

import _thread
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import signal
else:
    import _signal as signal  # The wrappers in `signal` cost more than the system call.

T = TypeVar("T")


class _State:
    thread: int | None = None  # The one that is inside `Deferred`.
    is_deferring = False
    is_pending = False


class Deferred:
    """A block that KeyboardInterrupt leaves only from `allowing`, or at its end. Blocks may be nested."""

    _is_outermost = _was_deferring = _applies = False

    def __enter__(self) -> None:
        thread = _thread.get_ident()
        if _State.thread is None and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            try:
                signal.signal(signal.SIGINT, _on_interrupt)
            except ValueError:  # This is not the main thread.
                return
            except KeyboardInterrupt:
                _restore()
                raise
            _State.thread, self._is_outermost = thread, True
        if _State.thread == thread:
            self._applies, self._was_deferring, _State.is_deferring = True, _State.is_deferring, True

    def __exit__(self, *error: object) -> None:
        if not self._applies or self._was_deferring:
            return
        try:
            if self._is_outermost:
                _restore()
        finally:
            was_pending, _State.is_pending, _State.is_deferring = _State.is_pending, False, False
            if self._is_outermost:
                _State.thread = None
        if was_pending:
            raise KeyboardInterrupt


def is_in_force() -> bool:
    """Whether this is the thread that Ctrl-C would interrupt, inside a `Deferred` block."""
    return _State.thread == _thread.get_ident()


def allowing(function: Callable[..., T], *arguments: Any) -> T:
    """Make a call that may take long, which is a wait or the user's own code, with Ctrl-C as it usually is."""
    if not is_in_force() or not _State.is_deferring:
        return function(*arguments)
    try:
        _State.is_deferring = False
        if _State.is_pending:
            _State.is_pending = False
            raise KeyboardInterrupt
        return function(*arguments)
    finally:
        _State.is_deferring = True


def _on_interrupt(number: int, frame: object) -> None:
    _State.is_pending = _State.is_deferring and not _State.is_pending
    if not _State.is_pending:
        raise KeyboardInterrupt


def _restore() -> None:
    if signal.getsignal(signal.SIGINT) is _on_interrupt:  # A callback of the user's may have set a handler of its own.
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _forget() -> None:
    """In a fork that another thread made, nothing will leave the main thread's block."""
    if _State.thread not in (None, _thread.get_ident()):
        _State.thread, _State.is_pending, _State.is_deferring = None, False, False
        _restore()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget)
