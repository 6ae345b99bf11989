"""Keeping all runs together under the limits of their caller's container, with room left for the caller.

At its own limit a container loses the caller too: Kubernetes has the kernel kill all of it at once. So the runs must
meet a lower limit first. On the `cgroup` backend that is the kernel's, on a cgroup that holds them all:

    the container           memory.max, memory.oom.group
    ├── governor-caller/    the caller and the keepers
    └── governor-runs/      the container's limit, less what is outside and a margin

Elsewhere each keeper samples the container, and the largest run gives way when the margin is gone.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable

from governor._linux import procfs
from governor._linux.cgroupfs.group import Group
from governor._linux.container import ContainerMemory, Gauge
from governor._linux.files import read, write
from governor._text.names import KEEPER_NAME
from governor._verdict.evidence import Crowding
from governor.errors import SandboxNotAvailable

_RUNS_FOLDER = "governor-runs"
_FASTEST_GROWTH = {"memory": 4 << 30, "pids": 2000}  # These rates are per second.
_LEAST_ROOM = {"memory": 4 << 20, "pids": 1}
_SHORTEST_S = 0.002
_SHORTEST_STEADY_S = 0.01
_SHORTEST_FIT_S = 0.25
_LONGEST_S = 5.0
_NEARLY_ALL = 0.9
_MOST = 0.8  # A run with this much of all that the container holds is the largest, with no need to search.
_PAUSE_PER_SEARCH = 10
_LOOKS_PER_KILL = 4
_FIT_KEPT_S = 0.02  # Launches within this time of each other share one adjustment of the runs' limit.

_fitted_at: dict[str, float] = {}


class ContainerGuard:
    """One box's watch on one of the container's limits."""

    next_look_s = _SHORTEST_S

    def __init__(self, container: Gauge) -> None:
        self.container = container

    def prepare(self) -> None:
        """Get ready before the box's first process starts. This may block."""

    def look(self, own_use: Callable[[], int]) -> Crowding | None:
        """Check the container's use. Return a `Crowding` if this box must be ended to make room, and otherwise None."""
        raise NotImplementedError

    def note_idle(self) -> None:
        """Note that the box had nothing to watch, so that the gap before the next look is not taken for lateness."""

    def overdue_write(self) -> Callable[[], None] | None:
        """Return the write to a cgroup file that the last look called for, if any. Calling it can block."""
        return None

    def times_enforced(self) -> int:
        return self.container.times_enforced()

    def explain(self, peak: int | None, times_before: int) -> Crowding | None:
        """For a run that has ended, return a `Crowding` if the container's limit was reached while it ran.

        `times_before` is what `times_enforced` returned at its start.
        """
        raise NotImplementedError


