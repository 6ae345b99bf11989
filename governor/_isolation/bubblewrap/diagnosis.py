"""Why bwrap won't run here, and the fix."""

from __future__ import annotations

import os
import sys

from governor._isolation.bubblewrap.abilities import Abilities
from governor._linux.files import read
from governor._text.names import printable
from governor.errors import SandboxNotAvailable


def find_bwrap() -> str:
    import shutil

    if sys.platform != "linux":
        raise SandboxNotAvailable("use_bubblewrap needs Linux. Run in a Linux VM, or use a policy without it.")
    path = shutil.which("bwrap")
    if path is None:
        raise SandboxNotAvailable(
            "use_bubblewrap needs bwrap, which is not on PATH. "
            "Install it: `apt install bubblewrap` or `dnf install bubblewrap`."
        )
    return os.path.abspath(path)


def diagnose(output: bytes, abilities: Abilities) -> SandboxNotAvailable:
    """`output` is what bwrap printed when it failed."""
    complaint = printable(" ".join(output.decode(errors="replace").split())).rstrip(".") or "it gave no reason"
    if abilities.is_too_old or "Unknown option" in complaint:
        return SandboxNotAvailable(
            f"bubblewrap {abilities.version} is too old for Governor. Install 0.7 or newer, first on PATH."
        )
    if abilities.is_setuid and "namespace" in complaint:
        return SandboxNotAvailable(
            f"Governor needs user namespaces, even with a setuid bubblewrap. {_fix(complaint)} "
            "Or set use_landlock=True (--landlock), which needs none."
        )
    return SandboxNotAvailable(f"bubblewrap could not set up the sandbox ({complaint}). {_fix(complaint)}")


def _fix(complaint: str) -> str:
    if not any(word in complaint for word in ("namespace", "uid map", "RTM_NEW", "not permitted", "slave")):
        return "Check the policy's binds and working folder, and run `governor doctor`."
    if read("/proc/sys/kernel/apparmor_restrict_unprivileged_userns") == b"1\n":
        return (
            "AppArmor keeps it from user namespaces. Give bwrap a profile that has `userns,`, "
            "or run `sysctl kernel.apparmor_restrict_unprivileged_userns=0` as root."
        )
    if read("/proc/sys/kernel/unprivileged_userns_clone") == b"0\n":
        return "User namespaces are off. As root, run `sysctl kernel.unprivileged_userns_clone=1`."
    if read("/proc/sys/user/max_user_namespaces") == b"0\n" or "ENOSPC" in complaint:
        return "No more user namespaces are allowed. As root, run `sysctl user.max_user_namespaces=15000`."
    return (
        "The host refuses it user namespaces. Start a container with `--security-opt seccomp=unconfined "
        "--security-opt apparmor=unconfined --security-opt systempaths=unconfined`, or run outside it."
    )
