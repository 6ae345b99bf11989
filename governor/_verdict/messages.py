"""One or two plain sentences for each outcome: what happened, the limit, the figure, and what to do."""

from __future__ import annotations

import signal
from typing import Any

from governor._policy.limits import Limits
from governor._policy.quantities import format_size, format_time
from governor._text.names import printable
from governor._verdict.evidence import Evidence

_SURVIVED = {
    "memory": "a process was killed for lack of memory",
    "pids": "a new process or thread was refused",
    "file_size": "a file reached the size limit",
    "disk": "a private temporary folder filled up",
    "output": "the middle of its output was cut",
}
# No limit sends these, so they call for no search for one.
_EVERYDAY_SIGNALS = {
    "SIGINT": "as by Ctrl-C",
    "SIGQUIT": "as by Ctrl-\\",
    "SIGHUP": "as when a terminal closes",
    "SIGPIPE": "as when the reader of its output has gone",
}
_OWN_PID_NAMESPACE = ("bubblewrap",)
_MUCH = 0.2  # This share of a sandbox's ceiling is worth mentioning in a message.
_MOST_COMMAND_CHARACTERS = 80
_MOST_HOST_CHARACTERS = 100
_MOST_ENDPOINTS_NAMED = 5


def _ending(evidence: Evidence) -> str:
    verb = "Killed" if evidence.stopped_for or evidence.returncode <= 0 else "Failed"
    return f"{verb} after {format_time(evidence.duration_s)}"


def _size_limit(size_bytes: int | None) -> str:
    return "" if size_bytes is None else f" (limit {format_size(size_bytes)})"


def _task_limit(tasks: int | None) -> str:
    return "" if tasks is None else f" (limit {tasks})"


def _time_limit(seconds: float | None) -> str:
    return "" if seconds is None else f" (limit {format_time(seconds)})"


def over_write_budget(evidence: Evidence) -> bool:
    written, budget = evidence.usage["write_bytes"], evidence.limits.get("write_bytes")
    return written is not None and budget is not None and bool(written > budget)


def exited(evidence: Evidence) -> str:
    message = f"Exited with code {evidence.returncode} after {format_time(evidence.duration_s)}."
    peak_bytes, limit_bytes = evidence.usage["memory_peak_bytes"] or 0, evidence.limits.get("memory_bytes")
    if (
        not evidence.hits.touches
        and (evidence.enforced or {}).get("memory_bytes") == "watchdog"
        and peak_bytes > (limit_bytes or peak_bytes)
    ):
        return (
            f"{message} Its memory peaked at {format_size(peak_bytes)}{_size_limit(limit_bytes)}, "
            "between two samples or in mapped files, so another run may be killed."
        )
    return message + _survived(evidence)


def signaled(evidence: Evidence) -> str:
    number = -evidence.returncode
    name = next((known.name for known in signal.Signals if known == number), f"signal {number}")
    start = f"Ended by {name} after {format_time(evidence.duration_s)}"
    if name in _EVERYDAY_SIGNALS:
        return f"{start}, {_EVERYDAY_SIGNALS[name]}.{_survived(evidence)}"
    crashed = name in ("SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGABRT", "SIGTRAP")
    advice = "The program crashed: look at its error output" if crashed else "Governor did not send it"
    return f"{start}, and no limit explains it. {advice}.{_survived(evidence)}"


def _survived(evidence: Evidence) -> str:
    survived = dict.fromkeys(_SURVIVED[touch.limit] for touch in evidence.hits.touches if touch.limit in _SURVIVED)
    return f" On the way, {' and '.join(survived)}." if survived else ""


def memory(evidence: Evidence) -> str:
    if evidence.last_owner("memory") == "sandbox":
        near = evidence.neighbours
        much_bytes = _MUCH * (near.memory_bytes or float("inf"))
        shares = (("Other commands' processes", near.others_bytes), ("Files in /tmp and /dev/shm", near.tmpfs_bytes))
        held = "".join(f" {who} hold {format_size(size)} of it." for who, size in shares if size >= much_bytes)
        advice = "Free that, use less or raise the limit" if held else "Use less memory or raise the limit"
        return f"{_ending(evidence)}: its sandbox ran out of memory{_size_limit(near.memory_bytes)}.{held} {advice}."
    limit = _size_limit(evidence.as_when_hit("memory", "memory_bytes"))
    return f"{_ending(evidence)}: out of memory{limit}. Use less memory or raise the limit."


