"""A run in the foreground of a shell: it gets our streams, and follows the signals that we get."""

from __future__ import annotations

import os
import select

from governor._client.one_off import OneOffSession
from governor._client.session import Session
from governor._client.steps import drive
from governor._client.streams import Streams
from governor._isolation.tools import is_isolated
from governor._kernel.signals import wakeup_fd
from governor._protocol.messages import Pause, Resume
from governor.errors import SandboxNotAvailable

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal

    from governor._client.arguments import Arguments
    from governor.cli.terminal import Relay
    from governor.pool import Pool
    from governor.result import SandboxResult
else:
    import _signal as signal

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2)


def run_in_foreground(arguments: Arguments, pool: Pool | None) -> tuple[SandboxResult, int | None]:
    """The result, and the signal that told us to stop, if one did."""
    relay = None
    if _has_terminal():
        from governor.cli.terminal import Relay

        relay = Relay()
    fds = [fd for fd in _inherited_fds() if not is_isolated(arguments.policy) or _is_named(fd, arguments.argv)]
    streams = relay.streams(fds) if relay else Streams(None, None, None, fds)
    session = OneOffSession(arguments, streams, pool)
    if ticket := session.box.ticket:  # Before our handlers are set, so that Ctrl-C ends the wait.
        ticket.wait()
        session.box.is_admitted = True
    signals_fd = wakeup_fd()
    for number in (*_STOP_SIGNALS, *_PASSED_ON, signal.SIGTSTP, signal.SIGWINCH):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda *_: None)
    try:
        drive(session.launch())
        stop_signal = _attend(session, signals_fd, relay)
        drive(session.until_over())
    finally:
        if relay:
            relay.close()
        session.close()
    return session.result(), stop_signal


def _inherited_fds() -> list[int]:
    """Those that the shell gave us, as for `<(...)` or make's jobserver. Our own are not inheritable."""
    fds = []
    for fd in map(int, os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ()):
        try:
            fds += [fd] * os.get_inheritable(fd)
        except OSError:
            pass  # the listing's own
    return fds


def _is_named(fd: int, argv: list[bytes]) -> bool:
    """A descriptor that merely leaked to us must not be a way out of the view."""
    return any(word.endswith((b"/dev/fd/%d" % fd, b"/proc/self/fd/%d" % fd)) for word in argv)


def _has_terminal() -> bool:
    """In a pipeline or in the background, the terminal is not ours to take over."""
    try:
        return os.isatty(1) and os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


def _attend(session: Session, signals_fd: int, relay: Relay | None) -> int | None:
    stop_signal = None
    if relay and session.started:
        relay.begin(session.started.pid)
    while not session.is_over:
        readers, writers = relay.wishes() if relay else ([], [])
        readable, writable = _wait([session.channel.fd, signals_fd, *readers], writers)
        if relay:
            relay.step(readable, writable)
        for number in os.read(signals_fd, 100) if signals_fd in readable else b"":
            if number in _STOP_SIGNALS:
                session.stop(has_grace=not stop_signal, who="a signal to `governor run`")
                stop_signal = stop_signal or number
            elif number in _PASSED_ON:
                session.send_signal(number)
            elif number == signal.SIGTSTP:
                _suspend(session, relay)
            elif relay:
                relay.resize()
        if session.channel.fd in readable:
            session.hear()
    return stop_signal


def _wait(readers: list[int], writers: list[int]) -> tuple[list[int], list[int]]:
    """select, since macOS can't poll a terminal. Our few descriptors are all low."""
    readable, writable, _ = select.select(readers, writers, [])
    return readable, writable


def _suspend(session: Session, relay: Relay | None) -> None:
    """Ctrl-Z pauses the run and stops us; `fg` undoes both."""
    try:
        drive(session.ask(Pause))
        if relay:
            relay.give_back_terminal()
        handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, handler)
        if relay:
            relay.take_terminal()
        drive(session.ask(Resume))
    except (ProcessLookupError, SandboxNotAvailable):
        pass  # it is ending, or can't be paused
