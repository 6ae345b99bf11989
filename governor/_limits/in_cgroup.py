"""What the two kernel backends share: reading a run's cgroup."""

from __future__ import annotations

import os
import select
from collections.abc import Iterator
from typing import Any

from governor._limits.base import Backend, Enclosure, Hit, Order
from governor._linux import calls
from governor._linux.aside import aside
from governor._linux.cgroupfs import limits as kernel_limits
from governor._linux.cgroupfs import memory, shares
from governor._linux.cgroupfs.group import Group
from governor._linux.cgroupfs.mount import Mount
from governor._linux.cgroupfs.pids import Refusals
from governor._linux.files import field, read
from governor._linux.process_tree import ProcessTree
from governor._linux.waiting import Steps, polled
from governor._policy.limits import CGROUP_LIMITS, RATES, Limits, reservation
from governor._text.names import printable
from governor.errors import SandboxNotAvailable, SandboxPolicyError

# This is the least memory for a cgroup that holds helpers and other cgroups as well as the agent.
LEAST_SHARED_BYTES = 4 << 20
_FREEZE_WAIT_S = 30
_REMOVE_WAIT_S = 2
_NEARLY_ALL = 0.75


class KernelBackend(Backend):
    def __init__(self, mount: Mount, root: str, controllers: tuple[str, ...]) -> None:
        self.mount = mount
        self.root = root
        self.controllers = controllers
        self.counts_pids_at_limit: bool | None = None  # This is learnt from the first run.

    def lacks(self, name: str) -> bool:
        return kernel_limits.CONTROLLER_OF[name] not in self.controllers

    @property
    def parts_controllers(self) -> tuple[str, ...]:
        """The controllers for the cgroup of each command in a sandbox.

        `io` is left out: disk rates apply to a whole box, and a cgroup with fewer controllers is quicker to make.
        """
        return tuple(controller for controller in self.controllers if controller != "io")

    def pool_values(self, ceiling: Limits) -> dict[str, Any]:
        if (ceiling.get("memory_bytes") or LEAST_SHARED_BYTES) < LEAST_SHARED_BYTES:
            raise SandboxPolicyError(
                f"Pool {ceiling['name']!r} has no room for a run in {ceiling['memory_bytes']:,} bytes. "
                "Give it at least 4 MiB of memory. Is a unit missing?"
            )
        # Without a swap limit, a full pool would swap instead of losing an agent.
        values = kernel_limits.for_kernel({**ceiling, "swap_bytes": 0})
        return {name: value for name, value in values.items() if not self.lacks(name)}


def protected_bytes(limits: Limits) -> int:
    """Return the value for `memory.low`. Only a reservation that the policy states explicitly is protected."""
    return reservation(limits) if "memory_reserved_bytes" in limits else 0


