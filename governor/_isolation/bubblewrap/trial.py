"""Starting bwrap with no program to run, and whether it works here. It can be installed and yet be refused."""

from __future__ import annotations

import os
import time

from governor._isolation.bubblewrap.abilities import abilities_of
from governor._linux.spawn import Child
from governor._protocol.specs import BoxSpec
from governor._text.names import printable

_NO_SUCH_PROGRAM = "/proc/governor-none"
_RETRY_S = 30  # A refusal can pass, as when the user's namespaces had run out.

_tried: dict[tuple[object, ...], tuple[float, str | None]] = {}  # When to try again, and the obstacle.


def start_bwrap(
    bwrap: str,
    options: list[str],
    complaint_fd: int,
    console_fd: int | None = None,
    user_namespace_fd: int | None = None,
) -> int:
    """It sets up a sandbox for a program that doesn't exist, and then fails by naming that program.

    If its output is a terminal, bwrap binds that at /dev/console.
    """
    # With --as-pid-1 it starts no init of its own. It gets no variables, or LD_PRELOAD would run code on the host.
    argv = list(map(os.fsencode, (bwrap, *options, "--as-pid-1", "--", _NO_SUCH_PROGRAM)))
    child = Child(argv[0], argv, {})
    child.fds, child.oom_score = {2: complaint_fd} | ({} if console_fd is None else {1: console_fd}), None
    # A setuid bwrap would make namespaces that belong to root, which the spawner could not join.
    child.forbids_new_privileges = abilities_of(bwrap).is_setuid
    child.user_namespace_fd = user_namespace_fd
    return child.start_in(None)


def obstacle_to_bubblewrap(spec: BoxSpec) -> str | None:
    """A clause that says why it can't be used. A keeper tries each bwrap that works only once."""
    if spec.bwrap is None:
        return "bwrap is not on PATH"
    key = (spec.bwrap, abilities_of(spec.bwrap), spec.policy.deny_network)
    if time.monotonic() > _tried.get(key, (0, None))[0]:
        complaint = _complaint_of(spec.bwrap, spec.policy.deny_network)
        if _NO_SUCH_PROGRAM in complaint:
            _tried[key] = float("inf"), None
        else:
            cause = printable(" ".join(complaint.split())).removeprefix("bwrap: ").partition(". ")[0].rstrip(".")
            _tried[key] = time.monotonic() + _RETRY_S, f"bubblewrap can't run here ({cause or 'it gave no reason'})"
    return _tried[key][1]


def _complaint_of(bwrap: str, deny_network: bool) -> str:
    options = ["--unshare-pid", "--unshare-ipc", "--unshare-uts", *["--unshare-net"] * deny_network]
    ours, theirs = os.pipe()
    with open(ours, "rb") as errors:
        try:
            pid = start_bwrap(bwrap, [*options, "--json-status-fd", "1", "--proc", "/proc", "--dev", "/dev"], theirs)
        except OSError as error:
            return str(error.strerror)
        finally:
            os.close(theirs)
        complaint = errors.read(500)
    os.waitpid(pid, 0)
    return complaint.decode(errors="replace")
