"""The backend for hosts that lend no cgroup: a watchdog samples the tree, the more often the less room is left."""

from __future__ import annotations

import resource
import sys
import time

from governor._kernel import open_files, procfs
from governor._kernel.files import field, read
from governor._kernel.tree import kill, own_peak_rss_bytes
from governor._kernel.waiting import pause
from governor._limits import rlimits
from governor._limits.base import Backend, Enclosure
from governor._values.limits import CGROUP_LIMITS
from governor.errors import SandboxNotAvailable

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from typing import Any

    from governor._kernel.procfs import Process
    from governor._kernel.spawn import Child, Rlimits
    from governor._kernel.tree import Tree
    from governor._kernel.waiting import Steps
    from governor._limits.base import Hit, Order
    from governor._values.limits import Limits
else:
    import _signal as signal

_FASTEST_ALLOCATION = 4 << 30  # bytes a second
_SHORTEST_S = 0.002
_LONGEST_BUSY_S = 0.05
_LONGEST_ASLEEP_S = 0.25
_LONGEST_UNLIMITED_S = 1.0
_SKIPS_PER_LOOK = 16  # the task backstop has to follow the host even while the tree sleeps
_MOST_OF_A_CORE = 0.1
_FILES_WORTH_A_LOOK = 1 << 20
_SHARED_WORTH_A_LOOK = 16 << 20
# RLIMIT_NPROC counts all of the user's tasks, so it stands this far above the host's count, and follows it.
_SPARE_TASKS = 4096
_NO_CGROUP = "needs a cgroup, and the portable backend has none. Run `governor doctor` to see how to get one."
_NO_RATE = f"cpu_cores {_NO_CGROUP}"


class PortableBackend(Backend):
    name = "portable"

    def enclose(self, order: Order, tree: Tree) -> Enclosure:
        return Watchdog(order, tree, self.reason)

    def unenforceable(self, name: str) -> str | None:
        return f"{name} {_NO_CGROUP}"


