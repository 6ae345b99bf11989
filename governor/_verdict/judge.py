"""Which limit ended a run, and whose fault that was."""

from __future__ import annotations

from typing import Any

from governor._verdict import advice, messages
from governor._verdict.evidence import Evidence, listed_denials

_SIGKILL = 9
_LONG_HOLD_S = 1
_AFTERMATH_S = 2  # A run that fails this soon after one of its processes was killed for memory has failed of that.
_RLIMIT_NAMES = {"cpu_time": "cpu", "memory": "memory", "file_size": "fsize"}
_NEARLY_ALL = 0.9  # This is below 1 because a pool's counters also include helpers, and the caches of finished runs.


def judge(evidence: Evidence) -> dict[str, Any]:
    """The run's report, with the keys of `SandboxResult.to_dict`."""
    outcome = outcome_of(evidence)
    exit_code = evidence.returncode or (0 if outcome == "exited" else -_SIGKILL)
    if outcome == "exited":
        retryable, message = False, messages.exited(evidence)
    elif outcome == "crowded_out":
        limit = "memory" if evidence.crowded_by("memory") else "pids"
        container = evidence.container_hit(limit)
        retryable = not (container.is_alone if container else _filled_pool_alone(evidence, limit))
        message = messages.crowded_out(evidence, limit, alone=not retryable)
    elif outcome == "wall_time":
        is_starved = (evidence.starved_s or 0) > evidence.duration_s / 2
        retryable, message = is_starved or evidence.was_unread, messages.wall_time(evidence, is_starved)
    else:
        retryable, message = outcome == "lost", messages.BY_OUTCOME[outcome](evidence)
    if outcome in ("wall_time", "cpu_time") and any(evidence.dropped) and not evidence.was_unread:
        message += messages.flood(evidence)
    if outcome in ("exited", "signaled") and evidence.orphans_killed and not evidence.sandbox:
        message += messages.orphans(evidence)
    if may_have_failed_of_hold(outcome, exit_code, evidence.usage.get("held_s")):
        message += messages.held(evidence)
    elif may_have_failed_of_hold(outcome, exit_code, evidence.others_held_s):
        message += messages.others_held(evidence)
    if evidence.survivors:
        message += messages.survivors(evidence)
    if evidence.denied and exit_code:
        message += messages.denied(evidence)
    return {
        "exit_code": exit_code,
        "duration_s": evidence.duration_s,
        "timed_out": outcome == "wall_time",
        "rlimit_hit": _RLIMIT_NAMES.get(outcome),
        "killed": exit_code < 0 or evidence.stopped_for is not None,
        "outcome": outcome,
        "message": " ".join((message, *(advice.on_profile(evidence) if exit_code else ()), *evidence.notes)),
        "retryable": retryable,
        "hits": evidence.hits.listed(),
        "usage": dict(evidence.usage),
        "enforced": dict(evidence.enforced or {}),
        "stdout_dropped": evidence.dropped[0],
        "stderr_dropped": evidence.dropped[1],
        "orphans_killed": evidence.orphans_killed,
        "run_id": evidence.run_id,
        "agent": evidence.agent,
        "backend": evidence.backend,
        "sandbox": evidence.sandbox,
        "isolation": evidence.isolation,
        "denied": listed_denials({(host, port): count for host, port, count in evidence.denied}),
        "snapshot": evidence.snapshot,
        "ok": exit_code == 0,
    }


def may_have_failed_of_hold(outcome: str, exit_code: int, held_s: float | None) -> bool:
    """Whether a run may have failed because it was frozen while it waited for its pool's memory.

    A program's own timers run on while it is frozen, and so do those of the servers that it talks to.
    """
    return bool(exit_code) and outcome in ("exited", "signaled", "wall_time") and (held_s or 0) > _LONG_HOLD_S


def outcome_of(evidence: Evidence) -> str:
    if evidence.stopped_for:
        return evidence.stopped_for
    if evidence.hits.touches or evidence.signals_sent:
        return _outcome_of_own_ending(evidence)
    return "signaled" if evidence.returncode < 0 else "exited"


def _outcome_of_own_ending(evidence: Evidence) -> str:
    """The outcome when the main process ended before Governor stepped in.

    A limit that would have ended the run counts all the same, so that the verdict doesn't depend on who was quicker.
    """
    failed = evidence.returncode != 0
    if "memory" in evidence.kill_on or (failed and not _went_on_after_oom_kill(evidence)):
        # A run that may survive an OOM kill can hit several owners' limits. The last hit is the one that ended it.
        was_own_last = evidence.last_owner("memory") in ("agent", "sandbox")
        if evidence.own("memory") and ("memory" in evidence.kill_on or was_own_last):
            return "memory"
        if evidence.crowded_by("memory"):
            return "crowded_out"
    if evidence.own("cpu_time"):
        return "cpu_time"
    if evidence.own("disk") and (failed or messages.over_write_budget(evidence)):
        return "disk"
    if evidence.own("output") and "output" in evidence.kill_on:
        return "output"
    if -evidence.returncode in evidence.signals_sent:
        return "cancelled"
    if evidence.own("file_size") and failed:
        return "file_size"
    if evidence.own("pids") and (failed or "pids" in evidence.kill_on):
        return "pids"
    if evidence.crowded_by("pids") and failed:
        return "crowded_out"
    return "signaled" if evidence.returncode < 0 else "exited"


def _went_on_after_oom_kill(evidence: Evidence) -> bool:
    """An agent whose command was killed in the morning can fail in the evening, for a reason of its own."""
    killed_at_s = dict(evidence.hits.last_at_s).get("memory", evidence.duration_s)
    return evidence.duration_s - killed_at_s > _AFTERMATH_S


def _filled_pool_alone(evidence: Evidence, limit: str) -> bool:
    if evidence.pool is None or evidence.crowded_by(limit) != "pool":
        return False
    if limit == "memory":
        peak, ceiling, helpers = evidence.usage["memory_peak_bytes"], evidence.pool["memory_bytes"], 0
    else:
        peak, ceiling, helpers = evidence.usage["tasks_peak"], evidence.pool["nproc"], evidence.pool.get("helpers", 0)
    return peak is not None and ceiling is not None and bool(peak + helpers >= _NEARLY_ALL * ceiling)
