"""What a keeper needs from a backend."""

from __future__ import annotations

from typing import Any, NamedTuple

from governor._kernel.container import Gauge
from governor._kernel.disks import Disks
from governor._kernel.spawn import Child, Rlimits
from governor._kernel.tree import Tree
from governor._kernel.waiting import Steps
from governor._limits.container import Guard, Sampler
from governor._values.limits import CGROUP_LIMITS, Ceiling, Limits, PoolPlace, in_force
from governor.errors import SandboxNotAvailable

Hit = tuple[str, str, int]  # A limit, its owner, and the count so far.


class Order(NamedTuple):
    """What a box asks of its backend, or a command of its lasting box."""

    run_id: str
    limits: Limits
    title: str = ""  # For people: the agent and its command.
    pool: PoolPlace | None = None
    helper_tasks: int = 0  # The spawner and the init, which a scope has to hold beside the commands.
    has_parts: bool = False
    kill_all_on_oom: bool = False
    require_cgroup: bool = False
    priority: str = "normal"
    disks: Disks = Disks()  # For the limits on the rates of reading and writing.


class Backend:
    name: str
    reason = ""  # why it was chosen
    is_fallback = False  # `auto` took it for want of a better one
    container: tuple[Gauge, ...] = ()  # The limits that its runs share with their caller.

    def enclose(self, order: Order, tree: Tree) -> Enclosure:
        """Changes nothing on the host until `start` or `open`."""
        raise NotImplementedError

    def guards(self) -> list[Guard]:
        """What keeps one box under those limits."""
        return [Sampler(gauge) for gauge in self.container]

    def pool_place(self, name: str) -> PoolPlace | None:
        """None if the kernel holds no ceiling here."""
        return None

    def build_pool(self, ceiling: Ceiling) -> None:
        raise NotImplementedError

    def unenforceable(self, name: str) -> str | None:
        """Why this backend can't enforce a cgroup limit, and the fix."""
        raise NotImplementedError

    def rest(self) -> None:
        """Let go of what only a launch needs."""


class Enclosure:
    """A place in a backend, which holds a box's ceilings or those of one command in a lasting box.

    It is made by `start` where the keeper starts the one command itself, and by `open` where a spawner does. A one-off
    run is in its box's own enclosure. A lasting box gives each command a `part`.
    """

    unit: str | None = None
    cgroup: str | None = None
    commands_cgroup: str | None = None  # The folder that a one-off run's processes are in, or a lasting box's parts.
    box: Enclosure | None = None  # For a part.
    needs_fork = False  # For `start`.
    is_asking = False  # `interruption` awaits an answer.
    helper_tasks = 0  # Governor's own processes in it.
    grant_bytes: int | None = None  # What its pool lets it use for now. Set it before `start` or `open`.

    def __init__(self, order: Order, tree: Tree) -> None:
        self.order = order
        self.tree = tree
        self.limits = order.limits  # Its own. `change` and `refresh_limits` replace them.
        self.enforced: dict[str, str] = {}
        self.unenforced: dict[str, str] = {}  # A warning for each field.

    def limits_in_force(self) -> Limits:
        """For a part, they include the ceilings of its box."""
        limits = {name: value for name, value in self.box.limits.items() if name in CGROUP_LIMITS} if self.box else {}
        return in_force({**limits, **self.limits})

    def start(self, child: Child) -> int:
        """Start the child inside the limits, and fill in `enforced`."""
        raise NotImplementedError

    def open(self, spawner_pid: int) -> None:
        """Put the ceilings in force, and fill in `enforced`."""
        raise NotImplementedError

    def part(self, order: Order, tree: Tree) -> Enclosure:
        """Make a place for one command. The order's limits are the command's own, without the box's ceilings."""
        raise NotImplementedError

    def cgroup_fd(self, may_clone: bool) -> int | None:
        """What a spawner needs to start a command in here. `may_clone` says that its filter lets it call clone3."""
        return None

    def backstops(self) -> Rlimits:
        """The rlimits that stand behind this place's limits."""
        return {}

    def events(self) -> dict[int, int]:
        """Descriptors to poll, each with its mask. When one fires, call `hits`, `is_frozen` and `interruption`."""
        return {}

    def rearm(self, fd: int) -> None:
        """One of those has fired, and would go on firing until it is read."""

    def hits(self, failed: bool = False) -> list[Hit]:
        """The kernel's counts. `failed` says that the run ended badly, which lets in causes that are only inferred."""
        return []

    def interruption(self, final: bool = False) -> Steps[str | None]:
        """`cancelled` or `lost`, if something outside Governor calls for that."""
        yield from ()
        return None

    def oom_kills(self) -> int | None:
        """How many processes the kernel has killed in it, for any limit."""
        return 0

    def is_populated(self) -> bool:
        """Whether the kernel shows a process in its cgroup."""
        return False

    def cpu_s(self) -> float | None:
        return self.tree.cpu_s()

    def usage(self) -> dict[str, Any]:
        """The fields of `Usage` that it knows."""
        raise NotImplementedError

    def current(self) -> tuple[int | None, int | None]:
        """Memory in use and tasks, now."""
        raise NotImplementedError

    def memory_use(self) -> tuple[int, int]:
        """The memory that the kernel can't take back from it, and its page cache."""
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
        """Time spent waiting for a CPU that others held. A run that kept a CPU busy only waited for itself."""
        share = min(1, self.limits.get("cpu_cores") or 1) if self.enforced.get("cpu_cores") == "cgroup" else 1
        return 0.0 if (self.cpu_s() or 0) > duration_s * share / 2 else self.tree.longest_cpu_wait_s()

    def refresh_limits(self) -> None:
        """Bring `limits` up to date with changes made behind Governor's back."""

    def change(self, limits: Limits) -> Steps[None]:
        """Put these in force in place of `limits`, or raise and change nothing."""
        raise NotImplementedError

    def follow(self) -> None:
        """For a part: the ceilings of its box have changed."""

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
