"""The backend for hosts that lend no cgroup. It only measures: the keeper takes the samples, and acts on them."""

from __future__ import annotations

import resource
import signal
import sys
import time
from typing import Any

from governor._limits import rlimits
from governor._limits.base import Backend, Enclosure, Order
from governor._linux import niceness, procfs
from governor._linux.children import kill, own_peak_rss_bytes
from governor._linux.footprint import Footprint, summed
from governor._linux.host_kills import HostKills
from governor._linux.process_tree import ProcessTree
from governor._linux.spawn import Child, Rlimits
from governor._linux.waiting import NEVER, Steps, pause
from governor._policy.limits import CGROUP_LIMITS, RATES, Limits
from governor.errors import SandboxNotAvailable

_STOP_AGAIN_S = 0.002
_RENICE_AGAIN_S = 0.1
_TRIFLING_DOUBT_BYTES = 16 << 20
_EXACT_EVERY_S = 0.05
_EXACT_SHARE = 0.02  # Exact readings that no limit and no pool depends on may take this share of a core.
# RLIMIT_NPROC counts all of the user's tasks, not only the run's. So it is kept this far above the host's number of
# tasks plus `nproc`, and is raised as that number grows.
_SPARE_TASKS = 4096
_NO_CGROUP = "needs a cgroup, and the portable backend has none. Run `governor doctor` to see how to get one."
_NO_RATE = f"cpu_cores {_NO_CGROUP}"
_NOT_ROOT = "A high priority gives no more CPU here: without a cgroup, only root may raise one. Make the others low."


class PortableBackend(Backend):
    name = "portable"

    def __init__(self) -> None:
        self._host_kills = HostKills()

    def enclose(self, order: Order, tree: ProcessTree) -> Enclosure:
        return Watchdog(order, tree, self.reason, self._host_kills)

    def unenforceable(self, name: str) -> str | None:
        return None if name == "memory_bytes" else f"{name} {_NO_CGROUP}"


