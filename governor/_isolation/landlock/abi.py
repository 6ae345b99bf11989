"""Which Landlock ABI this host has, with which ABI each ability arrived, and what an older one leaves open."""

from __future__ import annotations

import errno
import os
import sys

from governor._isolation.syscalls import MACHINES
from governor._linux.calls import syscall
from governor.errors import SandboxNotAvailable

MOVES = 2  # Linux 5.19
TRUNCATION = 3  # Linux 6.2
DEVICE_CONTROL = 5  # Linux 6.10
SCOPES = 6  # Linux 6.12: signals and abstract Unix sockets
SOCKET_PATHS = 9  # Linux 7.1

CREATE_RULESET = 444  # This call has the same number on every architecture that the filter knows.
_ASK_VERSION = 1

_FIXES = {
    errno.ENOSYS: "Use Linux 5.13 or newer. In a container, use a seccomp profile that allows the landlock calls.",
    errno.EOPNOTSUPP: "Add landlock to lsm= on the kernel's command line, and reboot.",
}


def abi_of_host() -> int:
    if sys.platform != "linux":
        raise SandboxNotAvailable("use_landlock needs Linux. Run in a Linux VM, or use a policy without it.")
    machine = os.uname().machine
    if machine not in MACHINES or sys.maxsize < 1 << 32:
        raise SandboxNotAvailable(
            f"Landlock isolation needs a 64-bit Python on x86-64 or arm64, and this is {machine}. Use bubblewrap."
        )
    try:
        return syscall(CREATE_RULESET, 0, 0, _ASK_VERSION)
    except OSError as error:
        fix = _FIXES.get(error.errno or 0, _FIXES[errno.ENOSYS])
        raise SandboxNotAvailable(f"This host has no Landlock ({error.strerror}). {fix}") from None


def left_open(abi: int) -> list[str]:
    """What an agent can still do outside its view."""
    gaps = [
        "see which paths exist",
        "list processes, and use /dev/shm, System V IPC and its user's terminals",
    ]
    if abi < SCOPES:
        gaps.append("signal its user's other processes")
    if abi < SOCKET_PATHS:
        gaps.append("send datagrams to Unix sockets, such as the journal's")
    return gaps


def broken(abi: int) -> list[str]:
    """What fails inside the view."""
    losses = ["/tmp by that name", "io_uring", "loopback under deny_network"]
    if abi < MOVES:
        losses.append("renaming or linking a file into another folder")
    if abi < TRUNCATION:
        losses.append("truncate(2) by path")
    if abi < SOCKET_PATHS:
        losses.append("Unix sockets other than socketpair")
    return losses
