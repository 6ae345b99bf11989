"""What a keeper needs from a backend."""

from __future__ import annotations

from typing import Any, NamedTuple

from governor._limits.container import ContainerGuard, ContainerSampler
from governor._linux.container import Gauge
from governor._linux.disks import Disks
from governor._linux.process_tree import ProcessTree
from governor._linux.spawn import Child, Rlimits
from governor._linux.waiting import Steps
from governor._policy.limits import CGROUP_LIMITS, Ceiling, Limits, PoolCgroup, in_force
from governor.errors import SandboxNotAvailable

Hit = tuple[str, str, int]  # A hit is the limit, whose limit it is, and the count so far.


class Order(NamedTuple):
    """What a box asks of its backend, or what a command asks of its sandbox."""

    run_id: str
    limits: Limits
    title: str = ""  # The title names the agent and its command, for people to read.
    pool: PoolCgroup | None = None
    helper_tasks: int = 0  # This counts the spawner and the init, which a scope has to hold beside the commands.
    has_parts: bool = False
    kill_all_on_oom: bool = False
    require_cgroup: bool = False
    priority: str = "normal"
    disks: Disks = Disks()  # The limits on the rates of reading and writing apply to these disks.


class Backend:
    name: str
    reason = ""  # This says why the backend was chosen.
    is_fallback = False  # This is true if `auto` chose it because no better backend was available.
    container: tuple[Gauge, ...] = ()  # These are the limits that its runs share with their caller.

    def enclose(self, order: Order, tree: ProcessTree) -> Enclosure:
        """Return an enclosure for a box. Nothing changes on the host until its `start` or `open` is called."""
        raise NotImplementedError

    def guards(self) -> list[ContainerGuard]:
        """Return the guards that keep one box under the limits in `container`."""
        return [ContainerSampler(gauge) for gauge in self.container]

    def pool_cgroup(self, name: str) -> PoolCgroup | None:
        """Return where the pool's cgroup goes, or None if this backend has no cgroup for pools."""
        return None

    def build_pool(self, ceiling: Ceiling) -> None:
        raise NotImplementedError

    def unenforceable(self, name: str) -> str | None:
        """Return why this backend can't enforce a cgroup limit and how to fix that, or None if it can."""
        raise NotImplementedError

    def rest(self) -> None:
        """Release what is needed only during a launch, such as the connection to systemd."""