class Watchdog(Enclosure):
    def __init__(self, order: Order, tree: ProcessTree, reason: str, host_kills: HostKills) -> None:
        super().__init__(order, tree)
        self.host_kills = host_kills
        self._prepared_at = 0.0
        self.footprint = Footprint(tree)
        self.memory_bytes = self.tasks = 0
        self.file_bytes = 0  # This counts the files in the box's private tmpfs folders.
        self.is_rough = False  # When this is true, `memory_bytes` may be much too high, so another sample is due.
        self.is_in_pool = False
        self._sure_bytes = 0  # This is `memory_bytes` without what may have been counted twice.
        self._reason = reason
        self._parts: dict[Watchdog, None] = {}
        self._tasks_peak = self._host_tasks = 0
        self._memory_peak_bytes: int | None = None
        self._exact_due = 0.0
        self._stopped: set[int] | None = None
        self._is_reniced: bool | None = None

    def start(self, child: Child) -> int:
        self._prepare()
        return child.start_in(None) if self.order.priority == "normal" else child.start_after(self._renice)

    def open(self) -> None:
        self._prepare()

    def take_spawner(self, pid: int) -> None:
        if self.order.priority != "normal":
            self._renice(pid)

    def weigh_session(self, pid: int) -> Steps[None]:
        while self._is_reniced and not niceness.renice_session(pid, self.order.priority):
            yield from pause(_RENICE_AGAIN_S)

    def part(self, order: Order, tree: ProcessTree) -> Enclosure:
        part = Watchdog(order, tree, self._reason, self.host_kills)
        part._prepare()
        part.box, self._parts[part] = self, None
        return part

    def remove_part(self) -> Steps[None]:
        yield from ()
        if isinstance(self.box, Watchdog):
            del self.box._parts[self]

    def backstops(self) -> Rlimits:
        return self._task_backstop() if "nproc" in self.limits else {}

    def measure(self, file_bytes: int = 0, must_be_exact: bool = False) -> None:
        """Update the figures from the last reading of the box's process trees.

        Resident sizes count shared pages more than once, so memory that seems past the ceiling or the grant is measured
        again exactly.
        """
        footprints = [one.footprint for one in (self, *self._parts)]
        self.file_bytes, self.tasks = file_bytes, sum(one.count_tasks() for one in footprints)
        self._tasks_peak = max(self._tasks_peak, self.tasks)
        if self.tasks > self.limits.get("nproc", NEVER):
            return  # A fork bomb would grow while we read its memory.
        for one in footprints:
            one.measure()
        ceiling_bytes = self.grant_bytes or self.limits.get("memory_bytes", NEVER)
        doubtful = [one for one in footprints if one.doubt_bytes]
        self._add_up(footprints)
        doubt_bytes = sum(one.doubt_bytes for one in doubtful)
        self.is_rough = doubt_bytes > _TRIFLING_DOUBT_BYTES
        wants_exact = self.is_rough and (must_be_exact or time.monotonic() >= self._exact_due)
        # The measurement may be repeated, because each process's share of a page shifts as others start and exit.
        for _ in range(2):
            if doubtful and (wants_exact or self.memory_bytes > ceiling_bytes):
                cpu_before_s = time.process_time()
                for one in doubtful:
                    one.measure_exactly()
                self._add_up(footprints)
                rest_s = 0 if self.is_in_pool else (time.process_time() - cpu_before_s) / _EXACT_SHARE
                self._exact_due = time.monotonic() + max(rest_s, _EXACT_EVERY_S)
                self.is_rough = False
                wants_exact = False
        if self.is_rough:  # The last exact figure stands, as far as this sample allows.
            self._sure_bytes = min(max(self._sure_bytes, self.memory_bytes - doubt_bytes), self.memory_bytes)
            return
        self._sure_bytes = self.memory_bytes
        if any(one.by_pid for one in footprints):
            self._memory_peak_bytes = max(self._memory_peak_bytes or 0, self.memory_bytes)

    def follow_hosts_tasks(self) -> None:
        if "nproc" in self.limits and procfs.host_tasks_and_last_pid()[0] > self._host_tasks + _SPARE_TASKS // 4:
            rlimits.apply_to([member.pid for member in self._members()], self._task_backstop())

    def is_hosts_victim(self) -> bool:
        return self.host_kills.rose_just_now(self._prepared_at)

    def current(self) -> tuple[int | None, int | None]:
        for one in (self, *self._parts):
            one.tree.last_members()
        self.measure(self.file_bytes, must_be_exact=True)
        return self.memory_bytes, self.tasks

    def memory_use(self) -> tuple[int, int]:
        """The figures are those of the last sample. A pool ends runs by a box's figure, so that is never rough."""
        return self.footprint.memory.size_bytes if self.box else self._sure_bytes, 0

    def usage(self) -> dict[str, Any]:
        # Samples miss a short peak, which a reaped process's ru_maxrss still shows. But that figure starts at the size
        # of the keeper that forked it, so it counts only if it is larger.
        peak_bytes, largest_bytes = self._memory_peak_bytes, self.tree.largest_rss_bytes
        if largest_bytes > own_peak_rss_bytes():
            peak_bytes = max(peak_bytes or 0, largest_bytes)
        return {"cpu_s": self.tree.cpu_s(), "memory_peak_bytes": peak_bytes, "tasks_peak": self._tasks_peak or None}

    def change(self, limits: Limits) -> Steps[None]:
        yield from ()
        if limits.get("cpu_cores") not in (None, self.limits.get("cpu_cores")):
            raise SandboxNotAvailable(_NO_RATE)
        self.limits = limits
        self._note_enforced()
        rlimits.apply_to([member.pid for member in self._members()], self._task_backstop())

    def freeze(self) -> Steps[None]:
        stopped = self._stopped = set[int]()
        # Parents are stopped first, so that no shell sees its child stop. Later rounds catch processes that were forked
        # meanwhile.
        while self._stopped is stopped and (running := [one.pid for one in self._members() if one.pid not in stopped]):
            for pid in running:
                kill(pid, signal.SIGSTOP)
            stopped.update(running)
            yield from pause(_STOP_AGAIN_S)

    def thaw(self) -> None:
        """As with cgroups, a command resumes only when neither it nor its sandbox is frozen."""
        was_frozen, self._stopped = self.is_frozen(), None
        if was_frozen and not (self.box and self.box.is_frozen()):
            for one in (self, *self._parts):
                for member in () if one.is_frozen() else reversed(one.tree.live_members()):
                    kill(member.pid, signal.SIGCONT)

    def is_frozen(self) -> bool:
        return self._stopped is not None

    def _members(self) -> list[procfs.Process]:
        return [member for one in (self, *self._parts) for member in one.tree.live_members()]

    def _add_up(self, footprints: list[Footprint]) -> None:
        memory = summed([one.memory for one in footprints])
        # One file can be mapped, in a private tmpfs and open all at once, so only the largest of the three counts.
        shared_bytes = max(memory.mapped, self.file_bytes, memory.in_open_files)
        beyond_swap = max(0, memory.swapped - self.limits.get("swap_bytes", memory.swapped))
        self.memory_bytes = memory.anonymous + shared_bytes + beyond_swap

    def _prepare(self) -> None:
        self.host_kills.follow()
        self._prepared_at = time.monotonic()
        self._note_enforced()
        if self.order.require_cgroup and (wanted := [name for name in CGROUP_LIMITS if name in self.enforced]):
            raise SandboxNotAvailable(
                f"require_cgroup is set, but the portable backend has no cgroup for {', '.join(wanted)}. "
                f"{self._reason} Run `governor doctor` for the fix."
            )

    def _note_enforced(self) -> None:
        limits = self.limits_in_force()
        sampled = ("memory_bytes", "swap_bytes", "nproc", "cpu_seconds")
        self.enforced = {name: "watchdog" for name in sampled if name in limits}
        for name in limits.keys() & ("cpu_cores", *RATES):
            self.enforced[name], self.unenforced[name] = "none", f"{name} {_NO_CGROUP}"
        if self._is_reniced is not None:
            self.enforced["priority"] = "nice" if self._is_reniced else "none"

    def _renice(self, pid: int) -> None:
        self._is_reniced = niceness.renice(pid, self.order.priority)
        if not self._is_reniced:
            self.unenforced["priority"] = _NOT_ROOT
        self._note_enforced()

    def _task_backstop(self) -> Rlimits:
        self._host_tasks, nproc = procfs.host_tasks_and_last_pid()[0], self.limits.get("nproc")
        if sys.platform != "linux" or not self._host_tasks:
            return {}
        return rlimits.backstop(resource.RLIMIT_NPROC, nproc and self._host_tasks + nproc + _SPARE_TASKS)
