"""What a run can leave behind, in the kernel, in systemd and in the caller."""

import os
import threading
from pathlib import Path

import psutil

from support import host
from support.programs import survivors


def cgroups(word):
    """The cgroup folders whose name holds `word`, which is a run's id or a pool's name."""
    if not host.runs_kernel_tests():
        return []
    return [Path(folder) for folder, _, _ in os.walk(host.CGROUPS) if word in os.path.basename(folder)]


def units(word):
    """Governor's units, failed ones included, whose name or description holds `word`."""
    listing = host.systemctl("list-units", "--all", "--full", "--plain", "--no-legend", "governor*")
    return [line for line in listing.splitlines() if word in line]


def remains(backend, word):
    """Every agent process, and the cgroups and units that `word` finds. A live run's is never empty."""
    return survivors() + cgroups(word) + (units(word) if backend == "systemd" else [])


def runs_left(backend, agent):
    """The same for many runs of one agent, whose ids may be unknown."""
    if backend == "cgroup":
        return survivors() + list(host.enter_delegated_scope().glob("governor-*"))
    return survivors() + (units(agent) if backend == "systemd" else [])


def is_dead(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def helpers(name):
    """This process's live descendants of one name, such as `governor-keeper`."""
    found = []
    for process in psutil.Process().children(recursive=True):
        try:
            if process.name() == name and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
        except psutil.NoSuchProcess:
            pass
    return found


def keeper_of(handle):
    return next(parent for parent in psutil.Process(handle.pid).parents() if parent.name() == "governor-keeper")


def footprint():
    """Counts that must not grow with the number of runs. Zombies are among the descendants."""
    keepers = helpers("governor-keeper")
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": threading.active_count(),
        "descendants": len(psutil.Process().children(recursive=True)),
        "keeper descriptors": max((_descriptors(keeper.pid) for keeper in keepers), default=0),
    }


def _descriptors(pid):
    try:
        return len(os.listdir(f"/proc/{pid}/fd"))
    except OSError:
        return 0


def growth(baseline):
    return {name: (baseline[name], count) for name, count in footprint().items() if count > baseline[name]}
