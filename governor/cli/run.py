"""`governor run`."""

from __future__ import annotations

import errno
import os
import sys

from governor._client.arguments import Arguments
from governor.cli import OWN_FAILURE, complain, flags
from governor.errors import OutsideViewError, SandboxPolicyError

TYPE_CHECKING = False
if TYPE_CHECKING:
    import argparse

    from governor.result import SandboxResult

_TIMED_OUT, _CANNOT_RUN, _NOT_FOUND = 124, 126, 127


def add_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    parser.usage = "governor run [OPTIONS] -- COMMAND..."
    parser.epilog = (
        "It exits with the command's code, 128+N for signal N, 124 for a timeout, 125 for a failure of its own, "
        "126 for a command that can't be run and 127 for one that isn't found."
    )
    flags.add_policy_flags(parser)
    parser.add_argument("--result", metavar="FILE", help="write the result there, as JSON")
    parser.add_argument("argv", nargs="...", metavar="COMMAND", help="the program and its arguments")


def run(args: argparse.Namespace) -> int:
    argv = args.argv[1:] if args.argv[:1] == ["--"] else args.argv
    if not argv:
        raise SandboxPolicyError("Name a command to run, as in: governor run --memory 256M -- python3 train.py")
    policy, pool = flags.policy_from(args), flags.pool_from(args)
    arguments = Arguments(argv, policy, None, None, flags.extra_env_from(args), args.agent, args.backend)
    if args.result is not None:
        _check_writable(args.result)
        if os.path.isfile(args.result):
            os.truncate(args.result, 0)  # or an earlier run's verdict would pass for that of one that has none
    try:
        if sys.platform == "win32":
            from governor._windows import run_on_windows

            result, stop_signal = run_on_windows(arguments, None, None, None, pool), None
        else:
            from governor.cli.foreground import run_in_foreground

            result, stop_signal = run_in_foreground(arguments, pool)
    except OSError as error:
        if error.filename != argv[0] and not isinstance(error, OutsideViewError):
            raise
        complain(error)
        return _NOT_FOUND if error.errno in (None, errno.ENOENT) else _CANNOT_RUN
    if result.outcome not in ("exited", "signaled") or (result.denied and not result.ok):
        complain(result.message)
    if args.result is not None:
        _write_result(args.result, result)
    return _exit_status(result, stop_signal)


def _exit_status(result: SandboxResult, stop_signal: int | None) -> int:
    if result.outcome == "wall_time":
        return _TIMED_OUT
    if result.outcome == "lost":
        return OWN_FAILURE
    if result.outcome == "cancelled" and stop_signal:
        return 128 + stop_signal
    return result.exit_code if result.exit_code >= 0 else 128 - result.exit_code


def _check_writable(path: str) -> None:
    if os.path.exists(path):
        is_writable = os.access(path, os.W_OK) and not os.path.isdir(path)
    else:
        folder = os.path.dirname(path) or "."
        is_writable = bool(path) and os.path.isdir(folder) and os.access(folder, os.W_OK)
    if not is_writable:
        raise SandboxPolicyError(
            f"--result: {path!r} can't be written. Name a file in a folder that exists and is yours."
        )


def _write_result(path: str, result: SandboxResult) -> None:
    import json

    try:
        with open(path, "w") as file:
            file.write(json.dumps(result.to_dict()) + "\n")
    except OSError as error:
        error.filename = path
        raise
