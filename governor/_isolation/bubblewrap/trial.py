"""Whether bwrap works here, for a policy that can fall back. It can be installed and yet refused its namespaces."""

from __future__ import annotations

import os
import time

from governor._isolation.bubblewrap.abilities import abilities_of
from governor._kernel import calls
from governor._values.names import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from governor._protocol.specs import BoxSpec

_NO_SUCH_PROGRAM = "/proc/governor-trial"
_RETRY_S = 30  # A refusal can pass, as when the user's namespaces had run out.

_tried: dict[tuple[object, ...], tuple[float, str | None]] = {}  # When to try again, and the obstacle.


def obstacle_to_bubblewrap(spec: BoxSpec) -> str | None:
    """A clause that says why it can't be used. A keeper tries each bwrap that works only once."""
    if spec.bwrap is None:
        return "bwrap is not on PATH"
    abilities = abilities_of(spec.bwrap)
    sheds_setuid = abilities.is_setuid and spec.is_lasting
    key = (spec.bwrap, abilities, spec.policy.deny_network, sheds_setuid)
    if time.monotonic() > _tried.get(key, (0, None))[0]:
        complaint = _complaint_of(spec.bwrap, spec.policy.deny_network, sheds_setuid)
        if _NO_SUCH_PROGRAM in complaint:
            _tried[key] = float("inf"), None
        else:
            cause = printable(" ".join(complaint.split())).removeprefix("bwrap: ").partition(". ")[0].rstrip(".")
            _tried[key] = time.monotonic() + _RETRY_S, f"bubblewrap can't run here ({cause or 'it gave no reason'})"
    return _tried[key][1]


def _complaint_of(bwrap: str, deny_network: bool, sheds_setuid: bool) -> str:
    """Set up a sandbox for a program that doesn't exist. If bwrap names that program, all else has worked."""
    # With --as-pid-1 it starts no init, which could outlive it and be taken for a process of the run.
    argv = [bwrap, "--unshare-pid", "--as-pid-1", "--unshare-ipc", "--unshare-uts", *["--unshare-net"] * deny_network]
    argv += ["--json-status-fd", "1", "--proc", "/proc", "--dev", "/dev", "--", _NO_SUCH_PROGRAM]
    ours, theirs = os.pipe()
    with open(ours, "rb") as errors:
        try:
            if not (pid := os.fork()):
                try:
                    os.dup2(theirs, 2)
                    if sheds_setuid:
                        calls.forbid_new_privileges()
                    os.execve(bwrap, argv, {})
                finally:
                    os._exit(127)
        finally:
            os.close(theirs)
        complaint = errors.read(500)
    os.waitpid(pid, 0)
    return complaint.decode(errors="replace")
