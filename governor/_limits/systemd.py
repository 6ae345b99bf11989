"""The backend that gives each run a transient scope.

governor-<run>.scope    carries the limits, as its own properties
  anchor/               Governor's helpers. The anchor keeps the scope alive until the last read
  agent/                the tree: the only part that Governor kills or freezes

In a lasting box, each command has a cgroup below agent/.
"""

from __future__ import annotations

import os
from collections.abc import Callable

from governor._limits.anchor import Anchor
from governor._limits.base import Enclosure, Order
from governor._limits.bus import Bus, BusError, Property, slim_pystemd
from governor._limits.in_cgroup import LEAST_SHARED_BYTES, InCgroup, KernelBackend, protected_bytes
from governor._linux import children
from governor._linux.aside import aside
from governor._linux.cgroupfs import limits as kernel_limits
from governor._linux.cgroupfs import memory, shares
from governor._linux.cgroupfs.group import Group
from governor._linux.cgroupfs.mount import Mount
from governor._linux.container import limits_over
from governor._linux.process_tree import KILL_WAIT_S, ProcessTree
from governor._linux.spawn import Child
from governor._linux.waiting import Steps, polled, until, wait_until
from governor._policy.limits import Ceiling, Limits, PoolCgroup
from governor._text.names import escaped
from governor.errors import SandboxNotAvailable

_SLICE = "governor.slice"
_INFINITY = 2**64 - 1
_PROPERTIES = {
    "memory_bytes": "MemoryMax",
    "swap_bytes": "MemorySwapMax",
    "nproc": "TasksMax",
    "cpu_cores": "CPUQuotaPerSecUSec",
}
_RATE_PROPERTIES = {"read_bytes_per_s": "IOReadBandwidthMax", "write_bytes_per_s": "IOWriteBandwidthMax"}
_COLLECTED: Property = ("CollectMode", "s", "inactive-or-failed")  # Without this, failed units would pile up.
_START_WAIT_S = 120
_REMOVE_WAIT_S = 10
_SELF_REMOVAL_WAIT_S = 2
_SQUEEZE_WAIT_S = 5
_HELPERS_BYTES = 4 << 20
# The OOM killer picks the largest resident size. In a scope smaller than this, it would kill the spawner rather than
# the agent.
_LEAST_BESIDE_SPAWNER_BYTES = 24 << 20
_POLLIN = 1


def systemd_backend(mount: Mount) -> SystemdBackend:
    """Return the systemd backend, or raise SandboxNotAvailable with the cause."""
    if not os.path.isdir("/run/systemd/system"):
        raise SandboxNotAvailable("This host or container does not run systemd.")
    slim_pystemd()
    bus = Bus()
    whose = "This user's systemd manager" if bus.is_user else "The system's systemd manager"
    try:
        root = (mount.point + bus.manager_cgroup()).rstrip("/")
        with Group(root) as group:
            controllers = group.controllers()
    except (BusError, OSError) as error:
        uid = os.geteuid()
        user_fix = f"cron, su and sudo give no user bus: as root, run `loginctl enable-linger {uid}`."
        fix = user_fix if bus.is_user else "Install and start D-Bus."
        raise SandboxNotAvailable(f"{whose} does not answer: {error}. {fix}") from None
    finally:
        bus.close()
    if "memory" not in controllers or "pids" not in controllers:
        raise SandboxNotAvailable(
            f"{whose} lacks the memory or the pids controller. Run `governor doctor` for the fix."
        )
    backend = SystemdBackend(mount, root, controllers)
    backend.reason = f"{whose} answers."
    backend.container = limits_over(f"{root}/{_SLICE}")
    return backend