class InCgroup(Enclosure):
    """An enclosure in a cgroup.

    `carrier` is the cgroup that has the limits, and `leaf` is the one that holds the agent's processes. On the `cgroup`
    backend they are the same.
    """

    carrier: Group
    leaf: Group

    def __init__(self, order: Order, tree: ProcessTree, backend: KernelBackend) -> None:
        super().__init__(order, tree)
        self.backend = backend
        self._groups: list[Group] = []
        self._event_fds: dict[str, int] = {}
        self._procs_fd: int | None = None

    def part(self, order: Order, tree: ProcessTree) -> Enclosure:
        return Part(order, tree, self)

    def cgroup_fd(self, may_clone: bool) -> int:
        """Return the cgroup's folder, for clone3, or else its open cgroup.procs.

        Without clone3 the spawner has to write to that file, which Landlock would not let it open itself.
        """
        if may_clone and not calls.is_clone3_refused():
            return self.leaf.fd
        if self._procs_fd is None:
            self._procs_fd = os.open("cgroup.procs", os.O_WRONLY, dir_fd=self.leaf.fd)
        return self._procs_fd

    def oom_kills(self) -> int | None:
        return self.leaf.counter("memory.events", b"oom_kill")

    def is_populated(self) -> bool:
        return bool(field(self._event("cgroup.events"), b"populated "))

    def events(self) -> dict[int, int]:
        return dict.fromkeys(self._event_fds.values(), select.POLLPRI)

    def rearm(self, fd: int) -> None:
        for name, event_fd in self._event_fds.items():
            if event_fd == fd:
                self._event(name)

    def hits(self, failed: bool = False) -> list[Hit]:
        kills = self._kills.by_owner(self._event("memory.events"))
        if failed and (by_oomd := sum(map(memory.kills_by_oomd, {self.leaf, self.carrier}))):
            kills = kills | {"host": kills.get("host", 0) + by_oomd}
        hits = [("memory", owner, count) for owner, count in kills.items()]
        events = self._event("pids.events")
        if count := self._refusals.own(events):
            hits.append(("pids", "agent", count))
        may_be_ancestors = not self.backend.counts_pids_at_limit or (failed and not count)
        if may_be_ancestors and (refusal := self._refusals.by_ancestor()):
            owners = (owner for owner, folders in self.carriers().items() if refusal[0] in folders)
            hits.append(("pids", next(owners, "host"), refusal[1]))
        return hits

    def carriers(self) -> dict[str, set[str]]:
        """The folders that carry each owner's limits, nearest first."""
        return {"agent": {self.carrier.path, self.leaf.path}} | (
            {"pool": {self.order.pool[1]}} if self.order.pool else {}
        )

    def cpu_s(self) -> float | None:
        used_us = self.leaf.counter("cpu.stat", b"usage_usec")
        return None if used_us is None else used_us / 1e6

    def usage(self) -> dict[str, Any]:
        stat = self.leaf.read("cpu.stat")
        used_us = field(stat, b"usage_usec ")
        throttled_us = field(stat if self.leaf is self.carrier else self.carrier.read("cpu.stat"), b"throttled_usec ")
        return {
            "cpu_s": None if used_us is None else used_us / 1e6,
            "memory_peak_bytes": self.leaf.number("memory.peak"),
            "tasks_peak": self._without_helpers(self.carrier.number("pids.peak"), least=1),
            "throttled_s": None if throttled_us is None else throttled_us / 1e6,
            "cpu_stall_s": self.leaf.stall_s("cpu.pressure"),
            "memory_stall_s": self.leaf.stall_s("memory.pressure"),
        }

    def current(self) -> tuple[int | None, int | None]:
        return memory.in_use_bytes(self.leaf), self._without_helpers(self.carrier.number("pids.current"), least=0)

    def memory_use(self) -> tuple[int, int]:
        firm_bytes, cached_bytes = memory.firm_and_cached_bytes(self.leaf)
        return firm_bytes + self._helpers_bytes(), cached_bytes

    def times_past_grant(self) -> int:
        return field(self._event("memory.events"), b"high ") or 0

    def put_grant(self, size_bytes: int | None) -> Steps[None]:
        """Set `memory.high`. A value below the present use is written in a fork, since the write blocks on reclaim."""
        if size_bytes != self.grant_bytes:
            before, self.grant_bytes = self.grant_bytes, size_bytes
            try:
                if size_bytes and size_bytes < (self.leaf.number("memory.current") or 0) + self._helpers_bytes():
                    yield from aside(self._write_grant)
                else:
                    self._write_grant()
            except (OSError, SandboxNotAvailable):  # The cgroup may have gone, or the fork may have failed.
                self.grant_bytes = before

    def starved_s(self, duration_s: float) -> float | None:
        for ancestor in self._ancestors():
            cores = kernel_limits.read(ancestor, "cpu_cores")
            if cores and (self.cpu_s() or 0) > _NEARLY_ALL * cores * duration_s:
                return 0.0  # The run used its pool's or container's whole quota by itself.
        stalled_s = self.leaf.stall_s("cpu.pressure", b"full")
        if stalled_s is None:
            return super().starved_s(duration_s)
        # Pressure is averaged over the CPUs, so it shows only a part of the wait of a process that moves between them.
        stalled_s = max(stalled_s, super().starved_s(duration_s) or 0)
        return max(0.0, stalled_s - (self.carrier.counter("cpu.stat", b"throttled_usec") or 0) / 1e6)

    def refresh_limits(self) -> None:
        limits = dict(self.limits)
        wanted = kernel_limits.for_kernel(limits, self.helper_tasks)
        found = {name: self._limit(name) for name in CGROUP_LIMITS}
        if self.carrier.read("cgroup.type") is None:
            return  # The cgroup has been removed, so its missing files don't mean that the limits were lifted.
        for name, value in found.items():
            if self.enforced.get(name) == "none" or kernel_limits.matches(name, value, wanted[name]):
                continue
            if value is None:
                del limits[name], self.enforced[name]
            else:
                limits[name] = max(1, value - self.helper_tasks) if name == "nproc" else value
                self.enforced[name] = "cgroup"
        self.limits = limits

    def change(self, limits: Limits) -> Steps[None]:
        before = kernel_limits.for_kernel(self.limits, self.helper_tasks)
        after = kernel_limits.for_kernel(limits, self.helper_tasks)
        # Memory goes last: lowering it can kill, which can't be undone.
        changes = {name: after[name] for name in CGROUP_LIMITS[::-1] if after[name] != before[name]}
        for name, value in changes.items():
            if value is not None and (reason := self.backend.unenforceable(name)):
                raise SandboxNotAvailable(reason)
        changes = {name: value for name, value in changes.items() if not self.backend.lacks(name)}
        try:
            yield from self._put(changes)
            checked = {name: value for name, value in changes.items() if name != "swap_bytes"}
            if not (yield from polled(lambda: not self._mismatches(checked), 10)):
                raise SandboxNotAvailable(f"The kernel did not take the new {', '.join(self._mismatches(checked))}.")
        except (OSError, SandboxNotAvailable):
            yield from self._put({name: before[name] for name in changes})
            raise
        if "nproc" in changes:
            self._refusals.share_out(self._event("pids.events"), before["nproc"])
        was_protected_bytes, self.limits = protected_bytes(self.limits), limits
        if protected_bytes(limits) != was_protected_bytes:
            yield from self._protect(protected_bytes(limits))
        self._read_back(limits)

    def freeze(self) -> Steps[None]:
        def has_settled() -> bool:
            # A kill thaws the cgroup, which must also end the wait.
            return self.leaf.is_frozen() or not self.leaf.number("cgroup.freeze")

        self.leaf.write("cgroup.freeze", b"1")
        if not (yield from polled(has_settled, _FREEZE_WAIT_S)):
            self.thaw()
            raise SandboxNotAvailable("The run could not be paused: one of its processes is stuck in the kernel.")

    def thaw(self) -> None:
        self.leaf.write("cgroup.freeze", b"0")

    def frozen_from_above(self) -> str | None:
        frozen = [group.path for group in self._ancestors() if group.number("cgroup.freeze")]
        return frozen[0] if frozen else None

    def is_frozen(self) -> bool:
        return bool(field(self._event("cgroup.events"), b"frozen "))

    def kill(self) -> None:
        self.leaf.kill()

    def remove(self) -> None:
        if self._procs_fd is not None:
            os.close(self._procs_fd)
        self._procs_fd = None
        while self._event_fds:
            os.close(self._event_fds.popitem()[1])
        while self._groups:
            self._groups.pop().close()

    def _put(self, values: Limits) -> Steps[None]:
        """Write the limits in a fork, because lowering memory.max blocks until the kernel has freed enough."""
        yield from aside(lambda: kernel_limits.write(self.carrier, values))

    def _protect(self, size_bytes: int) -> Steps[None]:
        shares.write_protection(self.leaf, size_bytes)
        yield from ()

    def _write_grant(self) -> None:
        """Write the grant to `memory.high`, without what the helpers take of it, but never less than a floor.

        A program that is throttled before its exec would hold up the process that starts it.
        """
        size_bytes = self.grant_bytes and max(self.grant_bytes - self._helpers_bytes(), LEAST_SHARED_BYTES)
        self.leaf.write("memory.high", b"%d" % size_bytes if size_bytes else b"max")

    def _helpers_bytes(self) -> int:
        """What Governor's own processes take beside the leaf, under the same ceiling and in the same pool."""
        return 0

    def _ancestors(self) -> Iterator[Group]:
        folder = self.leaf.path
        while self.backend.mount.holds(folder := os.path.dirname(folder)):
            with Group(folder) as group:
                yield group

    def _keep(self, group: Group) -> Group:
        self._groups.append(group)
        return group

    def _prepare(self) -> None:
        """The last step before the agent runs: read the limits back, and note where the counters stand."""
        if self.order.kill_all_on_oom and "memory" in self.backend.controllers:
            self.leaf.write("memory.oom.group", b"1")
        if self.grant_bytes and "memory" in self.backend.controllers:
            self._write_grant()
        if size_bytes := protected_bytes(self.limits):
            shares.write_protection(self.leaf, size_bytes)
        self._read_back(self.limits)
        self._check_required()
        for group, name in ((self.leaf, "memory.events"), (self.carrier, "pids.events"), (self.leaf, "cgroup.events")):
            try:
                self._event_fds[name] = os.open(name, os.O_RDONLY, dir_fd=group.fd)
            except FileNotFoundError:
                pass
        if self.backend.counts_pids_at_limit is None:
            self.backend.counts_pids_at_limit = self.backend.mount.counts_pids_at_limit(self.carrier.path)
        self._refusals = Refusals(self.carrier, self.backend.counts_pids_at_limit)
        self._kills = memory.Kills(self.leaf.path, self.carriers(), self.order.kill_all_on_oom)

    def _read_back(self, limits: Limits) -> None:
        values = kernel_limits.for_kernel(limits, self.helper_tasks)
        wanted = {name: value for name, value in values.items() if value is not None}
        self.enforced = dict.fromkeys([*wanted, "cpu_seconds"] if "cpu_seconds" in limits else wanted, "cgroup")
        for name in self._mismatches(wanted):
            self.enforced[name] = "none"
            if name != "swap_bytes" or field(read("/proc/meminfo"), b"SwapTotal:"):
                self.unenforced[name] = self.backend.unenforceable(name) or (
                    f"{name} did not reach the kernel: {self.carrier.path} shows another value. Run `governor doctor`."
                )
        if not self.box:
            self._read_back_shares(limits)

    def _read_back_shares(self, limits: Limits) -> None:
        disks, priority = self.order.disks, self.order.priority
        held = {
            name: shares.has_rate(self.carrier, disks.devices, name, limits[name]) for name in limits.keys() & RATES
        }
        if priority != "normal":
            held["priority"] = shares.has_weight(self.carrier, priority)
        for name, is_held in held.items():
            why = None if is_held else f"{name} did not reach the kernel. Run `governor doctor`."
            if name in RATES and (disks.diskless or not disks.devices):
                where = printable(disks.diskless or "its view")
                why = f"{name} holds only for disks, and none is to be found behind {where}. Use a folder on a disk."
            self.enforced[name] = "none" if why else "cgroup"
            if why:
                self.unenforced[name] = self.backend.unenforceable(name) or why

    def _mismatches(self, values: Limits) -> list[str]:
        return [name for name, value in values.items() if not kernel_limits.matches(name, self._limit(name), value)]

    def _limit(self, name: str) -> float | None:
        return kernel_limits.read(self.carrier, name)

    def _event(self, name: str) -> bytes | None:
        """Reading an event file also arms it for the next poll."""
        try:
            return os.pread(self._event_fds[name], 1024, 0)
        except (KeyError, OSError):
            return None

    def _without_helpers(self, tasks: int | None, least: int) -> int | None:
        return None if tasks is None else max(least, tasks - self.helper_tasks)


