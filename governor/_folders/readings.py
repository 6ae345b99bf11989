"""What a run or a pool uses, beside its limits."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from governor._kernel.cgroupfs import limits, memory
from governor._kernel.cgroupfs.group import Group

Status = dict[str, Any]  # of a live run, or the record of a past one

# Each limit that has a figure to approach it, spelt as its outcome, and its field in a policy.
FIELD_OF = {
    "memory": "memory_bytes",
    "pids": "nproc",
    "cpu_time": "cpu_seconds",
    "wall_time": "wall_seconds",
    "disk": "write_bytes",
}
POOL_READINGS = ("memory", "pids", "reserved", "lent")


class Reading(NamedTuple):
    used: float | None  # None is unknown
    limit: float | None  # None is no limit

    @property
    def ratio(self) -> float | None:
        return self.used / self.limit if self.used is not None and self.limit else None


def is_sandbox(status: Status) -> bool:
    """Whether this is a lasting sandbox as a whole, and not one of its commands or a one-off run."""
    return status["run_id"] is not None and bool(status.get("sandbox") == status["run_id"])


def with_commands(entries: Iterable[Status]) -> list[Status]:
    """Each live run and sandbox, and after a sandbox its running commands."""
    return [status for entry in entries for status in (entry, *entry.get("commands", ()))]


def count_held(entry: Status) -> int:
    """Of a run, or of a sandbox's commands. A sandbox in which only background processes are held counts as one."""
    return max(entry["state"] == "held", sum(command["state"] == "held" for command in entry.get("commands", ())))


def longest_hold_s(entries: Iterable[Status]) -> float | None:
    return max((entry["held_for_s"] for entry in entries if entry.get("held_for_s") is not None), default=None)


def run_readings(run: Status) -> dict[str, Reading]:
    """By limit. Memory and tasks are a live run's present ones, and a past run's peaks.

    A sandbox's budgets are for each of its commands, so its own time and writes have no limit to approach.
    """
    usage = run.get("usage", {})
    is_live = "state" in run
    used = {
        "memory": run.get("memory_bytes") if is_live else usage.get("memory_peak_bytes"),
        "pids": run.get("tasks") if is_live else usage.get("tasks_peak"),
        "cpu_time": usage.get("cpu_s"),
        "wall_time": run.get("duration_s"),
        "disk": usage.get("write_bytes"),
    }
    set_to = run.get("limits", {})
    if is_sandbox(run):
        set_to = {field: set_to.get(field) for field in ("memory_bytes", "nproc")}
    return {limit: Reading(used[limit], set_to.get(field)) for limit, field in FIELD_OF.items()}


def sum_known(figures: Iterable[float | None]) -> float | None:
    """0 for no figures at all, and None if none of them is known."""
    listed = list(figures)
    known = [figure for figure in listed if figure is not None]
    return sum(known) if known or not listed else None


def pool_readings(ceiling: dict[str, Any], places: list[tuple[str, str]], runs: list[Status]) -> dict[str, Reading]:
    """A pool's `memory` and `pids`: those of its cgroups, and of its live runs that are in none of them.

    Its `reserved` and `lent` memory are the sums of its live runs'.
    """
    parts: list[dict[str, Reading]] = []
    in_cgroup = set()
    for backend, folder in places:
        try:
            with Group(folder) as group:
                parts.append(
                    {
                        "memory": Reading(memory.in_use_bytes(group), limits.read(group, "memory_bytes")),
                        "pids": Reading(group.number("pids.current"), limits.read(group, "nproc")),
                    }
                )
            in_cgroup.add(backend)
        except OSError:
            pass  # not made yet, or just removed
    members = [run for run in runs if run["pool"] == ceiling["name"]]
    outside = [run_readings(run) for run in members if run["backend"] not in in_cgroup]
    promised = {
        name: Reading(sum_known(run.get(f"memory_{name}_bytes") for run in members), None) for name in POOL_READINGS[2:]
    }
    return promised | {
        # The kernel's limit comes first, since an operator may have changed it with systemctl.
        limit: Reading(
            sum_known(part[limit].used for part in (*parts, *outside)),
            next((part[limit].limit for part in parts if part[limit].limit), ceiling.get(FIELD_OF[limit])),
        )
        for limit in POOL_READINGS[:2]
    }
