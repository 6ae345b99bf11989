"""What a run or a pool uses, beside its limits."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from governor._linux.cgroupfs import limits, memory
from governor._linux.cgroupfs.group import Group

Status = dict[str, Any]  # This is the status of a live run, or the record of a past one.

# These are the limits whose use can be measured. The name of each one's outcome maps to its field in a policy.
FIELD_OF = {
    "memory": "memory_bytes",
    "pids": "nproc",
    "cpu_time": "cpu_seconds",
    "wall_time": "wall_seconds",
    "disk": "write_bytes",
}
POOL_READINGS = ("memory", "pids", "reserved", "lent")


class Reading(NamedTuple):
    used: float | None  # None means that the use is unknown.
    limit: float | None  # None means that there is no limit.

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
    """Count how many of a run, or of a sandbox's commands, are frozen until their pool can lend memory.

    A sandbox in which only background processes are held counts as one.
    """
    return max(entry["state"] == "held", sum(command["state"] == "held" for command in entry.get("commands", ())))


def longest_hold_s(entries: Iterable[Status]) -> float | None:
    return max((entry["held_for_s"] for entry in entries if entry.get("held_for_s") is not None), default=None)


def run_readings(run: Status) -> dict[str, Reading]:
    """Return a run's use of each limit. Memory and tasks are current for a live run, and peaks for a past one.

    A sandbox's budgets apply to each command separately, so its own total time and writes have no limit.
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
    """Sum the figures that are known. Return 0 if there are no figures, and None if all of them are unknown."""
    listed = list(figures)
    known = [figure for figure in listed if figure is not None]
    return sum(known) if known or not listed else None


def pool_readings(
    ceiling: dict[str, Any], pool_cgroups: list[tuple[str, str]], runs: list[Status]
) -> dict[str, Reading]:
    """Return a pool's use.

    Its `memory` and `pids` are those of its cgroups, plus those of its live runs that are in none of these cgroups. Its
    `reserved` and `lent` memory are summed over its live runs.
    """
    parts: list[dict[str, Reading]] = []
    in_cgroup = set()
    for backend, folder in pool_cgroups:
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
            pass  # The cgroup has not been made yet, or has just been removed.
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
