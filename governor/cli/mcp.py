"""`governor mcp`: a sandbox for an MCP client, on stdin and stdout."""

from __future__ import annotations

import argparse
import asyncio
import signal

from governor.cli import command_flags, flags
from governor.errors import SandboxNotAvailable


def add_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    flags.add_policy_flags(parser, default_profile="workspace")


def run(args: argparse.Namespace) -> int:
    policy, pool, extra_env = flags.policy_from(args), flags.pool_from(args), command_flags.extra_env_from(args)
    try:
        from governor.adapters._mcp import serve
    except ImportError as error:
        raise SandboxNotAvailable(str(error)) from None
    # A thread blocks on stdin and would hold up a KeyboardInterrupt. The sandbox ends with its maker anyway.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    asyncio.run(serve(policy, extra_env=extra_env, agent=args.agent or "mcp", pool=pool, backend=args.backend))
    return 0
