"""Why bwrap won't run here, and the fix."""

from __future__ import annotations

import os
import sys

from governor._isolation.bubblewrap.abilities import Abilities
from governor._kernel.files import read
from governor._values.names import printable
from governor.errors import SandboxNotAvailable

_NO_SUCH_PROGRAM = "/proc/governor-probe"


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


def diagnose(bwrap: str, arguments: list[str], program: str, has_shed_setuid: bool = False) -> SandboxNotAvailable:
    """bwrap's complaint went to the agent's stderr, so set up the same sandbox again, with no program, to hear it."""
    complaint = _output_of([bwrap, *arguments, "--", _NO_SUCH_PROGRAM])
    version = Abilities(_output_of([bwrap, "--version"]).removeprefix("bubblewrap "))
    if version.is_too_old or "Unknown option" in complaint:
        return SandboxNotAvailable(
            f"bubblewrap {version.version} is too old for Governor. Install 0.7 or newer, first on PATH."
        )
    if _NO_SUCH_PROGRAM in complaint and has_shed_setuid:
        return SandboxNotAvailable(
            f"A setuid bubblewrap can hold one run, but a Sandbox needs user namespaces too. {_fix('namespace')}"
        )
    if _NO_SUCH_PROGRAM in complaint:
        return SandboxNotAvailable(
            f"bubblewrap could not start {program!r}, though the sandbox itself works. "
            "Check that the program can run from where it is, and that nofile and fsize_bytes leave bwrap some room."
        )
    complaint = complaint.rstrip(".") or "it gave no reason"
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


def _output_of(argv: list[str]) -> str:
    import subprocess

    try:
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return printable(" ".join((done.stdout + done.stderr).decode(errors="replace").split())[:500])