class Watchdog(Enclosure):
    always_fatal = ("pids",)

    def __init__(self, order: Order, tree: Tree, reason: str) -> None:
        super().__init__(order, tree)
        self._reason = reason
        self._kills_largest = not order.kill_all_on_oom  # Otherwise whoever reads the hit does the killing.
        room_s = order.limits.get("memory_bytes", _FASTEST_ALLOCATION) / _FASTEST_ALLOCATION
        self._first_interval_s = min(max(room_s / 2, _SHORTEST_S), 4 * _SHORTEST_S)
        self.next_look_s = self._interval_s = self._first_interval_s
        self._by_pid: dict[int, int] = {}
        self._files_by_pid: dict[int, int] = {}  # Memory in the files that each has made and holds open.
        self._host_shared_bytes = -2 * _FILES_WORTH_A_LOOK
        self._started_at = time.time()
        self._memory_bytes = self._tasks = self._tasks_peak = self._host_tasks = 0
        self._memory_peak_bytes: int | None = None
        self._exact_due = 0.0
        self._memory_kills = self._task_hits = self._skips = 0
        self._victims: set[int] = set()
        self._stopped: set[int] | None = None
        self._looked_at: list[Process] | None = None

    def start(self, child: Child) -> int:
        self._prepare()
        child.rlimits |= self.backstops()
        return child.start_in(None)

    def open(self, spawner_pid: int) -> None:
        self._kills_largest = False
        self._prepare()

    def part(self, order: Order, tree: Tree) -> Enclosure:
        part = Watchdog(order, tree, self._reason)
        part._prepare()
        self.next_look_s = self._interval_s = min(self._interval_s, self._first_interval_s)
        return part

    def backstops(self) -> Rlimits:
        backstop = "nproc" in self.order.limits and self._task_backstop(self.order.limits["nproc"])
        return dict([backstop]) if backstop else {}

    def memory_by_pid(self) -> dict[int, int]:
        return self._by_pid

    def write_off(self, pids: list[int]) -> None:
        self._victims.update(pids)

    def _prepare(self) -> None:
        limits = self.order.limits
        wanted = [name for name in CGROUP_LIMITS if name in limits]
        if self.order.require_cgroup and wanted:
            raise SandboxNotAvailable(
                f"require_cgroup is set, but the portable backend has no cgroup for {', '.join(wanted)}. "
                f"{self._reason} Run `governor doctor` for the fix."
            )
        self._note_enforced(limits)

    def hits(self, failed: bool = False) -> list[Hit]:
        if not self.tree.is_empty():
            self._look()
        counts = (("memory", self._memory_kills), ("pids", self._task_hits))
        return [(limit, "agent", count) for limit, count in counts if count]

    def can_skip_look(self) -> bool:
        self._skips += 1
        is_due = self._interval_s < _LONGEST_ASLEEP_S or not self._skips % _SKIPS_PER_LOOK
        return not is_due and self.tree.has_slept_since(self._looked_at)

    def usage(self) -> dict[str, Any]:
        # Samples miss a short peak. A dead process's own high-water mark doesn't, but it starts at the keeper's size.
        peak_bytes, largest_bytes = self._memory_peak_bytes, self.tree.largest_rss_bytes
        if largest_bytes > own_peak_rss_bytes():
            peak_bytes = max(peak_bytes or 0, largest_bytes)
        return {"cpu_s": self.tree.cpu_s(), "memory_peak_bytes": peak_bytes, "tasks_peak": self._tasks_peak or None}

    def current(self) -> tuple[int | None, int | None]:
        if (members := self.tree.last_members()) is not self._looked_at:
            self._measure(members)
        return self._memory_bytes, self._tasks

    def change(self, limits: Limits) -> Steps[None]:
        yield from ()
        if limits.get("cpu_cores") not in (None, self.order.limits.get("cpu_cores")):
            raise SandboxNotAvailable(_NO_RATE)
        self._note_enforced(limits)
        if backstop := self._task_backstop(limits.get("nproc")):
            rlimits.apply_to([member.pid for member in self.tree.members()], backstop)
        self._looked_at = None
        self.next_look_s = self._interval_s = _SHORTEST_S

    def freeze(self) -> Steps[None]:
        stopped = self._stopped = self._stopped or set()
        # Parents go first, so that no shell sees its child stop. Each later round is for what forked meanwhile.
        while self._stopped is stopped and (
            running := [member.pid for member in self.tree.agent_members() if member.pid not in stopped]
        ):
            for pid in running:
                kill(pid, signal.SIGSTOP)
            stopped.update(running)
            yield from pause(_SHORTEST_S)

    def thaw(self) -> None:
        if self._stopped is not None:
            for member in reversed(self.tree.agent_members()):
                kill(member.pid, signal.SIGCONT)
            self._stopped = None

    def is_frozen(self) -> bool:
        return self._stopped is not None

    def _note_enforced(self, limits: Limits) -> None:
        sampled = ("memory_bytes", "swap_bytes", "nproc", "cpu_seconds")
        self.enforced = {name: "watchdog" for name in sampled if name in limits}
        if "cpu_cores" in limits:
            self.enforced["cpu_cores"], self.unenforced["cpu_cores"] = "none", _NO_RATE

    def _task_backstop(self, nproc: int | None) -> tuple[int, tuple[int, int]] | None:
        self._host_tasks = procfs.host_tasks_and_last_pid()[0]
        if sys.platform != "linux" or not self._host_tasks:
            return None
        return rlimits.backstop(resource.RLIMIT_NPROC, nproc and self._host_tasks + nproc + _SPARE_TASKS)

    def _look(self) -> None:
        began_s = time.process_time()
        limits, tasks_before = self.order.limits, self._tasks
        members = self.tree.last_members()
        is_busy = members is not self._looked_at
        if is_busy:
            self._looked_at = members
            by_pid = self._by_pid = self._measure(members)
            if self._tasks > limits.get("nproc", self._tasks):
                self._task_hits += 1
            elif self._memory_bytes > limits.get("memory_bytes", self._memory_bytes):
                self._memory_kills += 1
                if by_pid and self._kills_largest:
                    victim = max(by_pid, key=by_pid.__getitem__)
                    self._victims.add(victim)
                    kill(victim, signal.SIGKILL)
        if "nproc" in limits and self._tasks <= limits["nproc"]:
            self._move_task_backstop(members)

        if "memory_bytes" not in limits and "nproc" not in limits:
            longest_s = _LONGEST_UNLIMITED_S
        elif not is_busy:
            longest_s = _LONGEST_ASLEEP_S
        elif self._tasks > tasks_before > 0:
            longest_s = 4 * _SHORTEST_S
        else:
            room_bytes = limits.get("memory_bytes", 1 << 62) - self._memory_bytes
            longest_s = min(room_bytes / _FASTEST_ALLOCATION, _LONGEST_BUSY_S)
        # A tree that has only just gone quiet is likely to wake, so the interval grows by steps.
        self._interval_s = max(min(self._interval_s * (2 if is_busy else 1.25), longest_s), _SHORTEST_S)
        self.next_look_s = max(self._interval_s, min((time.process_time() - began_s) / _MOST_OF_A_CORE, 0.25))

    def _move_task_backstop(self, members: list[Process]) -> None:
        if procfs.host_tasks_and_last_pid()[0] > self._host_tasks + _SPARE_TASKS // 4 and (
            backstop := self._task_backstop(self.order.limits["nproc"])
        ):
            rlimits.apply_to([member.pid for member in members], backstop)

    def _measure(self, members: list[Process]) -> dict[int, int]:
        """Update the figures, and return each process's memory."""
        agents = [member for member in members if member.pid not in self.tree.helpers]
        self._tasks = sum(member.threads for member in agents)
        self._tasks_peak = max(self._tasks_peak, self._tasks)
        if self._tasks > self.order.limits.get("nproc", self._tasks):
            return {}  # a fork bomb grows while we read

        # The child of a vfork shows its parent's memory as its own.
        sizes = {member.pid: member.size for member in agents}
        self._victims.intersection_update(member.live_task for member in agents)  # A pid can be used again.
        pids = [
            member.live_task
            for member in agents
            if member.is_alive
            and member.live_task not in self._victims
            and not (member.fresh_fork and member.size == sizes.get(member.parent))
        ]
        self._find_files_in_memory(pids)
        total_bytes, by_pid = self._sum({pid: self.tree.resident_bytes(pid) for pid in pids})
        limit_bytes = self.order.limits.get("memory_bytes", total_bytes)
        maybe_shared_bytes = sum(by_pid.values()) - max(by_pid.values(), default=0)
        if maybe_shared_bytes and total_bytes > limit_bytes:
            for _ in range(2):  # twice, since shares shift as processes come and go
                if total_bytes > limit_bytes:
                    total_bytes, by_pid = self._sum(self._shares(agents, pids))
        elif maybe_shared_bytes > _SHARED_WORTH_A_LOOK:
            if time.monotonic() < self._exact_due:
                self._memory_bytes = max(min(self._memory_bytes, total_bytes), total_bytes - maybe_shared_bytes)
                self._looked_at = None
                return by_pid
            self._exact_due = time.monotonic() + _LONGEST_BUSY_S
            total_bytes, by_pid = self._sum(self._shares(agents, pids))
        self._memory_bytes = total_bytes
        if pids:
            self._memory_peak_bytes = max(self._memory_peak_bytes or 0, total_bytes)
        return by_pid

    def _shares(self, agents: list[Process], pids: list[int]) -> dict[int, tuple[int, int, int]]:
        """Each process's memory, with a page that several share counted once."""
        exact = {pid: self.tree.proportional_bytes(pid) for pid in pids}
        shares = {pid: figure or self.tree.resident_bytes(pid) for pid, figure in exact.items()}
        hidden = [one for one in agents if exact.get(one.live_task, ()) is None]
        smallest_bytes = min((shares[one.live_task][0] for one in hidden), default=0)
        for one in hidden[1:]:  # The first stands for what they all share.
            if one.fresh_fork:
                # A fork's own pages are those that it has touched since. One fault can bring a huge page, though.
                anonymous, shared, swapped = shares[one.live_task]
                own_bytes = max(one.page_faults * resource.getpagesize(), anonymous - smallest_bytes)
                shares[one.live_task] = (min(anonymous, own_bytes), shared, swapped)
        return shares

    def _find_files_in_memory(self, pids: list[int]) -> None:
        """Reading every descriptor is slow, so it is done only when the host's memory in such files has changed."""
        if "memory_bytes" in self.order.limits and pids:
            host_bytes = (field(read("/proc/meminfo"), b"Shmem:") or 0) << 10
            if self._files_by_pid or abs(host_bytes - self._host_shared_bytes) > _FILES_WORTH_A_LOOK:
                self._host_shared_bytes, self._files_by_pid = host_bytes, {}
                for file in open_files.made_since(pids, self._started_at, set()).values():
                    if file.is_in_memory:
                        self._files_by_pid[file.pid] = self._files_by_pid.get(file.pid, 0) + file.size_bytes

    def _sum(self, figures: dict[int, tuple[int, int, int]]) -> tuple[int, dict[int, int]]:
        anonymous, shared, swapped = map(sum, zip((0, 0, 0), *figures.values(), strict=True))
        # One file can be in all three: mapped, in a private tmpfs, and open.
        shared = max(shared, self.tmpfs_bytes() if self.tmpfs_bytes else 0, sum(self._files_by_pid.values()))
        beyond_swap = max(0, swapped - self.order.limits.get("swap_bytes", swapped))
        return anonymous + shared + beyond_swap, {
            pid: own + max(mapped, self._files_by_pid.get(pid, 0)) + swap
            for pid, (own, mapped, swap) in figures.items()
        }
