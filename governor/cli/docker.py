"""`governor docker`: serve Docker's Engine API, for one command or until a signal comes."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import importlib.util
import json
import os
import resource
import signal
from typing import TYPE_CHECKING

import psutil

from governor._engine.report import Listing, Report
from governor._engine.settings import CONTAINER_DEFAULTS
from governor._linux.calls import die_with_parent
from governor._linux.container import limits_over
from governor._text.names import printable
from governor.cli import command_flags, complain, flags
from governor.errors import SandboxNotAvailable, SandboxPolicyError
from governor.policy import SandboxPolicy
from governor.pool import Pool, enter_on

if TYPE_CHECKING:
    from governor._engine.engine import Engine

SPOILED = 75  # This is EX_TEMPFAIL, which tells a scheduler to try again.
_POOL_SHARE = 0.8
_MOST_SHOWN = 20
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
# Each container has these of its own, or they make no sense for one.
_REFUSED_FLAGS = ("image", "hostname", "workdir", "home", "cow", "landlock", "python", "kill_on", "grace_seconds")


def add_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    parser.usage = "governor docker [OPTIONS] -- COMMAND...\n       governor docker [OPTIONS] --listen SOCKET"
    parser.epilog = "The limits and the isolation are the containers' defaults. The command itself runs as it is."
    parser.add_argument("--listen", metavar="SOCKET", help="serve at this path, and keep the containers when stopped")
    parser.add_argument("--report", metavar="FILE", help="write what was spoiled, killed, held and refused, as JSON")
    flags.add_policy_flags(parser, default_profile="no budgets")
    parser.add_argument("argv", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    argv = args.argv[1:] if args.argv[:1] == ["--"] else args.argv
    if not argv and args.listen is None:
        raise SandboxPolicyError("Give a command after `--`, or a socket's path to --listen.")
    if importlib.util.find_spec("aiohttp") is None:
        raise SandboxNotAvailable("The engine needs aiohttp. In a clone of Governor, run: pip install '.[docker]'")
    from governor._engine.engine import Engine, agent_by_name

    engine = Engine(
        _policy(args),
        pool=flags.pool_from(args) or _usual_pool(),
        backend=args.backend,
        agent_of=agent_by_name if args.agent is None else lambda container: f"{args.agent}/{container.name}",
        listen=None if args.listen is None else os.path.expanduser(args.listen),
    )
    with contextlib.ExitStack() as stack:
        # It is opened first, so that a bad path is not found out after hours of work.
        report_file = None if args.report is None else stack.enter_context(open(args.report, "w"))
        status = asyncio.run(_serve(engine, argv, args.quiet))
        _tell(engine.report, is_lasting=args.listen is not None, is_quiet=args.quiet)
        if report_file:
            print(json.dumps(engine.report.to_dict(), indent=2), file=report_file)
    return SPOILED if status == 0 and engine.report.spoiled.count else status


def _policy(args: argparse.Namespace) -> SandboxPolicy:
    for name in _REFUSED_FLAGS:
        if getattr(args, name):
            flag = "--" + name.removesuffix("_seconds").replace("_", "-")
            raise SandboxPolicyError(f"{flag} can't be a default for containers. Leave it out.")
    if args.network:
        raise SandboxPolicyError(
            "--network is not needed: a container reaches every public host, and can ask for `host`."
        )
    args.isolate = True
    policy = flags.policy_from(args, base=CONTAINER_DEFAULTS if args.profile is None else None)
    has_closed_profile = args.profile is not None and policy.deny_network
    if not policy.allow_hosts and args.network is None and not has_closed_profile:
        policy = policy.replace(deny_network=True, allow_hosts=["*:*"])
    return policy.replace(env=dict(policy.env) | command_flags.extra_env_from(args))


def _usual_pool() -> Pool:
    """All of a user's engines share it. Inside a container or a slice, the host's memory is what that may use."""
    limits = [gauge.limit() for gauge in limits_over() if gauge.resource == "memory"]
    memory_bytes = min([psutil.virtual_memory().total, *filter(None, limits)])
    return Pool("docker", memory_bytes=int(memory_bytes * _POOL_SHARE))


async def _serve(engine: Engine, argv: list[str], is_quiet: bool) -> int:
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in _STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    assert engine.pool
    async with contextlib.AsyncExitStack() as stack:
        # This shows at once whether the backend works. And the cgroup backend moves this process to a cgroup of its own
        # when it is first used, which it can't do once the command shares ours.
        await enter_on(engine.pool, engine.backend)
        stack.push_async_exit(engine.pool)
        await stack.enter_async_context(engine)
        if argv:
            return await _run_command(argv, engine.client_environment(), signals)
        _allow_many_files()
        if not is_quiet:
            complain(f"serving. Use it with: export DOCKER_HOST={engine.docker_host} DOCKER_BUILDKIT=0")
        await signals.get()
        return 0


async def _run_command(argv: list[str], environment: dict[str, str], signals: asyncio.Queue[int]) -> int:
    """The engine outlives a signal, since the command needs it to clean up."""
    try:
        # A harness that outlived a killed engine would go on, and score every task that it has left as failed.
        process = await asyncio.create_subprocess_exec(
            *argv, env=environment, close_fds=False, preexec_fn=die_with_parent
        )
    except OSError as error:
        complain(error)
        return 127 if isinstance(error, FileNotFoundError) else 126
    _allow_many_files()

    async def pass_signals_on() -> None:
        while True:
            number = await signals.get()
            if number not in (signal.SIGINT, signal.SIGQUIT) or not _is_in_foreground():
                with contextlib.suppress(ProcessLookupError):
                    process.send_signal(number)

    passer = asyncio.create_task(pass_signals_on())
    status = await process.wait()
    passer.cancel()
    return status if status >= 0 else 128 - status


def _is_in_foreground() -> bool:
    """If so, the terminal has sent Ctrl-C to the command as well."""
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _allow_many_files() -> None:
    """Each container takes several descriptors. This comes after the command's start, which keeps its own limit."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _tell(report: Report, is_lasting: bool, is_quiet: bool) -> None:
    if not is_quiet:
        if report.containers_left:
            verb = "kept, stopped" if is_lasting else "removed"
            complain(f"containers that were left and are now {verb}: {report.containers_left}")
        _list("containers were held while the pool had no memory to lend", report.held, "for {held_s:.1f} s")
        _list("commands met a limit that their container had not asked for", report.killed, "{limits}: {message}")
        if report.denied:
            places = [f"{host}:{port}" for host, port in report.denied]
            more = f" and {len(places) - _MOST_SHOWN} more" if len(places) > _MOST_SHOWN else ""
            complain(f"refused hosts: {', '.join(places[:_MOST_SHOWN])}{more}. --allow-host allows one.")
    _list("containers were spoiled by the host, and not by their task", report.spoiled, "{message}")
    if report.spoiled.count:
        complain("Run their tasks again. A harness that resumes may keep their scores, so delete those results first.")


def _list(heading: str, listing: Listing, form: str) -> None:
    if not listing.count:
        return
    lines = [f"these {heading} ({listing.count}):"]
    lines += [printable(f"  {entry['container']}: {form.format_map(entry)}") for entry in listing.entries[:_MOST_SHOWN]]
    if listing.count > _MOST_SHOWN:
        lines.append(f"  and {listing.count - _MOST_SHOWN} more, which --report lists")
    complain("\n".join(lines))
