"""Holding the caller's signal handlers back until we wait.

Python runs a signal handler between any two steps, such as after making a pipe and before noting its ends. If the
handler raises, as Ctrl-C's does, no `finally` can close what was never noted. So while we work, a stand-in takes each
handler's place and only notes the signal. The real handler runs at the next wait, where the clean-up knows all that is
open. A second Ctrl-C is raised at once, so that it always gets through.

A handler may raise any exception. `TimeoutError` is common, and it is an `OSError`, which we catch in many places. So
the exception travels through our code inside an `Interrupted`, and is taken out again when it leaves.

Python runs handlers only on the main thread, so all this does nothing on any other.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import signal
else:
    import _signal as signal  # Every call looks at all 64 handlers, and `signal` makes an enum of each answer.

T = TypeVar("T")
Handler = Callable[[int, FrameType | None], object]

_NUMBERS = tuple(signal.valid_signals())
if sys.platform != "win32":
    _sigaction = ctypes.PyDLL(None).sigaction
    _Action = ctypes.c_uint64 * 32  # It is only handed back, so any buffer that holds a `struct sigaction` will do.


class Interrupted(BaseException):
    """Carries the exception that a signal handler of the caller's raised."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class _State:
    thread: int | None = None  # The thread that is inside a `Deferred` block.
    is_deferring = False
    is_in_callback = False
    raised: Exception | None = None  # What a handler last raised inside a callback.
    pending: dict[int, _StandIn] = {}  # noqa: RUF012
    stand_ins: dict[int, _StandIn] = {}  # noqa: RUF012


class _StandIn:
    """Outside a `Deferred` block it acts just as its handler does, so no harm is done if it stays installed."""

    def __init__(self, handler: Handler) -> None:
        self.handler: Handler = handler.handler if isinstance(handler, _StandIn) else handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        is_second_ctrl_c = number == signal.SIGINT and _State.pending.pop(number, None) is not None
        if _State.is_deferring and not is_second_ctrl_c:
            _State.pending[number] = self
            return
        try:
            self.handler(number, frame)
        except Exception as error:
            if _State.thread is None or _State.is_in_callback:
                _State.raised = error if _State.is_in_callback else None
                raise
            raise Interrupted(error) from None


class Deferred:
    """A block in which signal handlers run only inside `allowing`, and at its end. Blocks may be nested."""

    _applies = False
    _is_outermost = False
    _was_deferring = False

    def __enter__(self) -> None:
        thread = threading.get_ident()
        if _State.thread is None and _install_stand_ins():
            _State.thread = thread
            self._is_outermost = True
        if _State.thread == thread:
            self._applies = True
            self._was_deferring = _State.is_deferring
            _State.is_deferring = True

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if not self._applies or self._was_deferring:
            return
        try:
            if self._is_outermost:
                _remove_stand_ins()
        finally:
            if self._is_outermost:
                _State.thread = None
            _State.is_deferring = False
        _run_pending()
        if isinstance(error, Interrupted) and (self._is_outermost or _State.is_in_callback):
            _State.raised = error.error if _State.is_in_callback else None
            raise error.error from error.error.__cause__


def is_in_force() -> bool:
    """Whether this is the main thread, inside a `Deferred` block."""
    return _State.thread == threading.get_ident()


def allowing(wait: Callable[..., T], *arguments: Any) -> T:
    """Make a call of our own that may take long. Signal handlers run meanwhile."""
    return _with_handlers(wait, arguments, is_callback=False)


def calling_back(callback: Callable[..., T], *arguments: Any) -> T:
    """Run the caller's own code, which may want to catch what its signal handlers raise."""
    try:
        return _with_handlers(callback, arguments, is_callback=True)
    except Exception as error:
        if error is _State.raised:
            _State.raised = None
            raise Interrupted(error) from None
        raise


def _with_handlers(function: Callable[..., T], arguments: tuple[Any, ...], is_callback: bool) -> T:
    if not is_in_force() or not _State.is_deferring:
        return function(*arguments)
    was_in_callback = _State.is_in_callback
    try:
        _State.is_in_callback = is_callback
        _State.is_deferring = False
        _run_pending()
        return function(*arguments)
    finally:
        _State.is_deferring = True
        _State.is_in_callback = was_in_callback


def _run_pending() -> None:
    if _State.pending:
        number, stand_in = _State.pending.popitem()
        try:
            stand_in(number, sys._getframe())
        finally:
            _run_pending()


def _install_stand_ins() -> bool:
    """Put a stand-in in each handler's place. Return False if there is no handler to hold back."""
    if threading.current_thread() is not threading.main_thread():
        return False
    try:
        for number, handler in zip(_NUMBERS, map(signal.getsignal, _NUMBERS), strict=True):
            # asyncio's handler only wakes its loop, so it never raises.
            if callable(handler) and getattr(handler, "__module__", None) != "asyncio.unix_events":
                _State.stand_ins[number] = _StandIn(handler)
                _swap_handler(number, _State.stand_ins[number])
    except ValueError:  # This is a subinterpreter, or a thread that only believes itself to be the main one.
        _State.stand_ins.clear()
    except BaseException:
        _remove_stand_ins()
        raise
    return bool(_State.stand_ins)


def _remove_stand_ins() -> None:
    if _State.stand_ins:
        number, stand_in = _State.stand_ins.popitem()
        handler = stand_in.handler
        try:
            if signal.getsignal(number) is stand_in:  # A callback may have set a handler of its own.
                _swap_handler(number, handler)
        finally:
            _remove_stand_ins()


def _swap_handler(number: int, handler: Handler) -> None:
    """Change which function Python calls for a signal, and leave the kernel's action for it as it is.

    `signal.signal` sets both. That would undo `signal.siginterrupt`, and drop a handler that C code, such as
    `faulthandler`, has put in front of Python's own.
    """
    if sys.platform == "win32":
        signal.signal(number, handler)
        return
    action = _Action()
    _sigaction(number, None, action)
    try:
        signal.signal(number, handler)
    finally:
        _sigaction(number, action, None)


def _forget() -> None:
    """In a fork that another thread made, nothing will leave the main thread's block."""
    _State.pending.clear()
    if _State.thread not in (None, threading.get_ident()):
        _State.thread = None
        _State.is_deferring = False
        _State.is_in_callback = False
        _remove_stand_ins()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget)
