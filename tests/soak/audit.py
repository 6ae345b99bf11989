"""Judging what the callers saw, and what the history says, against the jobs and the blows."""

import collections
import json
from dataclasses import dataclass

from soak.jobs import Job

_DYING_S = 0.1  # a process that was just sent SIGKILL may still finish the read that it is in


@dataclass
class Entry:
    job: Job
    caller_pid: int
    began_at: float
    ended_at: float | None = None  # or when its caller was killed
    report: dict | None = None  # None if its caller was killed first


@dataclass(frozen=True)
class Kill:
    role: str
    owner: int | str
    sent_from: float
    sent_by: float


def parsed(history_lines):
    """A full folder cuts lines short. A record that is missing for any other reason is found by `audit`."""
    records = []
    for line in history_lines:
        try:
            records.append(json.loads(line))
        except ValueError:
            pass
    return records


def audit(entries, kills, records, was_full):
    """Yields each fault."""
    for key in ("run_id", "agent"):
        for value, count in collections.Counter(record[key] for record in records).items():
            if count > 1:
                yield f"{key} {value} is in the history {count} times"
    by_agent = {record["agent"]: record for record in records}
    unspent = [kill for kill in kills if kill.role in ("keeper", "anchor")]
    for entry in sorted(entries, key=lambda entry: entry.ended_at):
        record = by_agent.get(entry.job.agent)
        faults = _of_call(entry, record, kills, unspent, was_full) if entry.report else _of_orphan(entry, record, kills)
        yield from (f"{entry.job}: {fault}" for fault in faults)


def _of_call(entry, record, kills, unspent, was_full):
    job, result, error = entry.job, entry.report["result"], entry.report["error"]
    yield from entry.report["faults"]
    if error:
        # The error names the scope whose anchor was killed, or says that a helper died.
        is_explained = isinstance(error, RuntimeError) and any(
            _may_have_hit(kill, entry) and (kill.owner if kill.role == "anchor" else "died") in str(error)
            for kill in kills
        )
        if type(error).__name__ != job.kind.outcome and not is_explained:
            yield f"raised {error!r}"
    elif result is None:
        yield from _of_orphan(entry, record, kills)
    elif result.outcome == "lost":
        # One death loses one run at most.
        suspects = [kill for kill in unspent if _may_have_hit(kill, entry, result.run_id)]
        if suspects:
            unspent.remove(min(suspects, key=lambda kill: kill.role != "anchor"))
        else:
            yield "lost, though no helper of its own was killed"
        if not result.retryable or result.exit_code == 0:
            yield f"lost, but {result}"
        if record and record["kind"] == "run" and record["outcome"] not in ("lost", job.kind.outcome):
            yield f"lost, and recorded as {record}"  # a keeper may die between recording and telling
    else:
        kind = job.kind
        is_right = kind.exit_code in (None, result.exit_code) and kind.stdout in (None, result.stdout)
        if result.outcome != kind.outcome or not is_right:
            yield f"should be {kind.outcome}, but is {result!r:.1500}"
        if not 0 <= result.duration_s <= entry.ended_at - entry.began_at:
            yield f"can't have taken {result.duration_s} s"
        if record is None and not was_full(entry.began_at, entry.ended_at):
            yield "is not in the history"
        if record and (record["run_id"], record.get("outcome")) != (result.run_id, result.outcome):
            yield f"is {result.outcome}, but recorded as {record}"


def _of_orphan(entry, record, kills):
    """Its caller died or gave up on it, so only the history says how it ended."""
    if record and record["kind"] == "run" and record["outcome"] not in ("cancelled", entry.job.kind.outcome):
        owners = (entry.caller_pid, record["run_id"])
        was_hit = any(kill.owner in owners and kill.role != "template" and _is_since(kill, entry) for kill in kills)
        if record["outcome"] != "lost" or not was_hit:
            yield f"was given up, and recorded as {record}"


def _may_have_hit(kill, entry, run_id=None):
    is_its_own = run_id in (None, kill.owner) if kill.role == "anchor" else kill.owner == entry.caller_pid
    return is_its_own and _is_since(kill, entry) and kill.sent_from <= entry.ended_at


def _is_since(kill, entry):
    return entry.began_at <= kill.sent_by + _DYING_S
