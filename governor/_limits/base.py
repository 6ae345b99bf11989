"""What a keeper needs from a backend."""

from __future__ import annotations

from governor._values.limits import CGROUP_LIMITS
from governor.errors import SandboxNotAvailable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from governor._kernel.spawn import Child
    from governor._kernel.tree import Tree
    from governor._state.pools import Ceiling, Place
    from governor._values.limits import Limits

    Hit = tuple[str, str, int]  # limit, owner, count so far

KILL_WAIT_S = 60  # freeing a great deal of memory, or a stuck disk, can hold a killed process that long


class Order:
    """What a run asks of its backend."""

    def __init__(self, run_id: str, title: str, limits: Limits, policy: dict[str, Any], pool: Place | None) -> None:
        self.run_id = run_id
        self.title = title  # for people: the agent and its command
        self.limits = limits  # shared with the keeper, and kept as they are in force
        self.pool = pool
        self.helper_tasks = 2 if policy["use_bubblewrap"] else 0
        self.kill_all_on_oom = "memory" in policy["kill_on"]
        self.require_cgroup: bool = policy["require_cgroup"]


class Backend:
    name: str
    reason = ""  # why it was chosen
    is_fallback = False  # `auto` took it for want of a better one

    def enclose(self, order: Order, tree: Tree) -> Enclosure:
        """Changes nothing on the host until `start`."""
        raise NotImplementedError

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
    """One run's place in a backend."""

    unit: str | None = None
    cgroup: str | None = None
    always_fatal: tuple[str, ...] = ()  # limits that it can hold only by ending the run
    next_look_s: float | None = None  # when to call `hits` again, with no event to say so
    tmpfs_bytes: Callable[[], int] | None = None

    def __init__(self, order: Order, tree: Tree) -> None:
        self.order = order
        self.tree = tree
        self.helper_tasks = order.helper_tasks
        self.enforced: dict[str, str] = {}
        self.unenforced: dict[str, str] = {}  # field: why

    def start(self, child: Child) -> int:
        """Start the child inside the limits, and fill in `enforced`."""
        raise NotImplementedError

    def events(self) -> dict[int, int]:
        """Descriptors to poll, each with its mask. When one fires, call `hits`, `is_frozen` and `interruption`."""
        return {}

    def hits(self, failed: bool = False) -> list[Hit]:
        """`failed` says that the run has ended badly, which lets in causes that can only be inferred."""
        raise NotImplementedError

    def can_skip_look(self) -> bool:
        """True only if `hits` would find nothing new, and `next_look_s` still holds."""
        return False

    def interruption(self, final: bool = False) -> str | None:
        """`cancelled` or `lost`, if something outside Governor calls for that."""
        return None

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

    def change(self, limits: Limits) -> None:
        """Put these in force in place of `order.limits`, or raise and change nothing."""
        raise NotImplementedError

    def freeze(self, frozen: bool) -> None:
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
        """Undo `start`, however far it got."""

    def _check_required(self) -> None:
        if self.order.require_cgroup:
            for name in CGROUP_LIMITS:
                if name in self.unenforced:
                    raise SandboxNotAvailable(f"require_cgroup is set, but {self.unenforced[name]}")
