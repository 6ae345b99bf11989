"""Whether this host has Landlock, and the fix where it hasn't."""

from __future__ import annotations

import errno
import os
import sys

from governor._isolation.landlock.ruleset import abi_version
from governor._isolation.syscalls import MACHINES
from governor.errors import SandboxNotAvailable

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
        return abi_version()
    except OSError as error:
        fix = _FIXES.get(error.errno or 0, _FIXES[errno.ENOSYS])
        raise SandboxNotAvailable(f"This host has no Landlock ({error.strerror}). {fix}") from None
