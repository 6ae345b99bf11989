"""`governor open`. A sandbox ends with the process that made it, so a detached fork of ours makes it and stays.

1. The maker opens the sandbox. It still has our stderr, for its warnings and errors.
2. It lets go of stderr, and sends us the id.
3. We print the id, and confirm that. If we end without confirming, nobody has the id, and the maker ends too.
"""

from __future__ import annotations

import argparse
import os
import socket
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from governor._client.sandbox_core import lease_of
from governor._policy.limits import checked
from governor._policy.ports import checked_published, published
from governor._state.location import state_dir
from governor._text.names import quoted
from governor._text.warnings import say
from governor.cli import command_flags, complain, descriptors, flags, starting_point
from governor.errors import EXPECTED, SandboxNotAvailable, SandboxPolicyError
from governor.pool import with_shared_queue
from governor.sandbox import Sandbox

_COMPLAINED = 3  # The maker's exit status when it has said what went wrong.


def add_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    parser.usage = "governor open [OPTIONS]"
    parser.epilog = "Run commands in it with `governor exec ID -- COMMAND...`, and end it with `governor kill ID`."
    parser.add_argument(
        "--idle", default="1h", metavar="TIME", help="end it this long after its last command, or none (default: 1h)"
    )
    starting_point.add_flag(parser)
    flags.add_policy_flags(parser, default_profile="workspace")
    flags.add_publish_flag(parser)


def run(args: argparse.Namespace) -> int:
    policy, pool = flags.policy_from(args), flags.pool_from(args)
    policy, snapshot = starting_point.chosen(args.snapshot, policy)
    ports = checked_published(args.publish, policy.deny_network)
    make = partial(
        Sandbox,
        policy,
        extra_env=command_flags.extra_env_from(args),
        agent=args.agent,
        pool=with_shared_queue(pool) if pool else None,
        backend=args.backend,
        idle_seconds=_idle_seconds(args.idle),
        snapshot=snapshot.id if snapshot else None,
    )
    if sys.stdout is None:
        raise SandboxPolicyError("stdout is closed, so nobody would learn the sandbox's id.")
    descriptors.fill_closed_streams()
    ours, theirs = socket.socketpair()
    if (pid := os.fork()) == 0:
        ours.close()
        _be_maker(lambda: _publishing(make(), ports), theirs)
    theirs.close()
    with ours:
        if sandbox_id := ours.recv(100):
            print(sandbox_id.decode(), flush=True)
            ours.send(b"!")
            return 0
    if os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == _COMPLAINED:
        return 1
    raise SandboxNotAvailable("The process that was to hold the sandbox died while it opened. Try it again.")


def _publishing(box: Sandbox, ports: tuple[tuple[int, int], ...]) -> Sandbox:
    try:
        for port, host_port in ports:
            say(published(port, box.publish(port, host_port=host_port or None)))
    except EXPECTED:
        box.close()
        raise
    return box


def _idle_seconds(text: str) -> Any:
    try:
        return checked("wall_seconds", text)
    except SandboxPolicyError:
        raise SandboxPolicyError(f"--idle takes a time above 0, such as 1h, or none, not {quoted(text)}.") from None


def _be_maker(make: Callable[[], Sandbox], parent: socket.socket) -> NoReturn:
    status = 1
    try:
        os.setsid()
        # Governor's helpers would inherit these too, and `$(governor open)` waits until nobody holds its pipe.
        for fd in set(descriptors.inherited()) - {0, 1, 2}:
            os.close(fd)
        descriptors.point_at_nothing(0, 1)
        threading.Thread(target=_die_unless_confirmed, args=[parent], daemon=True).start()
        box = make()
        if os.environ.get("GOVERNOR_STATE_DIR"):
            os.environ["GOVERNOR_STATE_DIR"] = state_dir()  # It may be relative to the folder that we now leave.
        os.chdir("/")
        descriptors.point_at_nothing(2)
        parent.send(box.id.encode())
        lease_of(box).gone()
        status = 0
    except EXPECTED as error:
        complain(error)
        status = _COMPLAINED
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        os._exit(status)


def _die_unless_confirmed(parent: socket.socket) -> None:
    try:
        if parent.recv(1):
            return
    except ConnectionError:
        pass
    os._exit(1)