class Enclosure:
    """What a backend makes in order to enforce the ceilings of a box, or of one command in a sandbox.

    `start` sets it up when the keeper starts the only command itself, and `open` does when a spawner starts the
    commands. A one-off run lives in its box's own enclosure. A sandbox gives each command an inner enclosure, called a
    `part`.
    """

    unit: str | None = None
    cgroup: str | None = None
    commands_cgroup: str | None = None  # This cgroup folder holds a one-off run's processes, or a sandbox's parts.
    box: Enclosure | None = None  # A part has its sandbox's enclosure here.
    needs_fork = False  # This is true if `start` can't use posix_spawn.
    is_asking = False  # This is true while `interruption` waits for an answer.
    helper_tasks = 0  # This counts Governor's own processes in the enclosure.
    # This is how much memory the pool lets the box use for now. Set it before `start` or `open`.
    grant_bytes: int | None = None

    def __init__(self, order: Order, tree: ProcessTree) -> None:
        self.order = order
        self.tree = tree
        # These are its own limits, without its sandbox's. `change` and `refresh_limits` replace them.
        self.limits = order.limits
        self.enforced: dict[str, str] = {}
        self.unenforced: dict[str, str] = {}  # This has a warning for each field that is not enforced.

    def limits_in_force(self) -> Limits:
        """Return the limits that apply here. For a part, they include the ceilings of its sandbox."""
        limits = {name: value for name, value in self.box.limits.items() if name in CGROUP_LIMITS} if self.box else {}
        return in_force({**limits, **self.limits})

    def start(self, child: Child) -> int:
        """Start the child inside the limits, and fill in `enforced`."""
        raise NotImplementedError

    def open(self) -> None:
        """Before the box's spawner is forked. Put the ceilings in force, and fill in `enforced`.

        An enclosure with a `unit` does that only in `take_spawner`, since systemd makes a scope with its processes.
        """
        raise NotImplementedError

    def take_spawner(self, pid: int) -> None:
        """Once the spawner has been forked, and before it starts any command."""

    def part(self, order: Order, tree: ProcessTree) -> Enclosure:
        """Make an enclosure for one command. The order's limits are the command's own, without the box's ceilings."""
        raise NotImplementedError

    def cgroup_fd(self, may_clone: bool) -> int | None:
        """Return the descriptor that a spawner needs to start a command in this cgroup, if there is one.

        `may_clone` says that the spawner's system call filter allows clone3.
        """
        return None

    def backstops(self) -> Rlimits:
        """Return the rlimits that back up this enclosure's limits, in case the keeper is late."""
        return {}

    def events(self) -> dict[int, int]:
        """Descriptors to poll, each with its mask. When one fires, call `hits`, `is_frozen` and `interruption`."""
        return {}

    def rearm(self, fd: int) -> None:
        """Read a descriptor from `events` that has fired, since it would otherwise go on firing."""

    def hits(self, failed: bool = False) -> list[Hit]:
        """Return the limits that were hit, by the kernel's counters.

        `failed` says that the run ended badly. Causes that can only be inferred are then included too.
        """
        return []

    def interruption(self, final: bool = False) -> Steps[str | None]:
        """Return `cancelled` or `lost` if something outside Governor has stopped the box or killed its anchor."""
        yield from ()
        return None

    def oom_kills(self) -> int | None:
        """How many processes the kernel has killed in it, for any limit."""
        return 0

    def is_hosts_victim(self) -> bool:
        """For a command that has just died of SIGKILL: whether the host's OOM killer struck then, unseen by `hits`."""
        return False

    def is_populated(self) -> bool:
        """Whether the kernel shows a process in its cgroup."""
        return False

    def cpu_s(self) -> float | None:
        return self.tree.cpu_s()

    def usage(self) -> dict[str, Any]:
        """Return the fields of `Usage` that this backend can measure."""
        raise NotImplementedError

    def current(self) -> tuple[int | None, int | None]:
        """Return the memory in use and the number of tasks at this moment."""
        raise NotImplementedError

    def memory_use(self) -> tuple[int, int]:
        """Return the memory that the kernel can't reclaim from the enclosure, and its page cache."""
        raise NotImplementedError

    def times_past_grant(self) -> int:
        return 0

    def put_grant(self, size_bytes: int | None) -> Steps[None]:
        self.grant_bytes = size_bytes
        yield from ()

    def weigh_session(self, pid: int) -> Steps[None]:
        """Give the box's priority to the new session that this process leads."""
        yield from ()

    def starved_s(self, duration_s: float) -> float | None:
        """Return the time spent waiting for a CPU that others held.

        It is 0 for a run that kept a CPU busy, because that run's processes only waited for each other.
        """
        share = min(1, self.limits.get("cpu_cores") or 1) if self.enforced.get("cpu_cores") == "cgroup" else 1
        return 0.0 if (self.cpu_s() or 0) > duration_s * share / 2 else self.tree.longest_cpu_wait_s()

    def refresh_limits(self) -> None:
        """Bring `limits` up to date with changes made behind Governor's back."""

    def change(self, limits: Limits) -> Steps[None]:
        """Put these in force in place of `limits`, or raise and change nothing."""
        raise NotImplementedError

    def follow(self) -> None:
        """Update a part after the ceilings of its sandbox have changed."""

    def freeze(self) -> Steps[None]:
        raise NotImplementedError

    def thaw(self) -> None:
        raise NotImplementedError

    def frozen_from_above(self) -> str | None:
        """The folder of a cgroup above the run that someone else has frozen."""
        return None

    def is_frozen(self) -> bool:
        raise NotImplementedError

    def kill(self) -> None:
        """Send SIGKILL to the tree, without waiting."""
        self.tree.kill()

    def remove(self) -> None:
        """Undo `start` or `open`, however far it got. It can block, so it is not for the keeper's loop."""

    def remove_part(self) -> Steps[None]:
        """Undo `part`, once its processes have gone."""
        yield from ()

    def _check_required(self) -> None:
        if self.order.require_cgroup:
            for name in CGROUP_LIMITS:
                if name in self.unenforced:
                    raise SandboxNotAvailable(f"require_cgroup is set, but {self.unenforced[name]}")