class SystemdBackend(KernelBackend):
    name = "systemd"

    def __init__(self, mount: Mount, root: str, controllers: tuple[str, ...]) -> None:
        super().__init__(mount, root, controllers)
        self.bus = Bus()
        self.knows_oom_policy = True  # Scopes have had OOMPolicy since systemd 252.5 and 253.

    def enclose(self, order: Order, tree: ProcessTree) -> Enclosure:
        return Scope(order, tree, self)

    def pool_cgroup(self, name: str) -> PoolCgroup:
        return self.name, f"{self.root}/{_SLICE}/governor-{escaped(name)}.slice"

    def build_pool(self, ceiling: Ceiling) -> None:
        path = self.pool_cgroup(ceiling["name"])[1]
        unit, values = os.path.basename(path), self.pool_values(ceiling)
        properties = [*_limit_properties(values), ("MemoryAccounting", "b", True), ("TasksAccounting", "b", True)]
        values.pop("swap_bytes")  # The swap limit is not read back, because the kernel may lack its file.

        def is_in_force() -> bool:
            try:
                with Group(path) as pool:
                    return all(kernel_limits.matches(n, kernel_limits.read(pool, n), v) for n, v in values.items())
            except FileNotFoundError:
                return False

        try:
            try:
                self.bus.start_transient(unit, [("Description", "s", "A pool of agents"), _COLLECTED, *properties])
            except BusError:  # The slice exists already.
                self.bus.start(unit)
                self.bus.set_properties(unit, properties)
        except BusError as error:
            raise SandboxNotAvailable(f"systemd refused the slice {unit}: {error}. Run `governor doctor`.") from None
        if not wait_until(is_in_force, _START_WAIT_S):
            raise SandboxNotAvailable(f"systemd did not put the limits of {unit} in force. Look at its journal.")

    def unenforceable(self, name: str) -> str | None:
        if not self.lacks(name):
            return None
        return (
            f"{name} needs the {kernel_limits.CONTROLLER_OF[name]} controller, and this systemd manager has only "
            f"{' and '.join(self.controllers)}. Run `governor doctor` for the drop-in that delegates it."
        )

    def rest(self) -> None:
        self.bus.close()


def remove_pool(path: str) -> None:
    """Stop a pool's slice unless it still holds a run, since stopping a slice stops everything in it.

    A slice with no cgroup folder is stopped too: whoever asked for it may have died before systemd started it.
    """
    bus = Bus()
    try:
        if _holds_a_process(path):
            return
        bus.stop(os.path.basename(path))
        wait_until(lambda: not os.path.exists(path), _REMOVE_WAIT_S)
    except (BusError, OSError):
        pass
    finally:
        bus.close()


def _holds_a_process(path: str) -> bool:
    try:
        with Group(path) as group:
            return group.is_populated()
    except FileNotFoundError:
        return False


def remove_scope(path: str) -> None:
    """Wait for systemd to remove an empty scope, and stop the scope if it doesn't.

    systemd never notices that a scope is empty if its processes died before they were moved into it.
    """
    if not wait_until(lambda: not os.path.exists(path), _SELF_REMOVAL_WAIT_S):
        remove_pool(path)  # This stops any empty unit, not only a pool's slice.


