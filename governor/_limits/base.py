"""What a keeper needs from a backend."""

from __future__ import annotations

from governor._limits.container import Guard, Sampler
from governor._values.limits import CGROUP_LIMITS
from governor._values.record import Record
from governor.errors import SandboxNotAvailable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from governor._kernel.container import Gauge
    from governor._kernel.spawn import Child, Rlimits
    from governor._kernel.tree import Tree
    from governor._kernel.waiting import Steps
    from governor._state.pools import Ceiling, Place
    from governor._values.limits import Limits

    Hit = tuple[str, str, int]  # limit, owner, count so far

KILL_WAIT_S = 60  # freeing a great deal of memory, or a stuck disk, can hold a killed process that long


class Order(Record):
    """What a box asks of its backend, or a command of its lasting box."""

    run_id: str
    title: str  # For people: the agent and its command.
    limits: Limits  # Shared with the keeper, and kept as they are in force.
    pool: Place | None
    helper_tasks: int  # Processes of the isolation's that count against the limit on tasks.
    kill_all_on_oom: bool
    require_cgroup: bool


class Backend:
    name: str
    reason = ""  # why it was chosen
    is_fallback = False  # `auto` took it for want of a better one
    container: tuple[Gauge, ...] = ()  # The limits that its runs share with their caller.

    def enclose(self, order: Order, tree: Tree) -> Enclosure:
        """Changes nothing on the host until `start`."""
        raise NotImplementedError

    def guards(self) -> list[Guard]:
        """What keeps one box under those limits."""
        return [Sampler(gauge) for gauge in self.container]

    def pool_place(self, name: str) -> Place | None:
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
    """A place in a backend: a box's, or that of one command in a lasting box.

    A one-off run's is made by `start`. A lasting box's is made by `open`, and gives each command a `part`.
    """

    unit: str | None = None
    cgroup: str | None = None
    always_fatal: tuple[str, ...] = ()  # limits that it can hold only by ending the run
    next_look_s: float | None = None  # when to call `hits` again, with no event to say so
    tmpfs_bytes: Callable[[], int] | None = None
    needs_fork = False  # To start a one-off run's child.
    is_asking = False  # `interruption` awaits an answer.
    commands_cgroup: str | None = None  # The folder that a one-off run's processes are in, or a lasting box's parts.

    def __init__(self, order: Order, tree: Tree) -> None:
        self.order = order
        self.tree = tree
        self.helper_tasks = order.helper_tasks
        self.enforced: dict[str, str] = {}
        self.unenforced: dict[str, str] = {}  # field: why

    def start(self, child: Child) -> int:
        """Start the child inside the limits, and fill in `enforced`."""
        raise NotImplementedError

    def open(self, spawner_pid: int) -> None:
        """Put the ceilings of a lasting box in force, and fill in `enforced`."""
        raise NotImplementedError

    def part(self, order: Order, tree: Tree) -> Enclosure:
        """Make a place for one command. The order's limits are the command's own, without the box's ceilings."""
        raise NotImplementedError

    def cgroup_fd(self) -> int | None:
        """The cgroup to start a part's command in."""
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
        """`failed` says that the run has ended badly, which lets in causes that can only be inferred."""
        raise NotImplementedError

    def can_skip_look(self) -> bool:
        """True only if `hits` would find nothing new, and `next_look_s` still holds."""
        return False

    def interruption(self, final: bool = False) -> Steps[str | None]:
        """`cancelled` or `lost`, if something outside Governor calls for that."""
        yield from ()
        return None

    def is_populated(self) -> bool:
        return not self.tree.is_empty()

    def memory_by_pid(self) -> dict[int, int] | None:
        """Each process's memory at the last look, where it falls to Governor and not the kernel to choose a victim."""
        return None

    def write_off(self, pids: list[int]) -> None:
        """These have been killed, so their memory no longer counts."""

    def cpu_s(self) -> float | None:
        return self.tree.cpu_s()

    def usage(self) -> dict[str, Any]:
        """The fields of `Usage` that it knows."""
        raise NotImplementedError

    def current(self) -> tuple[int | None, int | None]:
        """Memory in use and tasks, now."""
        raise NotImplementedError

    def starved_s(self, duration_s: float) -> float | None:
        """Time spent waiting for a CPU that others held. A run that kept a CPU busy only waited for itself."""
        share = min(1, self.order.limits.get("cpu_cores") or 1) if self.enforced.get("cpu_cores") == "cgroup" else 1
        return 0.0 if (self.cpu_s() or 0) > duration_s * share / 2 else self.tree.longest_cpu_wait_s()

    def refresh_limits(self) -> None:
        """Bring `order.limits` up to date with changes made behind Governor's back."""

    def change(self, limits: Limits) -> Steps[None]:
        """Put these in force in place of `order.limits`, or raise and change nothing."""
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
