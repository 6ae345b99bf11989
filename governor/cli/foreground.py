"""A run in the foreground of a shell: it gets our streams, and follows the signals that we get."""

from __future__ import annotations

import os
import select
import signal
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from governor._client.one_off import OneOffSession
from governor._client.session import Session
from governor._client.steps import drive
from governor._client.streams import Streams
from governor._isolation.tools import is_isolated
from governor._kernel.signals import wakeup_fd
from governor.cli import descriptors
from governor.errors import SandboxNotAvailable

if TYPE_CHECKING:
    from governor._client.arguments import Arguments
    from governor.cli.terminal import TerminalRelay
    from governor.pool import Pool
    from governor.result import SandboxResult

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2)


class Relay(Protocol):
    """Something that carries a command's streams to ours."""

    def wishes(self) -> tuple[list[int], list[int]]:
        """What to wait for: to read, and to write."""

    def step(self, readable: list[int], writable: list[int]) -> None: ...


def run_in_foreground(arguments: Arguments, pool: Pool | None) -> tuple[SandboxResult, int | None]:
    """The result, and the signal that told us to stop, if one did."""
    terminal = own_terminal()
    fds = descriptors.named_in(arguments.argv) if is_isolated(arguments.policy) else descriptors.inherited()
    streams = terminal.streams(fds, None) if terminal else Streams(None, None, None, fds)
    session = OneOffSession(arguments, streams, pool)
    if ticket := session.box.ticket:  # Before our handlers are set, so that Ctrl-C ends the wait.
        ticket.wait()
        session.box.is_admitted = True
    signals_fd = catch_signals()
    try:
        drive(session.launch())
        stop_signal = attend(session, "governor run", signals_fd, terminal)
    finally:
        if terminal:
            terminal.close()
        session.close()
    return session.result(), stop_signal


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
        os.kill(os.getpid(), signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, handler)
        if terminal:
            terminal.take()
        drive(session.ask("resume"))
    except (ProcessLookupError, SandboxNotAvailable):
        pass  # it is ending, or can't be paused
