"""The backend that gives each run a raw child of a delegated cgroup."""

from __future__ import annotations

import os

from governor._limits.base import Enclosure, Order
from governor._limits.container import ContainerGuard, ContainerSampler, RunsLimit
from governor._limits.in_cgroup import InCgroup, KernelBackend
from governor._linux.cgroupfs import limits as kernel_limits
from governor._linux.cgroupfs import shares
from governor._linux.cgroupfs.group import Group
from governor._linux.posix_spawn import CAN_ENTER_CGROUP
from governor._linux.process_tree import KILL_WAIT_S, ProcessTree
from governor._linux.spawn import ROOM_TO_SPAWN_BYTES, Child
from governor._policy.limits import Ceiling, PoolCgroup
from governor._text.names import escaped
from governor.errors import SandboxNotAvailable


class CgroupBackend(KernelBackend):
    name = "cgroup"

    def enclose(self, order: Order, tree: ProcessTree) -> Enclosure:
        return RawCgroup(order, tree, self)

    def guards(self) -> list[ContainerGuard]:
        return [
            RunsLimit(gauge, self.root) if gauge.resource in self.controllers else ContainerSampler(gauge)
            for gauge in self.container
        ]

    def pool_cgroup(self, name: str) -> PoolCgroup:
        return self.name, f"{self.root}/governor-pool-{escaped(name)}"

    def build_pool(self, ceiling: Ceiling) -> None:
        path, values = self.pool_cgroup(ceiling["name"])[1], self.pool_values(ceiling)
        try:
            os.makedirs(path, exist_ok=True)
            with Group(path) as pool:
                pool.hand_down(self.controllers)
                kernel_limits.write(pool, values)
        except OSError as error:
            raise _refused(path, error) from None

    def unenforceable(self, name: str) -> str | None:
        if not self.lacks(name):
            return None
        return (
            f"{name} needs the {kernel_limits.CONTROLLER_OF[name]} controller, and {self.root} has only "
            f"{' and '.join(self.controllers)}. Delegate it to that cgroup: `governor doctor` says how."
        )


def remove_pool(path: str) -> None:
    """Remove a pool's cgroup. The kernel refuses while the pool still holds a run, and then it stays."""
    try:
        os.rmdir(path)
    except OSError:
        pass


class RawCgroup(InCgroup):
    cgroup: str
    needs_fork = not CAN_ENTER_CGROUP

    def __init__(self, order: Order, tree: ProcessTree, backend: CgroupBackend) -> None:
        super().__init__(order, tree, backend)
        self.cgroup = self.commands_cgroup = f"{order.pool[1] if order.pool else backend.root}/governor-{order.run_id}"

    def start(self, child: Child) -> int:
        self._make()
        child.needs_fork = self.limits.get("memory_bytes", ROOM_TO_SPAWN_BYTES) < ROOM_TO_SPAWN_BYTES
        return child.start_in(self.leaf.fd, self._admit)

    def open(self) -> None:
        """The helpers stay outside, where no limit of the box's can reach them."""
        self._make()

    def remove(self) -> None:
        if self._groups:
            self.leaf.remove(KILL_WAIT_S)
        super().remove()

    def _make(self) -> None:
        values = kernel_limits.for_kernel(self.limits)
        try:
            self.carrier = self.leaf = self._keep(Group.create(self.cgroup))
            kernel_limits.write(self.carrier, {name: value for name, value in values.items() if value is not None})
            shares.write_rates(self.carrier, self.order.disks.devices, self.limits)
            if self.order.priority != "normal":
                shares.write_weight(self.carrier, self.order.priority)
            self.carrier.hand_down(self.backend.parts_controllers if self.order.has_parts else ())
            self._prepare()
        except OSError as error:
            raise _refused(self.cgroup, error) from None

    def _admit(self, pid: int) -> None:
        try:
            self.leaf.admit(pid)
        except OSError as error:
            raise _refused(self.cgroup, error) from None


def _refused(path: str, error: OSError) -> SandboxNotAvailable:
    return SandboxNotAvailable(
        f"The kernel refused the cgroup {path}: {error.strerror}. Run `governor doctor` to check the delegation."
    )
