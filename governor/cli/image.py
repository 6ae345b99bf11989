"""`governor image`."""

from __future__ import annotations

import argparse
import os

from governor._images import catalog
from governor._images.pulling import obtain
from governor._policy.images import checked_image, checked_name
from governor._policy.quantities import format_size
from governor._state.location import store_dir
from governor._store.store import Store
from governor._text.names import quoted
from governor._text.warnings import redirect
from governor.build import build_image
from governor.cli import command_flags, complain, flags, tables
from governor.config import load_config
from governor.errors import SandboxPolicyError

_TITLES = ("IMAGE", "ID", "STORED", "SIZE")
_KEYS = ("name", "id", "stored_at", "size_bytes")


def add_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    pull = actions.add_parser("pull", help="fetch an image, or a newer version of one, and print its name")
    pull.add_argument("source", metavar="SOURCE", help="a registry's name for it, oci:FOLDER, an archive or a root")
    build = actions.add_parser("build", help="build a Dockerfile, and print the image's name")
    build.add_argument("context", metavar="CONTEXT", help="the folder that COPY reads from")
    build.add_argument("--file", "-f", metavar="FILE", help="the Dockerfile, if it has another name or place")
    build.add_argument("--build-arg", action="append", default=[], metavar="NAME[=VALUE]", help="a value for an ARG")
    build.add_argument("--profile", default="workspace", metavar="NAME", help="whose limits it runs under")
    build.add_argument("--config", metavar="FILE", help="a TOML file of profiles")
    summary = "let its steps reach only these hosts and the profile's (default: every public one)"
    build.add_argument("--allow-host", action="append", default=[], metavar="NAME[:PORT],...", help=summary)
    command_flags.add_limit_flags(build)
    for action in (pull, build):
        action.add_argument("--tag", "-t", metavar="NAME", help="store it under this name")
    actions.add_parser("list", help="list the stored images").add_argument("--json", action="store_true")
    remove = actions.add_parser("rm", help="remove images. Sandboxes and snapshots that use them are not harmed")
    remove.add_argument("names", nargs="+", metavar="NAME")


def run(args: argparse.Namespace) -> int:
    redirect(complain)
    if args.action == "pull":
        tag = None if args.tag is None else checked_name(args.tag, "--tag")
        print(obtain(checked_image(args.source), tag, should_refresh=True).name)
    elif args.action == "build":
        policy = load_config(args.config).profile(args.profile).replace(**command_flags.limits_from(args))
        if args.allow_host:
            hosts = (*policy.allow_hosts, *flags.words_in(args.allow_host))
            policy = policy.replace(use_bubblewrap=True, deny_network=True, allow_hosts=hosts)
        values = dict(map(_build_arg, args.build_arg))
        print(build_image(args.context, dockerfile=args.file, tag=args.tag, build_args=values, policy=policy))
    elif args.action == "rm":
        for name in args.names:
            catalog.remove(Store(store_dir()), checked_image(name))
    else:
        _print_list(args.json)
    return 0


def _build_arg(text: str) -> tuple[str, str]:
    name, has_value, value = text.partition("=")
    if not has_value and name not in os.environ:
        raise SandboxPolicyError(f"--build-arg {quoted(name)}: that variable is not set here. Write NAME=VALUE.")
    return name, value if has_value else os.environ[name]


def _print_list(as_json: bool) -> None:
    images = catalog.listed(Store(store_dir()))
    rows = [
        [one.name, one.id[:12], tables.local_time(one.stored_at, "%m-%d %H:%M:%S"), format_size(one.size_bytes)]
        for one in images
    ]
    if as_json:
        tables.print_json([{key: getattr(one, key) for key in _KEYS} for one in images])
    elif rows:
        tables.print_table(_TITLES, rows, spare=("ID",))
    else:
        tables.print_line(f"There is no image in {store_dir()}.")
