"""`governor publish`."""

from __future__ import annotations

import argparse

from governor._policy.ports import parse_published
from governor.cli.work_ids import sandbox_named


def add_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    parser.epilog = "It prints the port of the host's 127.0.0.1, which stays open until the sandbox or the run ends."
    parser.add_argument("id", metavar="ID", help="a live id, a prefix that no other has, or last")
    parser.add_argument("port", metavar="[HOST:]PORT", help="the port inside, and the host's (default: a free one)")


def run(args: argparse.Namespace) -> int:
    port, host_port = parse_published(args.port)
    print(sandbox_named(args.id).publish(port, host_port=host_port or None))
    return 0