class Scope(InCgroup):
    unit: str
    cgroup: str
    backend: SystemdBackend
    _helpers: Group
    needs_fork = True

    def __init__(self, order: Order, tree: ProcessTree, backend: SystemdBackend) -> None:
        super().__init__(order, tree, backend)
        self.helper_tasks = order.helper_tasks + 1
        self.unit = f"governor-{order.run_id}.scope"
        self.cgroup = f"{order.pool[1] if order.pool else f'{backend.root}/{_SLICE}'}/{self.unit}"
        self.commands_cgroup = self.cgroup + "/agent"
        self._anchor: Anchor | None = None
        self._is_stopping = False
        # This is the memory limit on agent/, if it has one. See `_choose_leaf_bytes`.
        self._leaf_bytes: int | None = None
        self._sets_aside = False
        self._least_bytes = _LEAST_BESIDE_SPAWNER_BYTES if order.helper_tasks else LEAST_SHARED_BYTES

    def start(self, child: Child) -> int:
        self._start_anchor()
        # The kernel won't let a process in a login session start a child in a cgroup of the user's manager. So the
        # child is forked first, and systemd moves it.
        return child.start_after(lambda pid: self._admit(pid, is_helper=False))

    def open(self) -> None:
        self._start_anchor()

    def take_spawner(self, pid: int) -> None:
        """Move the spawner into the scope, because the kernel wouldn't let it start commands there from outside."""
        self._admit(pid, is_helper=True)

    def refresh_limits(self) -> None:
        before = self.limits.get("memory_bytes")
        super().refresh_limits()
        if self.order.has_parts and (size_bytes := self.limits.get("memory_bytes")) != before:
            self._limit_leaf(self._choose_leaf_bytes(size_bytes))

    def events(self) -> dict[int, int]:
        assert self._anchor
        return super().events() | {self._anchor.fd: _POLLIN}

    def interruption(self, final: bool = False) -> Steps[str | None]:
        assert self._anchor
        yield from until(lambda: not self.is_asking)
        self.is_asking = True
        try:
            if (yield from self._anchor.took_sigterm(final and not self.is_frozen())) and not self._is_stopping:
                # The SIGTERM may have come from `systemctl kill` or from anyone else, so systemd is asked whether the
                # unit is stopping. No answer counts as yes, because a manager that is shutting down stops its bus too.
                try:
                    state = yield from self._ask(lambda bus: bus.active_state(self.unit))
                except SandboxNotAvailable:
                    state = "deactivating"
                self._is_stopping = state == "deactivating"
        except OSError:
            pass
        finally:
            self.is_asking = False
        if self._is_stopping:
            return "cancelled"
        return None if self._anchor.is_alive else "lost"

    def remove(self) -> None:
        if self._anchor is None:
            return
        if len(self._groups) > 1:
            self.leaf.empty(KILL_WAIT_S)
        if self._anchor.pid in children.helpers:
            children.kill(self._anchor.pid)
            os.waitpid(self._anchor.pid, 0)
            children.helpers.remove(self._anchor.pid)
        self._anchor.close()
        self._anchor = None
        super().remove()
        remove_scope(self.cgroup)

    def _helpers_bytes(self) -> int:
        return memory.firm_and_cached_bytes(self._helpers)[0]

    def _start_anchor(self) -> None:
        self._anchor = Anchor(self.cgroup + "/agent")
        children.helpers.add(self._anchor.pid)

    def _ask(self, call: Callable[[Bus], object]) -> Steps[object]:
        def ask() -> object:
            try:
                return call(Bus())
            except BusError as error:
                raise SandboxNotAvailable(f"systemd refused a request about {self.unit}: {error}.") from None

        return aside(ask)

    def _put(self, values: Limits) -> Steps[None]:
        """Put new limits on the scope.

        When a memory limit is lowered, the kernel kills until the use fits, and it could kill the anchor. So the new
        limit goes on agent/ first, and on the scope only once the agent fits.
        """
        yield from self._set({name: value for name, value in values.items() if name != "memory_bytes"})
        if "memory_bytes" not in values:
            return
        size_bytes = values["memory_bytes"]
        leaf_bytes = self._choose_leaf_bytes(size_bytes)
        if size_bytes is None or (yield from self._squeeze(leaf_bytes or size_bytes)):
            yield from self._set({"memory_bytes": size_bytes and max(size_bytes, self._least_bytes)})
            self._limit_leaf(leaf_bytes)

    def _choose_leaf_bytes(self, size_bytes: int | None) -> int | None:
        """Return the memory limit for agent/, or None if it needs none.

        A limit there makes the OOM killer choose among the agent's processes, and spare the helpers in anchor/.
        """
        self._sets_aside = self.order.has_parts and (size_bytes or 0) >= self._least_bytes
        if size_bytes is None or size_bytes < self._least_bytes:
            return size_bytes
        return size_bytes - min(_HELPERS_BYTES, size_bytes // 8) if self._sets_aside else None

    def _squeeze(self, size_bytes: int) -> Steps[bool]:
        """Lower the memory limit of agent/, and wait until its use fits.

        Return False if that killed the agent, or if it holds memory that can't be freed, such as files in a tmpfs.
        """

        def fits() -> bool:
            return (self.leaf.number("memory.current") or 0) <= size_bytes

        def has_died() -> bool:
            return not self.order.has_parts and not self.leaf.is_populated()

        self._leaf_bytes = size_bytes
        yield from aside(lambda: self._limit_leaf(size_bytes))
        return (yield from polled(lambda: fits() or has_died(), _SQUEEZE_WAIT_S)) and not has_died()

    def _limit_leaf(self, size_bytes: int | None) -> None:
        kernel_limits.write(self.leaf, {"memory_bytes": size_bytes})
        self._leaf_bytes = size_bytes

    def _limit(self, name: str) -> float | None:
        # A sandbox's ceiling includes what is set aside for its helpers, so there the scope's limit is the one to
        # report.
        is_on_leaf = self._leaf_bytes and not self._sets_aside
        groups = (self.carrier, self.leaf) if name == "memory_bytes" and is_on_leaf else (self.carrier,)
        return min((value for group in groups if (value := kernel_limits.read(group, name)) is not None), default=None)

    def _set(self, values: Limits) -> Steps[None]:
        if values:
            yield from self._ask(lambda bus: bus.set_properties(self.unit, _limit_properties(values)))

    def _admit(self, pid: int, is_helper: bool) -> None:
        assert self._anchor
        pids = [self._anchor.pid, pid]
        try:
            self._create(pids)
            self._await_move(pids)
            self.carrier = self._keep(Group(self.cgroup))
            self.leaf = self._keep(Group.create(self.cgroup + "/agent"))
            self._helpers = self._keep(Group.create(self.cgroup + "/anchor"))
            self._helpers.admit(self._anchor.pid)
            (self._helpers if is_helper else self.leaf).admit(pid)
            # The memory controller gives the agent a peak of its own, and an OOM kill that spares the anchor.
            self.carrier.hand_down(self._delegated() if self.order.has_parts else ("memory",))
            if self.order.has_parts:
                self.leaf.hand_down(self._delegated())
            if leaf_bytes := self._choose_leaf_bytes(self.limits.get("memory_bytes")):
                self._limit_leaf(leaf_bytes)
            self._prepare()
            self._anchor.await_greeting()
        except (BusError, OSError) as error:
            raise SandboxNotAvailable(
                f"The scope {self.unit} could not be made: {error}. Run `governor doctor`."
            ) from None

    def _delegated(self) -> tuple[str, ...]:
        return self.backend.parts_controllers if self.order.has_parts else ("memory", "pids")

    def _create(self, pids: list[int]) -> None:
        values = kernel_limits.for_kernel(self.limits, self.helper_tasks)
        values["memory_bytes"] = values["memory_bytes"] and max(values["memory_bytes"], self._least_bytes)
        properties: list[Property] = [
            # A backslash at the end of a line would join it to the next in the unit's file.
            ("Description", "s", self.order.title.rstrip("\\")),
            ("Slice", "s", self.cgroup.split("/")[-2]),
            ("PIDs", "au", pids),
            ("DelegateControllers", "as", list(self._delegated())),
            _COLLECTED,
            # TasksMax has a default, so it is given even when there is no limit.
            *_limit_properties({name: value for name, value in values.items() if value is not None or name == "nproc"}),
            *self._share_properties(),
        ]
        try:
            keep_going = [("OOMPolicy", "s", "continue")] if self.backend.knows_oom_policy else []
            self.backend.bus.start_transient(self.unit, properties + keep_going)
        except BusError as error:
            if "OOMPolicy" in str(error) and self.backend.knows_oom_policy:
                self.backend.knows_oom_policy = False
                self._create(pids)
            elif "already" not in str(error):
                # The scope already exists when a call is repeated because its reply was lost.
                raise

    def _share_properties(self) -> list[Property]:
        properties: list[Property] = []
        if size_bytes := protected_bytes(self.limits):
            properties.append(("MemoryLow", "t", size_bytes))
        if self.order.priority != "normal":
            properties += [(name, "t", shares.WEIGHTS[self.order.priority]) for name in ("CPUWeight", "IOWeight")]
        for field, name in _RATE_PROPERTIES.items():
            if field in self.limits and (devices := self.order.disks.devices):
                properties.append((name, "a(st)", [(f"/dev/block/{one}", self.limits[field]) for one in devices]))
        return properties

    def _protect(self, size_bytes: int) -> Steps[None]:
        yield from self._ask(lambda bus: bus.set_properties(self.unit, [("MemoryLow", "t", size_bytes)]))
        yield from super()._protect(size_bytes)

    def _await_move(self, pids: list[int]) -> None:
        """Wait until the processes are in the scope's cgroup.

        StartTransientUnit returns before its job has run. /proc is better evidence of the move than the job's result.
        """

        def are_moved() -> bool:
            return all(self.backend.mount.folder_of(pid) == self.cgroup for pid in pids)

        for _ in range(_START_WAIT_S):
            if wait_until(are_moved, 1):
                return
            if self.backend.bus.is_settled(self.unit):
                break
        if not are_moved():
            raise BusError("systemd did not move the agent into it; its journal says why")


def _limit_properties(values: Limits) -> list[Property]:
    return [
        (_PROPERTIES[name], "t", _INFINITY if value is None else round(value * 1e6) if name == "cpu_cores" else value)
        for name, value in values.items()
    ]
