"""The flags that make a policy, shared by `run`, `batch` and `set`."""

from __future__ import annotations

import argparse
import os

from governor._values.quantities import parse_size, parse_time
from governor.errors import SandboxPolicyError
from governor.policy import PROFILES, SandboxPolicy

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container

    from governor._values.limits import Limits
    from governor.pool import Pool

_NO_LIMIT = ("none", "unlimited")


def _number(text: str) -> float:
    try:
        return int(text) if text.isdigit() else float(text)
    except ValueError:
        raise SandboxPolicyError(f"{text!r} is not a number.") from None


# field: (flag, placeholder, reader, help)
_LIMIT_FLAGS: dict[str, tuple[str, str, Callable[[str], float], str]] = {
    "memory_bytes": ("--memory", "SIZE", parse_size, "memory in use, such as 256M"),
    "nproc": ("--tasks", "N", _number, "processes and threads"),
    "cpu_cores": ("--cpus", "N", _number, "CPU rate in cores, such as 1.5"),
    "cpu_seconds": ("--cpu-time", "TIME", parse_time, "CPU time, such as 5m"),
    "wall_seconds": ("--timeout", "TIME", parse_time, "running time, such as 30s"),
    "fsize_bytes": ("--file-size", "SIZE", parse_size, "size of any one file"),
    "write_bytes": ("--write", "SIZE", parse_size, "bytes written to storage, over all files"),
    "nofile": ("--open-files", "N", _number, "open files in each process"),
}


def add_limit_flags(parser: argparse.ArgumentParser, fields: Container[str] = _LIMIT_FLAGS) -> None:
    group = parser.add_argument_group("limits", "Each covers the whole process tree; `none` lifts it.")
    for field, (flag, placeholder, _, summary) in _LIMIT_FLAGS.items():
        if field in fields:
            group.add_argument(flag, dest=field, metavar=placeholder, help=summary)


def limits_from(args: argparse.Namespace) -> Limits:
    """The limits given as flags, by field name."""
    from governor._values.limits import checked

    given: Limits = {}
    for field, (flag, _, read, _) in _LIMIT_FLAGS.items():
        if (text := getattr(args, field, None)) is not None:
            try:
                given[field] = None if text.strip().lower() in _NO_LIMIT else checked(field, read(text))
            except SandboxPolicyError as error:
                raise SandboxPolicyError(f"{flag}: {error}".replace("None means", "`none` means")) from None
    return given


def add_policy_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--profile", default="default", metavar="NAME", help="default, strict, off, or one from the config file")
    add("--config", metavar="FILE", help="a TOML file of profiles and pools")
    add("--env", action="append", default=[], metavar="NAME[=VALUE]", help="set a variable, or pass yours on")
    add("--agent", metavar="NAME", help="who is running, for units, history and metrics")
    add("--pool", metavar="NAME", help="a pool from the config file")
    add("--backend", choices=("auto", "systemd", "cgroup", "portable"))
    add_limit_flags(parser)
    add = parser.add_argument_group(
        "isolation", "Each of the first four runs the command under bubblewrap."
    ).add_argument
    add("--isolate", action="store_true", help="show only the system's programs, and what is bound")
    add("--no-network", action="store_true", help="cut off the network")
    add("--ro", action="append", default=[], metavar="PATH", help="bind a path read-only")
    add("--rw", action="append", default=[], metavar="PATH", help="bind a path writable")
    add("--workdir", metavar="PATH", help="start in this folder")


def policy_from(args: argparse.Namespace) -> SandboxPolicy:
    policy = PROFILES.get(args.profile) if args.config is None else None
    if policy is None:
        from governor.config import load_config

        policy = load_config(args.config).profile(args.profile)
    changes = limits_from(args)
    if args.workdir is not None:
        changes["workdir"] = _whole_path("--workdir", args.workdir)
    if args.isolate or args.no_network or args.ro or args.rw:
        # A profile that doesn't isolate has no view of its own, and no program would run in an empty one.
        system = () if policy.use_bubblewrap else PROFILES["strict"].bind_ro
        changes |= {
            "use_bubblewrap": True,
            "deny_network": policy.deny_network or args.no_network,
            "bind_ro": (*system, *policy.bind_ro, *(_whole_path("--ro", path) for path in args.ro)),
            "bind_rw": (*policy.bind_rw, *(_whole_path("--rw", path) for path in args.rw)),
        }
    return policy.replace(**changes)


def pool_from(args: argparse.Namespace) -> Pool | None:
    if args.pool is None:
        return None
    from governor.config import load_config

    return load_config(args.config).pool(args.pool)


def extra_env_from(args: argparse.Namespace) -> dict[str, str]:
    extra_env = {}
    for setting in args.env:
        name, has_value, value = setting.partition("=")
        if not has_value and name not in os.environ:
            raise SandboxPolicyError(f"--env {name}: that variable is not set here. Set it, or write {name}=VALUE.")
        extra_env[name] = value if has_value else os.environ[name]
    return extra_env


def _whole_path(flag: str, path: str) -> str:
    if not path:  # an unset shell variable must not come to mean the current folder
        raise SandboxPolicyError(f"{flag} needs a path, and got an empty one.")
    try:
        return os.path.abspath(os.path.expanduser(path))
    except FileNotFoundError:
        raise SandboxPolicyError(f"{flag} {path}: the current folder has been deleted. Give a whole path.") from None