class RunsLimit(ContainerGuard):
    """Keeps the limit of the runs' cgroup in step with what the caller uses.

    Any keeper may write the limit, since all of them compute it from the same figures.
    """

    def __init__(self, container: Gauge, folder: str) -> None:
        self._runs = type(container)(folder)
        self._due: bytes | None = None
        super().__init__(container)

    def prepare(self) -> None:
        self.next_look_s = _SHORTEST_FIT_S
        if time.monotonic() < _fitted_at.get(self._runs.resource, 0) + _FIT_KEPT_S:
            return
        _fitted_at[self._runs.resource] = time.monotonic()
        self.look(int)
        try:
            if lower := self.overdue_write():
                lower()
        except OSError as error:
            raise SandboxNotAvailable(
                f"The kernel refused a limit on {self._runs.folder}: {error.strerror}. Run `governor doctor`."
            ) from None

    def look(self, own_use: Callable[[], int]) -> Crowding | None:
        container, runs = self.container, self._runs
        self.next_look_s, self._due = _SHORTEST_FIT_S, None
        limit, before, used, after = container.limit(), runs.used(), container.used(), runs.used()
        in_force = runs.limit()
        if limit is None or before is None or used is None or after is None:
            self.next_look_s, self._due = _LONGEST_S, None if in_force is None else b"max"
            return None
        margin = container.margin(limit)
        # The files are not read at one instant. If the runs grew or died between the reads, the use outside their
        # cgroup can't be worked out, so the limit stays as it is.
        if in_force is not None and abs(after - before) > margin // 4:
            return None
        left = limit - max(0, used - min(before, after))
        room = max(left - margin, left // 2, _LEAST_ROOM[container.resource])
        if in_force is None or abs(room - in_force) > (left - room) // 4:
            self._due = b"%d" % room
        reach_s = (limit - used) / _FASTEST_GROWTH[container.resource]
        self.next_look_s = min(max(reach_s, _SHORTEST_FIT_S), _LONGEST_S)
        return None

    def overdue_write(self) -> Callable[[], None] | None:
        """The write is left to the caller, because lowering memory.max blocks until the kernel has freed enough."""
        due, self._due = self._due, None
        return None if due is None else lambda: write(f"{self._runs.folder}/{self._runs.limit_file}", due)

    def times_enforced(self) -> int:
        return self.container.times_enforced() + self._runs.times_enforced()

    def explain(self, peak: int | None, times_before: int) -> Crowding | None:
        limit, room = self.container.limit(), self._runs.limit()
        if limit is None or room is None:
            return None
        was_met = self.times_enforced() > times_before
        # Before Linux 6.11 a refused fork is not counted in the cgroup that has the limit, so the peak is checked too.
        if self.container.resource == "pids":
            was_met |= int(read(self._runs.folder + "/pids.peak") or 0) >= room
        # The run's peak leaves out the two helper tasks that its isolation adds.
        is_alone = peak is not None and peak >= _NEARLY_ALL * room - 2
        return Crowding(self.container.resource, limit, room, is_alone) if was_met else None


class ContainerSampler(ContainerGuard):
    """Guards the container by sampling, where no cgroup holds all the runs. This is only a best effort.

    The less room is left, the more often it looks.
    """

    def __init__(self, container: Gauge) -> None:
        super().__init__(container)
        self._used = 0
        self._looked_at: float | None = None
        # While the margin is used up, these are the container's use and this box's use at the last look.
        self._last_figures: tuple[int, int] | None = None
        self._search_due = 0.0
        self._least_shared_bytes: int | None = None

    def look(self, own_use: Callable[[], int]) -> Crowding | None:
        container = self.container
        limit, used = container.limit(), container.used()
        if limit is None or used is None:
            self.next_look_s = _LONGEST_S
            return None
        free, margin, shared = limit - used, container.margin(limit), self._shared_growth()
        margin += min(margin, self._growth_while_late(used))
        has_grown, self._used = used > self._used, used
        reach_s = (free - margin) / _FASTEST_GROWTH[container.resource]
        self.next_look_s = min(max(reach_s, _SHORTEST_S if has_grown else _SHORTEST_STEADY_S), _LONGEST_S)
        if free >= margin:
            self._last_figures = None
            return None
        if self._last_figures and used <= self._last_figures[0]:
            self._last_figures = (used, self._last_figures[1])
            return None
        own, before = own_use(), self._last_figures
        if own > _MOST * used:
            return Crowding(container.resource, limit, own, True)
        is_growing = before is not None and 2 * (own - before[1]) > used - before[0]
        if not is_growing and time.monotonic() < self._search_due:
            return None
        self._last_figures, began = (used, own), time.monotonic()
        others, is_one_dying = use_by_other_keepers(container)
        self._search_due = began + _PAUSE_PER_SEARCH * (time.monotonic() - began)
        if (container.used() or 0) < used - margin // 16:
            return None  # Another run has given way during the search, which may therefore have missed it.
        all_runs = own + sum(others)
        # If the caller's own use has taken part of the margin, the runs may still have half of what the caller leaves.
        if max(all_runs, shared) <= free:
            return None
        is_largest = own >= max(others, default=0) and not is_one_dying
        # The largest run gives way. Once half of the margin is gone, a growing run does too, because it can't wait for
        # the largest run's keeper to act. If files in /dev/shm have grown by more than all runs' processes hold, this
        # run gives way as well, since any run may have written them.
        if is_largest or (is_growing and 2 * free < margin) or shared > all_runs:
            return Crowding(container.resource, limit, max(all_runs, shared), own >= _NEARLY_ALL * all_runs)
        return None

    def explain(self, peak: int | None, times_before: int) -> Crowding | None:
        """Explain a run that the kernel stopped at the container's limit between two samples."""
        limit, used = self.container.limit(), self.container.used()
        if limit is None or used is None or self.times_enforced() == times_before:
            return None
        room = max(0, limit - used)
        # The sampled peak of such a quick run says little. But if no other run uses anything, this one must have filled
        # the container.
        is_alone = room > self.container.margin(limit) and not any(use_by_other_keepers(self.container)[0])
        return Crowding(self.container.resource, limit, room, is_alone or (peak or 0) > _MOST * limit)

    def note_idle(self) -> None:
        self._looked_at = None

    def _growth_while_late(self, used: int) -> int:
        """Return how much to widen the margin because this look came late.

        A keeper that is short of CPU will be slow to kill too, so it must begin sooner.
        """
        before, self._looked_at = self._looked_at, time.monotonic()
        if before is None or used <= self._used or (gap_s := self._looked_at - before) <= self.next_look_s:
            return 0
        return int(_LOOKS_PER_KILL * (used - self._used) * (1 - self.next_look_s / gap_s))

    def _shared_growth(self) -> int:
        if not isinstance(self.container, ContainerMemory):
            return 0
        now = self.container.shared_bytes
        self._least_shared_bytes = now if self._least_shared_bytes is None else min(now, self._least_shared_bytes)
        return now - self._least_shared_bytes


def use_by_other_keepers(container: Gauge) -> tuple[list[int], bool]:
    """What the processes below each other keeper in the container use, and whether one is freeing its memory."""
    children: dict[int, list[procfs.Process]] = {}
    for pid in procfs.all_pids():
        if process := procfs.process(pid):
            children.setdefault(process.parent, []).append(process)
    uses, is_one_dying = [], False
    for keeper in children:
        if keeper == os.getpid() or procfs.name(keeper) != KEEPER_NAME or not container.holds(keeper):
            continue
        tree = list(children[keeper])
        for member in tree:
            tree += children.get(member.pid, [])
        if container.resource == "pids":
            uses.append(sum(member.threads for member in tree))
        else:
            uses.append(sum(sum(procfs.resident_bytes(member.live_task)[:2]) for member in tree))
            is_one_dying |= any(member.is_alive and member.size[0] == b"0" for member in tree)
    return uses, is_one_dying


def make_runs_folder(root: str, controllers: tuple[str, ...]) -> str:
    folder = f"{root}/{_RUNS_FOLDER}"
    try:
        os.makedirs(folder, exist_ok=True)
        with Group(folder) as runs:
            runs.hand_down(controllers)
    except OSError as error:
        raise SandboxNotAvailable(f"The kernel refused the cgroup {folder}: {error.strerror}.") from None
    return folder
