"""A run in the foreground of a shell: it gets our streams, and follows the signals that we get."""

from __future__ import annotations

import os
import select
import signal
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from governor._client.session import Session
from governor._client.steps import drive
from governor._linux.signals import wakeup_fd
from governor.cli.pipes import PipeRelay
from governor.errors import SandboxNotAvailable

if TYPE_CHECKING:
    from governor.cli.terminal import TerminalRelay

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_STALLED_AFTER_S = 1
_PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2)


class Relay(Protocol):
    """Something that carries a command's streams to ours."""

    def wishes(self) -> tuple[list[int], list[int]]:
        """What to wait for: to read, and to write."""

    def step(self, readable: list[int], writable: list[int]) -> None: ...


def own_terminal() -> TerminalRelay | None:
    """In a pipeline or in the background, the terminal is not ours to take over."""
    try:
        if not os.isatty(1) or os.tcgetpgrp(0) != os.getpgrp():
            return None
    except OSError:
        return None
    from governor.cli.terminal import TerminalRelay

    return TerminalRelay()


def catch_signals() -> int:
    """From here on, the signals that we follow only make the descriptor that this gives readable."""
    signals_fd = wakeup_fd()
    for number in (*STOP_SIGNALS, *_PASSED_ON, signal.SIGTSTP, signal.SIGWINCH):
        if signal.getsignal(number) != signal.SIG_IGN:  # Under nohup, SIGHUP stays ignored.
            signal.signal(number, lambda *_: None)
    return signals_fd


def attend(
    session: Session, our_name: str, signals_fd: int, terminal: TerminalRelay | None, *pipes: Relay
) -> int | None:
    """Follow a launched command to its end. Gives the signal that told us to stop, if one did."""
    stop_signal = None
    relays = [terminal, *pipes] if terminal else pipes
    if terminal and session.started:
        terminal.begin(session.started.pid)
    while not session.is_over:
        if session.is_suspended:
            session.is_suspended = False
            _suspend(session, terminal)
        readable, writable = wait_for(relays, session.channel.fd, signals_fd)
        for relay in relays:
            relay.step(readable, writable)
        for number in os.read(signals_fd, 100) if signals_fd in readable else b"":
            if number in STOP_SIGNALS:
                session.stop(has_grace=not stop_signal, who=f"a signal to `{our_name}`")
                stop_signal = stop_signal or number
            elif number in _PASSED_ON:
                session.send_signal(number)
            elif number == signal.SIGTSTP:
                _suspend(session, terminal)
            elif terminal:
                terminal.resize()
        if session.channel.fd in readable:
            session.hear()
    drive(session.until_over())
    return stop_signal


def wait_for(relays: Sequence[Relay], *fds: int, timeout_s: float | None = None) -> tuple[list[int], list[int]]:
    """select, since macOS can't poll a terminal. Our few descriptors are all low."""
    wishes = [relay.wishes() for relay in relays]
    readers = [*fds, *(fd for to_read, _ in wishes for fd in to_read)]
    readable, writable, _ = select.select(readers, [fd for _, to_write in wishes for fd in to_write], [], timeout_s)
    return readable, writable


def _suspend(session: Session, terminal: TerminalRelay | None) -> None:
    """Ctrl-Z pauses the run and stops us; `fg` undoes both."""
    try:
        drive(session.ask("pause"))
        if terminal:
            terminal.give_back()
        handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        # A relayed terminal is raw, so it sent no signal to a script that started us. The shell is waiting for that.
        os.kill(0 if terminal else os.getpid(), signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, handler)
        if terminal:
            terminal.take()
        drive(session.ask("resume"))
    except (ProcessLookupError, SandboxNotAvailable):
        pass  # it is ending, or can't be paused


def flush(pipes: list[PipeRelay], signals_fd: int, is_hurried: bool) -> None:
    """Once we have been told to stop, a reader that has stalled doesn't keep us."""
    while any(pipe.unsent for pipe in pipes):
        readable, writable = wait_for(pipes, signals_fd, timeout_s=_STALLED_AFTER_S if is_hurried else None)
        if not readable and not writable:
            return
        if readable:
            is_hurried |= any(number in STOP_SIGNALS for number in os.read(signals_fd, 100))
        for pipe in pipes:
            pipe.step([], writable)
    for error in (pipe.error for pipe in pipes):
        if error and not isinstance(error, BrokenPipeError):
            raise OSError(error.errno, f"The command ran, but its output could not be written: {error.strerror}")


def tail_of(terminal: TerminalRelay | None, pipes: list[PipeRelay]) -> bytes:
    return b"\n".join(relay.tail for relay in (*pipes, terminal) if relay and relay.tail)
