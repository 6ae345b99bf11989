"""Finding a cgroup that is ours to divide, and making it ready for children."""

from __future__ import annotations

import errno
import os
import sys

from governor._limits.bus import Bus, BusError
from governor._limits.cgroup import CgroupBackend
from governor._limits.container import make_runs_folder
from governor._linux import procfs
from governor._linux.cgroupfs.group import Group
from governor._linux.cgroupfs.mount import Mount, find_mount
from governor._linux.container import limits_over
from governor._text.names import INIT_NAME, KEEPER_NAME, SPAWNER_NAME, TEMPLATE_NAME
from governor.errors import SandboxNotAvailable

_CALLER_LEAF = "governor-caller"


def delegated_backend(mount: Mount, caller_pid: int, needs_both: bool) -> CgroupBackend:
    """Return a backend on a delegated cgroup, or raise SandboxNotAvailable with the cause.

    With `needs_both`, the cgroup must have both the memory and the pids controller.
    """
    if named := os.environ.get("GOVERNOR_CGROUP_ROOT"):
        root, reason = os.path.realpath(named), f"GOVERNOR_CGROUP_ROOT names {named}."
        holder = find_mount(holding=root)
        if holder is None or not os.path.exists(root + "/cgroup.controllers"):
            raise SandboxNotAvailable(
                f"GOVERNOR_CGROUP_ROOT is {named}, which is not a cgroup-v2 folder. Name a delegated one, or unset it."
            )
        mount = holder
    else:
        root = _own_delegated_folder(mount, caller_pid)
        reason = f"This process's own cgroup, {root}, is delegated to it."
    with Group(root) as group:
        controllers = group.controllers()
        present = [name in controllers for name in ("memory", "pids")]
        if not (all(present) if needs_both else any(present)):
            raise LacksControllers(
                f"{root} lacks the memory or the pids controller: it has {' and '.join(controllers) or 'neither'}. "
                "Add them to its parent's cgroup.subtree_control."
            )
        _check_access(mount, root)
        if group.controllers("cgroup.subtree_control") != controllers:
            _hand_down(group, controllers, caller_pid)
    container = limits_over(root)
    backend = CgroupBackend(mount, make_runs_folder(root, controllers) if container else root, controllers)
    backend.container = container
    backend.reason = reason
    return backend


class LacksControllers(SandboxNotAvailable):
    """The folder is a cgroup, but not one that `auto` would take."""


def _own_delegated_folder(mount: Mount, caller_pid: int) -> str:
    folder = (mount.folder_of(caller_pid) or "").removesuffix("/" + _CALLER_LEAF)
    if folder and os.access(folder, os.W_OK) and _is_delegated(mount, folder):
        return folder
    if folder and os.access(unit_folder := os.path.dirname(folder), os.W_OK) and _is_delegated_subgroup(folder):
        return unit_folder
    raise SandboxNotAvailable(
        "No cgroup is delegated to this process. Run it in a unit with Delegate=yes or in a container with a "
        "writable cgroup, or name a delegated folder in GOVERNOR_CGROUP_ROOT."
    )


def _is_delegated(mount: Mount, folder: str) -> bool:
    if folder == mount.point:
        # The root cgroup of a container has this file, and the host's real root does not.
        return os.path.exists(folder + "/cgroup.type")
    if sys.platform == "linux":
        for attribute in ("user.delegate", "trusted.delegate"):
            try:
                if os.getxattr(folder, attribute) == b"1":
                    return True
            except OSError:
                pass
    unit = os.path.basename(folder)
    if not unit.endswith((".service", ".scope")) or os.geteuid() == 0:
        return False
    if f"/user@{os.geteuid()}.service/" not in folder:
        return True  # The system manager makes a cgroup writable for a user only when it delegates that cgroup.
    # All the cgroups of a user's manager are writable for that user, and it marks none as delegated, so the manager has
    # to be asked. pystemd is avoided, because importing it would double the size of each keeper.
    try:
        return Bus(avoid_pystemd=True).is_delegated(unit)
    except BusError:
        return False


def _is_delegated_subgroup(folder: str) -> bool:
    """Whether DelegateSubgroup= put the caller here, so that its unit's own cgroup is free to have children."""
    unit_folder, name = os.path.split(folder)
    unit = os.path.basename(unit_folder)
    # The cgroup of user@.service belongs to the user's systemd manager.
    if not unit.endswith(".service") or unit.startswith("user@"):
        return False
    try:
        return Bus(avoid_pystemd=True, is_system="/user@" not in folder).delegated_subgroup(unit) == name
    except BusError:
        return False


def _check_access(mount: Mount, root: str) -> None:
    if not os.access(root, os.W_OK):
        raise SandboxNotAvailable(f"This user may not write to {root}. Have it delegated, or name another cgroup.")
    own = mount.folder_of("self")
    if own is None or not os.access(os.path.commonpath([own, root]) + "/cgroup.procs", os.W_OK):
        raise SandboxNotAvailable(
            f"This process is in {own or 'another cgroup tree'}, and the kernel won't let it start others in {root}. "
            "Start it inside that cgroup, or use the systemd backend."
        )


def _hand_down(root: Group, controllers: tuple[str, ...], caller_pid: int) -> None:
    """Enable the controllers for the root's children.

    The kernel refuses that while the cgroup itself holds processes, so the caller and its helpers move to a leaf first.
    """
    for _ in range(20):  # This is retried, because the caller may be forking helpers meanwhile.
        # Processes are looked for before the write. With processes in the cgroup, the kernel would accept some
        # controllers and turn it into a threaded domain.
        pids = root.own_pids() if root.read("cgroup.type") else []
        if others := [pid for pid in pids if not _is_ours(pid, caller_pid)]:
            raise SandboxNotAvailable(
                f"{len(others)} other processes share the cgroup {root.path}, which keeps it from having limited "
                f"children. Move them aside: mkdir {root.path}/init && xargs -rn1 <{root.path}/cgroup.procs "
                f">{root.path}/init/cgroup.procs; export GOVERNOR_CGROUP_ROOT={root.path}"
            )
        try:
            if pids:
                os.makedirs(f"{root.path}/{_CALLER_LEAF}", exist_ok=True)
                with Group(f"{root.path}/{_CALLER_LEAF}") as leaf:
                    for pid in pids:
                        leaf.admit(pid)
            root.hand_down(controllers)
            return
        except OSError as error:
            failure = error
            if error.errno not in (errno.EBUSY, errno.ESRCH):
                break
    raise SandboxNotAvailable(f"{root.path} can't give controllers to its children: {failure.strerror}.")


def _is_ours(pid: int, caller_pid: int) -> bool:
    if pid == caller_pid:
        return True
    found = procfs.process(pid)
    if found is None:
        return pid != 0  # The process has exited, unless its pid is 0, which stands for one in another PID namespace.
    return procfs.name(pid) in (TEMPLATE_NAME, KEEPER_NAME, SPAWNER_NAME, INIT_NAME) and _is_ours(
        found.parent, caller_pid
    )
