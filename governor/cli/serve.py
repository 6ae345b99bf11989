"""`governor serve`."""

from __future__ import annotations

import argparse
import logging
from functools import partial

from governor._operator.service.address import DEFAULT_ADDRESS, parse_address
from governor._operator.service.totals import IDLE_S, MOST_AGENTS, Totals
from governor._policy.quantities import parse_time
from governor.cli.reach import add_all_users, check_all_users
from governor.errors import SandboxPolicyError


def add_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    add = parser.add_argument
    add("--listen", default=DEFAULT_ADDRESS, metavar="HOST:PORT", help="default: %(default)s")
    add(
        "--max-agents",
        type=int,
        default=MOST_AGENTS,
        metavar="N",
        help="agents with series of their own; the rest count as `other` (default: %(default)s)",
    )
    add("--expire", metavar="TIME", help="drop an agent's series when it has been idle this long (default: 1h)")
    add_all_users(parser, "report and sweep every user's runs. Whoever can reach the port sees them all")


def run(args: argparse.Namespace) -> int:
    host, port = parse_address(args.listen)
    idle_s = IDLE_S if args.expire is None else parse_time(args.expire)
    if args.max_agents < 1:
        raise SandboxPolicyError(f"--max-agents must be at least 1, not {args.max_agents}.")
    check_all_users(args)
    from governor._operator.service.exporter import Exporter
    from governor._operator.service.host_exporter import HostExporter
    from governor._operator.service.server import serve

    logging.basicConfig(format="governor: %(message)s", level=logging.INFO)
    new_totals = partial(Totals, args.max_agents, idle_s)
    serve(host, port, lambda: HostExporter(new_totals) if args.all_users else Exporter(new_totals()))
    return 0