class Part(InCgroup):
    """One command's cgroup in a lasting box.

    Where the command has no limit of its own, the cgroup repeats the box's ceiling on memory and CPU. That changes
    nothing for the kernel, but a JVM or a Go program sizes itself from its own cgroup's files alone.
    """

    def __init__(self, order: Order, tree: ProcessTree, box: InCgroup) -> None:
        super().__init__(order, tree, box.backend)
        self.box = self._box = box
        self.unit = box.unit
        self.cgroup = self.commands_cgroup = f"{box.leaf.path}/{order.run_id}"
        self.carrier = self.leaf = self._keep(Group.create(self.cgroup))
        try:
            own = {name: value for name, value in kernel_limits.for_kernel(order.limits).items() if value is not None}
            kernel_limits.write(self.leaf, {name: value for name, value in self._repeated().items() if value} | own)
            self._prepare()
        except BaseException:
            self.leaf.remove_if_empty()
            self.remove()
            raise

    def carriers(self) -> dict[str, set[str]]:
        above = self._box.carriers()
        own, sandbox = {self.leaf.path}, above.pop("agent")
        if "memory_bytes" in self.limits:
            return {"agent": own, "sandbox": sandbox} | above
        return {"agent": set(), "sandbox": own | sandbox} | above

    def refresh_limits(self) -> None:
        pass  # Only Governor changes the limits of this cgroup.

    def change(self, limits: Limits) -> Steps[None]:
        before = self.limits
        self._kills.by_owner(self._event("memory.events"))
        if "memory_bytes" in limits and "memory_bytes" not in before:
            self._kills.hand_over(self.leaf.path, "agent")
        yield from super().change(limits)
        if "memory_bytes" in before and "memory_bytes" not in limits:
            self._kills.hand_over(self.leaf.path, "sandbox")

    def follow(self) -> None:
        kernel_limits.write(self.leaf, self._repeated())

    def remove_part(self) -> Steps[None]:
        yield from polled(self.leaf.remove_if_empty, _REMOVE_WAIT_S)
        self.remove()

    def _repeated(self) -> Limits:
        ceilings = self._box.limits
        return {name: ceilings.get(name) for name in ("memory_bytes", "cpu_cores") if name not in self.limits}
