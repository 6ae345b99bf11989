"""`governor exec`."""

from __future__ import annotations

import argparse
import contextlib
import os

from governor._client.arguments import CommandArguments
from governor._client.lease import Lease
from governor._client.member import MemberSession
from governor._client.steps import drive
from governor._client.streams import PIPE, STDOUT, Streams
from governor._state import live
from governor._state.named_files import Grants
from governor._text.names import quoted
from governor._text.warnings import redirect
from governor.cli import command_flags, complain, descriptors, foreground
from governor.cli.conclusion import EXIT_STATUSES, Report, conclude
from governor.cli.last import live_id
from governor.cli.pipes import PipeRelay
from governor.errors import SandboxGone


def add_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    parser.usage = "governor exec ID [OPTIONS] -- COMMAND..."
    parser.epilog = f"What the command leaves in the background goes on. {EXIT_STATUSES}"
    parser.add_argument(
        "sandbox", metavar="ID", help="of a sandbox or an isolated run: its id, a prefix, its unit's name, or last"
    )
    parser.add_argument(
        "--timeout", dest="wall_seconds", metavar="TIME", help="running time, or none (default: the sandbox's)"
    )
    parser.add_argument("--user", metavar="USER", help="one of the image's users, by name or number")
    parser.add_argument(
        "--env", action="append", default=[], metavar="NAME[=VALUE]", help="set a variable, or pass yours on"
    )
    parser.add_argument("--workdir", metavar="PATH", help="start in this folder of the sandbox")
    parser.add_argument("--quiet", action="store_true", help="print no warnings")
    parser.add_argument("--result", metavar="FILE", help="write the result there, as JSON")
    # Unlike REMAINDER, this leaves the options between ID and the program's name to us.
    parser.add_argument("argv", nargs=argparse.PARSER, metavar="COMMAND", help="the program and its arguments")


def run(args: argparse.Namespace) -> int:
    argv = args.argv[1:] if args.argv[0] == "--" else args.argv
    limits, extra_env = command_flags.limits_from(args), command_flags.extra_env_from(args)
    descriptors.fill_closed_streams()
    redirect((lambda text: None) if args.quiet else complain)
    lease = Lease()

    def attach() -> Grants:
        _attach(lease, live_id(args.sandbox))
        return lease.opened.policy

    def attend() -> tuple[Report, int | None]:
        return _run_inside(
            lease, CommandArguments(argv, lease.opened, args.workdir, extra_env, None, limits, args.user)
        )

    return conclude(attend, argv[0], args.result, attach)


def _run_inside(lease: Lease, arguments: CommandArguments) -> tuple[Report, int | None]:
    terminal, fds = foreground.own_terminal(), descriptors.named_in(arguments.argv)
    # After `2>&1` one pipe carries both streams, which keeps their lines in order.
    stderr = STDOUT if os.path.sameopenfile(1, 2) else PIPE
    streams = terminal.streams(fds, PIPE) if terminal else Streams(None, PIPE, stderr, fds)
    session = MemberSession(lease, arguments, streams, None, is_waited_for=True)
    session.on_waiting = lambda: complain(f"It is paused. This waits for `governor resume {lease.opened.id}`.")
    drive(session.launch())  # Before our handlers are set, so that a signal ends the wait for a paused sandbox.
    pipes = [PipeRelay(streams.ours.pop(number), number) for number in list(streams.ours)]
    signals_fd = foreground.catch_signals()
    try:
        stop_signal = foreground.attend(session, "governor exec", signals_fd, terminal, *pipes)
    finally:
        session.close()
        for pipe in pipes:
            pipe.close(session.let_go_of_output)
        if terminal:
            terminal.close(session.let_go_of_output)
    foreground.flush(pipes, signals_fd, is_hurried=stop_signal is not None)
    return session.report(foreground.tail_of(terminal, pipes)), stop_signal


def _attach(lease: Lease, word: str) -> None:
    """A whole id is usual, and is tried first, since any other word takes a look at every live box."""
    if word:
        with contextlib.suppress(SandboxGone):
            drive(lease.attach(word))
            return
    drive(lease.attach(_id_of(word)))


def _id_of(word: str) -> str:
    from governor.cli.selection import check_attachable, with_prefix  # It is slow to import.

    boxes = [box for stem in live.stems() if (box := live.read_description(stem))]
    found = with_prefix(word, (run for box in boxes for run in (box, *box.get("commands", ()))))
    if not found:
        raise SandboxGone(
            f"No open sandbox or live run has the id {quoted(word)}: it has ended, or was never this user's. "
            "`governor ps` lists them."
        )
    check_attachable(found)
    return str(found["run_id"])
