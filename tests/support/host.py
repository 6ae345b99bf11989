"""What this host offers the tests. Run as a script, it exits 0 if kernel tests can run natively."""

import ctypes
import functools
import os
import subprocess
import sys
import time
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
CGROUPS = Path("/sys/fs/cgroup")
IS_ROOT = os.geteuid() == 0
IN_GUEST = Path("/etc/systemd/system/guest.service").exists() and Path("/opt/governor") == CHECKOUT
_MANAGER = "--system" if IS_ROOT else "--user"


def systemctl(*arguments):
    """Ask this user's manager, which for root is the system's, and return its answer."""
    command = ["systemctl", _MANAGER, "--no-pager", *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@functools.cache
def runs_kernel_tests():
    try:
        if not {"cpu", "memory", "pids"} <= set((CGROUPS / "cgroup.controllers").read_text().split()):
            return False
        return Path("/run/systemd/system").is_dir() and bool(systemctl("show", "-p", "Version"))
    except (OSError, subprocess.CalledProcessError):
        return False


def has_swap():
    return len(Path("/proc/swaps").read_text().splitlines()) > 1


def has_multi_gen_lru():
    switch = Path("/sys/kernel/mm/lru_gen/enabled")
    return switch.exists() and bool(int(switch.read_text(), 16) & 1)


def landlock_abi():
    """The kernel's own answer. landlock_create_ruleset has the same number on every machine."""
    create_ruleset, ask_for_version = 444, 1
    return ctypes.CDLL(None).syscall(*map(ctypes.c_long, (create_ruleset, 0, 0, ask_for_version)))


def scaled(full, in_guest):
    """The size of a test that emulation makes too slow. FULL_SIZE=1 gives the full one in the guest too."""
    return in_guest if IN_GUEST and not os.environ.get("FULL_SIZE") else full


def cgroup_of(pid="self"):
    return CGROUPS / Path(f"/proc/{pid}/cgroup").read_text().split("0::/")[1].strip()


@functools.cache
def enter_delegated_scope():
    """Move this process into `<scope>/tests` of a new delegated scope, and return the empty `<scope>/runs`."""
    unit = f"tests-of-governor-{os.getpid()}.scope"
    properties = f"4 PIDs au 1 {os.getpid()} Delegate b true TasksMax t {2**64 - 1} CollectMode s inactive-or-failed"
    call = "org.freedesktop.systemd1 /org/freedesktop/systemd1 org.freedesktop.systemd1.Manager StartTransientUnit"
    subprocess.run(f"busctl {_MANAGER} -q call {call} ssa(sv)a(sa(sv)) {unit} fail {properties} 0".split(), check=True)
    deadline = time.monotonic() + 60
    while (scope := cgroup_of()).name != unit:
        assert time.monotonic() < deadline, f"systemd did not move the tests into {unit}"
        time.sleep(0.02)
    # A job's end is not awaited above, and systemd may still be setting the scope up.
    systemctl("start", unit)
    (scope / "tests").mkdir()
    (scope / "tests/cgroup.procs").write_text(str(os.getpid()))
    (scope / "cgroup.subtree_control").write_text("+cpu +memory +pids" + " +io" * IS_ROOT)
    (scope / "runs").mkdir()
    return scope / "runs"


if __name__ == "__main__":
    sys.exit(not runs_kernel_tests())
