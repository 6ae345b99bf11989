"""The flags for limits and variables. They need no policy, so `governor exec` can read them without loading one."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Container
from typing import Any

from governor._policy.limits import NO_LIMIT, checked
from governor._policy.quantities import parse_rate, parse_size, parse_time
from governor._text.names import printable, quoted
from governor.cli import command_line
from governor.errors import SandboxPolicyError


def parse_number(text: str) -> float:
    try:
        return int(text) if text.isdigit() else float(text)
    except ValueError:
        raise SandboxPolicyError(f"{quoted(text)} is not a number.") from None


# field: (flags, placeholder, reader, help)
_LIMIT_FLAGS: dict[str, tuple[str, str, Callable[[str], float], str]] = {
    "memory_bytes": ("--memory", "SIZE", parse_size, "memory in use, such as 256M"),
    "memory_reserved_bytes": ("--memory-reserved", "SIZE", parse_size, "memory that a pool promises; the rest is lent"),
    "swap_bytes": ("--swap", "SIZE", parse_size, "swap in use, on top of --memory"),
    "nproc": ("--tasks", "N", parse_number, "processes and threads"),
    "cpu_cores": ("--cpus", "N", parse_number, "CPU rate in cores, such as 1.5"),
    "cpu_seconds": ("--cpu-time", "TIME", parse_time, "CPU time, such as 5m"),
    "wall_seconds": ("--timeout", "TIME", parse_time, "running time, such as 30s"),
    "grace_seconds": ("--grace", "TIME", parse_time, "time between SIGTERM and SIGKILL"),
    "write_bytes": ("--write", "SIZE", parse_size, "bytes written to storage, over all files"),
    "read_bytes_per_s": ("--read-rate", "SIZE", parse_rate, "bytes read from each disk in a second"),
    "write_bytes_per_s": ("--write-rate", "SIZE", parse_rate, "bytes written to each disk in a second"),
    "tmp_bytes": ("--tmp", "SIZE", parse_size, "size of the private /tmp"),
    "output_bytes": ("--output", "SIZE", parse_size, "bytes kept of each stream that is captured"),
    "fsize_bytes": ("--file-size", "SIZE", parse_size, "size of any one file"),
    "nofile": ("--open-files", "N", parse_number, "open files in each process"),
    "address_space_bytes": ("--address-space", "SIZE", parse_size, "address space of each process"),
    "stack_bytes": ("--stack", "SIZE", parse_size, "stack of each process"),
    "core_size": ("--core --core-size", "SIZE", parse_size, "size of a core dump"),
}


def add_limit_flags(parser: argparse.ArgumentParser, fields: Container[str] = _LIMIT_FLAGS) -> None:
    group = parser.add_argument_group(
        "limits", "Each covers the whole process tree unless it says so; `none` lifts it."
    )
    for field, (names, placeholder, _, summary) in _LIMIT_FLAGS.items():
        if field in fields:
            group.add_argument(*names.split(), dest=field, metavar=placeholder, help=summary)


def limits_from(args: argparse.Namespace) -> dict[str, Any]:
    """The limits given as flags, by field name."""
    given = {}
    for field, (names, _, read, _) in _LIMIT_FLAGS.items():
        if (text := getattr(args, field, None)) is not None:
            try:
                given[field] = checked(field, None if text.strip().lower() in NO_LIMIT else read(text))
            except SandboxPolicyError as error:
                raise SandboxPolicyError(f"{names.split()[0]}: {error}".replace("None means", "`none` means")) from None
    return given


def extra_env_from(args: argparse.Namespace) -> dict[str, str]:
    command_line.erase_values(args.env)
    extra_env = {}
    for setting in args.env:
        name, has_value, value = setting.partition("=")
        if not has_value and name not in os.environ:
            name = printable(name)
            raise SandboxPolicyError(f"--env {name}: that variable is not set here. Set it, or write {name}=VALUE.")
        extra_env[name] = value if has_value else os.environ[name]
    return extra_env
