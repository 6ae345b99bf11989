"""The flags that make a policy, shared by every command that starts a run or changes its limits."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from governor._policy import paths
from governor._policy.binds import refuse_home
from governor._policy.limits import NO_LIMIT, PRIORITIES, SYSCALL_GROUPS
from governor._text import warnings
from governor.cli import complain
from governor.cli.command_flags import add_limit_flags, limits_from, parse_number
from governor.errors import SandboxPolicyError
from governor.policy import PROFILES, SandboxPolicy, isolates, kept_variables

if TYPE_CHECKING:
    from governor.pool import Pool


_SWITCHES = {
    "protect_git": "keep the hooks and config of a bound repository from being changed",
    "readonly_root": "allow writing only to --rw paths, HOME and temporary folders",
    "as_owner": "for root: act as the owner of the first --rw path",
    "new_session": "start the command in a session of its own",
    "require_cgroup": "fail where no cgroup can hold the limits",
}


def add_policy_flags(parser: argparse.ArgumentParser, default_profile: str = "default") -> None:
    parser.set_defaults(default_profile=default_profile)
    many: dict[str, Any] = {"action": "append", "default": []}
    profiles = f"{', '.join(PROFILES)}, a coding agent's such as claude"
    add = parser.add_argument
    add("--profile", metavar="NAME", help=f"{profiles}, or one of yours (default: {default_profile})")
    add("--config", metavar="FILE", help="a TOML file of profiles and pools")
    add("--env", **many, metavar="NAME[=VALUE]", help="set a variable, or pass yours on")
    add("--keep-env", **many, metavar="NAME,...", help="pass on only these names or globs, and the profile's; or none")
    add("--kill-on", **many, metavar="LIMIT,...", help="which of memory, pids and output end it at once, or none")
    add("--agent", metavar="NAME", help="who is running, for units, history and metrics")
    add("--pool", metavar="NAME", help="a pool from the config file")
    add("--priority", choices=PRIORITIES, help="its turn in a pool, and its share of the CPU and the disks")
    add("--backend", choices=("auto", "systemd", "cgroup", "portable"))
    add("--quiet", action="store_true", help="print no warnings")
    add_limit_flags(parser)
    add = parser.add_argument_group(
        "isolation", "Without --profile, a flag that needs isolation starts from the workspace profile."
    ).add_argument
    add("--isolate", action="store_true", help="show only the system's programs and what is bound, with bubblewrap")
    add("--landlock", action="store_true", help="isolate with Landlock instead; with --isolate, as its fallback")
    add("--image", metavar="NAME", help="use an OCI image as the root, in place of this host's programs")
    add("--ro", **many, metavar="HOST[:INSIDE]", help="bind a path read-only")
    add("--rw", **many, metavar="HOST[:INSIDE]", help="bind a path writable")
    add("--cow", **many, metavar="HOST[:INSIDE]", help="bind a folder copy-on-write, so that yours stays as it is")
    add("--home", metavar="NAME", help="give it a HOME that lasts, shared by all that name it; or none")
    add("--with-home", action="store_true", help="allow a bind that is or holds your home folder")
    add("--python", **many, nargs="?", metavar="EXE", help="bind a Python and its packages (default: your python3)")
    add("--hide", **many, metavar="PATH", help="hide a path or a glob inside a bind")
    add("--workdir", metavar="PATH", help="start in this folder")
    add("--network", action=argparse.BooleanOptionalAction, help="leave the network open, or cut it off")
    add("--allow-host", **many, metavar="NAME[:PORT],...", help="cut off the network but for these hosts")
    add("--secret", **many, metavar="NAME@HOST,...", help="let it use your variable at these hosts, and not read it")
    add("--host-port", **many, metavar="PORT,...", help="cut off the network but for these ports of the loopback")
    add("--hostname", metavar="NAME", help="give it this host name, in place of this host's")
    add("--deny-syscalls", **many, metavar="GROUP,...", help=f"which of {', '.join(SYSCALL_GROUPS)} fail, or none")
    for field, summary in _SWITCHES.items():
        add("--" + field.replace("_", "-"), action=argparse.BooleanOptionalAction, help=summary)


def add_publish_flag(parser: argparse.ArgumentParser) -> None:
    summary = "let the host reach this port inside, by the port HOST of its 127.0.0.1 (default: a free one)"
    parser.add_argument("--publish", action="append", default=[], metavar="[HOST:]PORT", help=summary)


def policy_from(args: argparse.Namespace, base: SandboxPolicy | None = None) -> SandboxPolicy:
    """`base`, or else the profile, with the flags laid over it.

    From here on, warnings go to stderr, or with --quiet nowhere.
    """
    warn: Callable[[str], None] = (lambda text: None) if args.quiet else complain
    warnings.redirect(warn)
    profile = _isolated(args, base or _profile(args))
    changes = limits_from(args) | _network(args, profile)
    changes |= {field: getattr(args, field) for field in _SWITCHES if getattr(args, field) is not None}
    changes |= {
        field: getattr(args, field) for field in ("priority", "image", "hostname") if getattr(args, field) is not None
    }
    if args.home is not None:
        changes["home"] = _home(args)
    if args.workdir is not None:
        changes["workdir"] = paths.whole_path("--workdir", args.workdir)
    for field in ("kill_on", "deny_syscalls"):
        if given := getattr(args, field):
            changes[field] = [word for word in words_in(given) if word != "none"]
    if args.keep_env:
        names = words_in(args.keep_env)
        inherited = () if "none" in names else kept_variables(profile.replace(image=None)) or ()
        changes["keep_env"] = (*inherited, *(name for name in names if name != "none"))
    policy = profile.replace(**changes)
    for executable in args.python:
        policy = policy.with_python(_own_python() if executable is None else os.path.expanduser(executable))
    return policy


def pool_from(args: argparse.Namespace) -> Pool | None:
    if args.pool is None:
        return None
    from governor.config import load_config

    return load_config(args.config).pool(args.pool)


def _profile(args: argparse.Namespace) -> SandboxPolicy:
    name: str = args.profile
    if args.profile is None:
        name = "workspace" if _needs_isolation(args) else args.default_profile
    # Of the built-in names, a config file may take only `workspace`, so the others need no file to be read.
    if args.config is None and name in ("default", "strict", "off"):
        return PROFILES[name]
    from governor.config import load_config

    return load_config(args.config).profile(name, with_home=args.with_home)


def _needs_isolation(args: argparse.Namespace) -> bool:
    shapes_view = args.ro or args.rw or args.cow or args.python or args.hide or args.protect_git or args.readonly_root
    shapes_view = shapes_view or _home(args) is not None
    is_named = args.image is not None or args.hostname is not None
    closes_network = args.network is False or args.allow_host or args.host_port or args.secret
    return bool(args.isolate or args.landlock or is_named or args.deny_syscalls or shapes_view or closes_network)


def _home(args: argparse.Namespace) -> str | None:
    return None if args.home is None or args.home.strip().lower() in NO_LIMIT else str(args.home)


def _network(args: argparse.Namespace, profile: SandboxPolicy) -> dict[str, Any]:
    has_openings = args.allow_host or args.host_port or args.secret
    if args.network and has_openings:
        raise SandboxPolicyError(
            "--network opens all of it, so it can't go with --secret, --allow-host or --host-port. Drop one."
        )
    if args.network and profile.secrets:
        raise SandboxPolicyError(
            "--network goes round the proxy, which this profile's secrets need. Use --allow-host '*'."
        )
    if args.network:
        return {"deny_network": False, "allow_hosts": (), "host_ports": ()}
    if args.network is None and not has_openings:
        return {}
    try:
        ports = [parse_number(word) for word in words_in(args.host_port)]
    except SandboxPolicyError as error:
        raise SandboxPolicyError(f"--host-port: {error} Give a port alone, such as 11434.") from None
    return {
        "deny_network": True,
        "allow_hosts": (*profile.allow_hosts, *words_in(args.allow_host)),
        "host_ports": (*profile.host_ports, *ports),
        "secrets": (*profile.secrets, *map(_secret, args.secret)),
    }


def _secret(text: str) -> tuple[str, list[str]]:
    name, has_hosts, hosts = text.partition("@")
    if not has_hosts or "=" in name:  # It may hold the key itself, so it isn't shown.
        raise SandboxPolicyError("--secret takes NAME@HOST, such as API_KEY@api.example.com. The value is your NAME's.")
    return name, words_in([hosts])


def _isolated(args: argparse.Namespace, profile: SandboxPolicy) -> SandboxPolicy:
    """The profile with the kind of isolation, the binds and the hidden paths that the flags ask for."""
    if not _needs_isolation(args):
        return profile
    binds = {
        kind: [paths.split_bind(f"--{kind}", text) for text in getattr(args, kind)] for kind in ("ro", "rw", "cow")
    }
    for kind, pairs in () if args.with_home else binds.items():
        for host, _ in pairs:
            refuse_home(f"--{kind}", host, "--with-home")
    moved = [(host, inside) for pairs in binds.values() for host, inside in pairs if inside is not None]
    # A profile that doesn't isolate has no view of its own, and no program would run in an empty one.
    system = () if isolates(profile) else PROFILES["strict"].bind_ro
    policy = profile.replace(
        use_bubblewrap=args.isolate or (not args.landlock and (profile.use_bubblewrap or not profile.use_landlock)),
        use_landlock=args.landlock or profile.use_landlock,
        bind_ro=(*system, *profile.bind_ro),
        hide=(*profile.hide, *(paths.whole_pattern("--hide", text) for text in args.hide)),
    ).with_binds(**{kind: [host for host, _ in pairs] for kind, pairs in binds.items()}, with_home=True)
    return policy.replace(bind_at=(*(pair for pair in profile.bind_at if pair[0] not in dict(moved)), *moved))


def words_in(values: list[str]) -> list[str]:
    return [word.strip() for value in values for word in value.split(",")]


def _own_python() -> str:
    """The one that the user would get, which is not ours where Governor was installed as a tool."""
    import shutil

    return shutil.which("python3") or sys.executable