def pids(evidence: Evidence) -> str:
    if evidence.last_owner("pids") == "sandbox":
        near = evidence.neighbours
        is_much = near.others_tasks >= _MUCH * (near.nproc or float("inf"))
        held = f" Other commands' processes hold {near.others_tasks} of them." if is_much else ""
        return (
            f"{_ending(evidence)}: too many processes and threads in its sandbox{_task_limit(near.nproc)}.{held} "
            "Start fewer at once or raise the limit."
        )
    limit = _task_limit(evidence.as_when_hit("pids", "nproc"))
    return f"{_ending(evidence)}: too many processes and threads{limit}. Start fewer at once or raise the limit."


def cpu_time(evidence: Evidence) -> str:
    used = format_time(evidence.usage["cpu_s"]) if evidence.usage["cpu_s"] is not None else "all"
    return (
        f"{_ending(evidence)}: used {used} of CPU time{_time_limit(evidence.limits.get('cpu_seconds'))}. "
        "Look for an endless loop, do less work or raise the limit."
    )


def wall_time(evidence: Evidence, starved: bool) -> str:
    start = f"{_ending(evidence)}: timed out{_time_limit(evidence.limits.get('wall_seconds'))}"
    cpu_s, throttled_s = evidence.usage["cpu_s"], evidence.usage["throttled_s"]
    if evidence.was_unread:
        return f"{start}, blocked on output that its caller left unread. Retry it with a caller that keeps reading."
    if starved:
        waited = format_time(min(evidence.starved_s or 0, evidence.duration_s))
        return f"{start}, starved for {waited} of it by others on the CPUs. Retry when the host is less busy."
    if evidence.own("pids") and "pids" not in dict(evidence.hits.raised_from):
        limit = _task_limit(evidence.limits.get("nproc"))
        return f"{start} while held at its number of processes and threads{limit}. Look for runaway forking."
    if throttled_s is not None and throttled_s > evidence.duration_s / 2 and evidence.limits.get("cpu_cores"):
        return f"{start}, slowed by its limit of {evidence.limits['cpu_cores']:g} cores. Do less work or raise a limit."
    if cpu_s is not None and cpu_s < evidence.duration_s / 10:
        return f"{start}, mostly idle. Look for a wait that never ends, such as for input, or raise the limit."
    return f"{start}. Make it finish sooner or raise the limit."


def file_size(evidence: Evidence) -> str:
    which = printable(evidence.full_file) if evidence.full_file else "a file"
    limit = _size_limit(evidence.limits.get("fsize_bytes"))
    return f"{_ending(evidence)}: {which} reached the largest file size{limit}. Write smaller files or raise the limit."


def disk(evidence: Evidence) -> str:
    if evidence.full_tmpfs and not evidence.stopped_for and not over_write_budget(evidence):
        where, size_bytes = evidence.full_tmpfs
        limit = _size_limit(size_bytes)
        return f"{_ending(evidence)}: its private {where} is full{limit}. Write less there or raise tmp_bytes."
    written = format_size(evidence.usage["write_bytes"]) if evidence.usage["write_bytes"] else "too much"
    limit = _size_limit(evidence.limits.get("write_bytes"))
    return f"{_ending(evidence)}: wrote {written} to disk{limit}. Write less or raise the limit."


def output(evidence: Evidence) -> str:
    limit = _size_limit(evidence.limits.get("output_bytes"))
    return f"{_ending(evidence)}: printed too much{limit}. Print less, or write to a file."


def crowded_out(evidence: Evidence, limit: str, alone: bool) -> str:
    lack = "ran out of memory" if limit == "memory" else "had no room for another process or thread"
    whose, ceiling = "the host", ""
    if evidence.pool and evidence.crowded_by(limit) == "pool":
        whose = f"its pool {evidence.pool['name']!r}"
        pool = evidence.pool
        ceiling = _size_limit(pool["memory_bytes"]) if limit == "memory" else _task_limit(pool["nproc"])
    elif evidence.crowded_by(limit) == "sandbox":
        ceiling = _size_limit(evidence.neighbours.memory_bytes)
        return f"{_ending(evidence)}: its sandbox {lack}{ceiling}, of which another command held the most. Retry it."
    elif container := evidence.container_hit(limit):
        size, room = map(format_size if limit == "memory" else "{:,}".format, (container.size, container.room))
        whose, ceiling = "its container", f" (limit {size}, of which runs had {room})"
    if alone:
        return f"{_ending(evidence)}: {whose} {lack}{ceiling}, filled by this run alone. Use less or raise that."
    return f"{_ending(evidence)}: {whose} {lack}{ceiling}. The run was within its own limits, so retry it."


