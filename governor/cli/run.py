"""`governor run`."""

from __future__ import annotations

import argparse
import sys

from governor._client.box_arguments import Arguments
from governor._named_pool import pool_request
from governor._policy.ports import checked_published
from governor.cli import command_flags, flags, starting_point
from governor.cli.conclusion import EXIT_STATUSES, Report, conclude
from governor.errors import SandboxPolicyError
from governor.policy import reachable_hosts


def add_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    parser.usage = "governor run [OPTIONS] -- COMMAND..."
    parser.epilog = EXIT_STATUSES
    flags.add_policy_flags(parser)
    starting_point.add_flag(parser)
    flags.add_publish_flag(parser)
    parser.add_argument("--result", metavar="FILE", help="write the result there, as JSON")
    parser.add_argument(
        "argv", nargs="...", metavar="COMMAND", help="the program and its arguments (default: the image's)"
    )


def run(args: argparse.Namespace) -> int:
    argv = args.argv[1:] if args.argv[:1] == ["--"] else args.argv
    if args.snapshot is not None:
        args.default_profile = "workspace"
    policy, pool = flags.policy_from(args), flags.pool_from(args)
    published = checked_published(args.publish, policy.deny_network)
    if sys.platform == "linux" and reachable_hosts(policy):
        from governor._client.exchange import modules_for
        from governor._client.keepers import warm_up_with_proxy

        warm_up_with_proxy(args.backend, modules_for(policy))
    policy, snapshot = starting_point.chosen(args.snapshot, policy)
    # It is pulled before our signal handlers are set, so that Ctrl-C ends the wait.
    image = starting_point.image_for(policy, snapshot)
    if not (argv := argv or (image and image.entrypoint + image.command)):
        raise SandboxPolicyError("Name a command to run, as in: governor run --memory 256M -- python3 train.py")
    if pool:
        from governor.pool import with_shared_queue

        pool = with_shared_queue(pool)  # A queue of our own would hold nothing back.
    request = pool_request(pool)
    extra_env = command_flags.extra_env_from(args)
    arguments = Arguments(argv, policy, None, None, extra_env, args.agent, args.backend, snapshot=snapshot)
    arguments.published = published

    def attend() -> tuple[Report, int | None]:
        if sys.platform == "win32":
            from governor._windows import run_on_windows

            return run_on_windows(arguments, None, None, None, request).to_dict(), None
        from governor.cli.run_session import run_in_foreground

        return run_in_foreground(arguments, request)

    return conclude(attend, argv[0], args.result, lambda: policy)
