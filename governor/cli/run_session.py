"""The session of `governor run`, on every system but Windows."""

from __future__ import annotations

import os
import stat
import sys
from typing import TYPE_CHECKING

from governor._client.box_arguments import Arguments
from governor._client.one_off import OneOffSession
from governor._client.output import TAIL_BYTES
from governor._client.steps import drive
from governor._client.streams import PIPE, STDOUT, Streams
from governor._isolation.tools import is_isolated
from governor.cli import descriptors, foreground
from governor.cli.conclusion import Report
from governor.cli.pipes import PipeRelay

if TYPE_CHECKING:
    from governor._pool.request import PoolRequest


def run_in_foreground(arguments: Arguments, pool: PoolRequest | None) -> tuple[Report, int | None]:
    """The report, and the signal that told us to stop, if one did."""
    terminal = foreground.own_terminal()
    fds = descriptors.named_in(arguments.argv) if is_isolated(arguments.policy) else descriptors.inherited()
    # A hint about the view needs the command's errors. A pipe is relayed for that, and a file is read afterwards.
    errors = os.fstat(2) if is_isolated(arguments.policy) and sys.stderr else None
    stderr = PIPE if errors and (stat.S_ISFIFO(errors.st_mode) or stat.S_ISSOCK(errors.st_mode)) else None
    if terminal:
        streams = terminal.streams(fds, stderr)
    elif stderr and sys.stdout and os.path.sameopenfile(1, 2):  # One pipe keeps their lines in order.
        streams = Streams(None, PIPE, STDOUT, fds)
    else:
        streams = Streams(None, None, stderr, fds)
    session = OneOffSession(arguments, streams, pool)
    if ticket := session.box.ticket:  # Before our handlers are set, so that Ctrl-C ends the wait.
        ticket.wait()
        session.box.is_admitted = True
    signals_fd, pipes = foreground.catch_signals(), []
    try:
        drive(session.launch())
        pipes = [PipeRelay(streams.ours.pop(number), number) for number in list(streams.ours)]
        stop_signal = foreground.attend(session, "governor run", signals_fd, terminal, *pipes)
    finally:
        for pipe in pipes:
            pipe.close(session.let_go_of_output)
        if terminal:
            terminal.close()
        session.close()
    foreground.flush(pipes, signals_fd, is_hurried=stop_signal is not None)
    logged = _tail_of_log(errors.st_size) if errors and stat.S_ISREG(errors.st_mode) else b""
    return session.report(logged or foreground.tail_of(terminal, pipes)), stop_signal


def _tail_of_log(start: int) -> bytes:
    """What was written since `start` to the file that is our stderr."""
    try:
        with open("/proc/self/fd/2", "rb") as file:
            file.seek(max(start, file.seek(0, os.SEEK_END) - TAIL_BYTES))
            return file.read(TAIL_BYTES)
    except OSError:
        return b""