def cancelled(evidence: Evidence) -> str:
    return f"Stopped after {format_time(evidence.duration_s)} by {evidence.stopped_by}. No limit ended it."


def lost(evidence: Evidence) -> str:
    message = "The run was ended without a verdict, because a helper process of Governor's died. Retry it."
    if evidence.isolation in _OWN_PID_NAMESPACE:
        return message
    return f"{message} The command could have caused that itself, as by killing its parent; use_bubblewrap prevents it."


def flood(evidence: Evidence) -> str:
    printed = format_size(sum(evidence.dropped) + (evidence.limits.get("output_bytes") or 0))
    return f" It printed a flood of over {printed} meanwhile, so look for a loop that never ends."


def held(evidence: Evidence) -> str:
    return (
        f" It was held for {format_time(evidence.usage['held_s'])} while its pool had no memory to lend. "
        "The hold may be the cause, since the program's own timers ran on, so try it again."
    )


def others_held(evidence: Evidence) -> str:
    return (
        f" Meanwhile other processes of its sandbox were held for {format_time(evidence.others_held_s)}, since the "
        "pool had no memory to lend. If it was waiting for them, the hold may be the cause, so try it again."
    )


def orphans(evidence: Evidence) -> str:
    what = (
        "1 background process was"
        if evidence.orphans_killed == 1
        else f"{evidence.orphans_killed} background processes were"
    )
    return f" {what} killed as it ended. To keep a server between commands, use a Sandbox."


def survivors(evidence: Evidence) -> str:
    return f" {evidence.survivors} of its processes could not be killed, and may still run."


def background_killed(description: dict[str, Any], limit: str, owner: str, limits: Limits) -> str:
    """A note for the next result in a sandbox. `description` is that of the command that left the process behind."""
    command = description["command"] or ""
    cut = "..." * (len(command) > _MOST_COMMAND_CHARACTERS)
    source = f"`{command[:_MOST_COMMAND_CHARACTERS]}{cut}`" if command else f"run {description['run_id']}"
    whose = {"agent": "it", "pool": "the sandbox's pool"}.get(owner, f"the {owner}")
    limits = limits if owner in ("agent", "sandbox") else {}
    why = {
        "memory": f"{whose} ran out of memory{_size_limit(limits.get('memory_bytes'))}",
        "pids": f"{whose} had too many processes and threads{_task_limit(limits.get('nproc'))}",
        "disk": f"it wrote too much to disk{_size_limit(limits.get('write_bytes'))}",
    }[limit]
    return f"A background process of {source} was killed: {why}."


def still_full(where: str, size_bytes: int) -> str:
    return f"The sandbox's {where} is full{_size_limit(size_bytes)}, by others' files. Delete files there to go on."


def maybe_full_file(path: str, size_bytes: int) -> str:
    return (
        f"{printable(path)} is at the largest file size{_size_limit(size_bytes)}, but another run may have written it."
    )


def denied(evidence: Evidence) -> str:
    """Say what the proxy refused. The agent chose the host names, so they are shortened and quoted."""
    endpoints = []
    for host, port, _ in evidence.denied[:_MOST_ENDPOINTS_NAMED]:
        shown = host if len(host) <= _MOST_HOST_CHARACTERS else host[:_MOST_HOST_CHARACTERS] + "..."
        endpoints.append(ascii(f"[{shown}]:{port}" if ":" in host and host[0] != "[" else f"{shown}:{port}"))
    more = len(evidence.denied) - len(endpoints)
    listed = ", ".join(endpoints) + (f" and {more} more" if more else "")
    return f" The proxy refused {listed}. It reaches only what allow_hosts (--allow-host) opens."


BY_OUTCOME = {
    describe.__name__: describe
    for describe in (signaled, memory, pids, cpu_time, file_size, disk, output, cancelled, lost)
}
