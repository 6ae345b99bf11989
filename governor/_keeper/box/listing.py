"""The figures of a whole sandbox, as `governor ps` and `usage()` show them."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

from governor._keeper.box.place import Place
from governor._linux import procfs
from governor._verdict.evidence import UNKNOWN_USAGE

_MOST_BACKGROUND = 200


def of_sandbox(place: Place, used: Mapping[str, float], commands: list[dict[str, Any]]) -> dict[str, Any]:
    """`used` has the CPU time and the writes of the commands that have gone, and `commands` the live ones' status."""
    memory_bytes, tasks = place.enclosure.current()
    trees = [command.tree for command in place.started()]
    usage = UNKNOWN_USAGE | place.enclosure.usage()
    usage["held_s"] = place.borrower.held_s if place.borrower else 0.0
    if procfs.COUNTS_WRITES:
        usage["write_bytes"] = used["write_bytes"] + sum(tree.written_bytes() or 0 for tree in trees)
    if not place.enclosure.cgroup:
        usage["cpu_s"] += used["cpu_s"] + sum(tree.cpu_s() for tree in trees)
    waiting = [
        description | {"state": "waiting", "waiting_since": description["started_at"]}
        for run_id, description in place.asked_for.items()
        if run_id not in place.commands
    ]
    background = (
        {
            "run_id": command.spec.run_id,
            "pid": process.pid,
            "name": procfs.name(process.pid).decode(errors="replace"),
            "is_held": command.is_held,
            "memory_bytes": sum(procfs.resident_bytes(process.live_task)),
        }
        for command in place.started()
        if command.is_in_background
        for process in command.tree.last_members()
        if process.is_alive
    )
    return place.description | {
        **(place.borrower.status() if place.borrower else {}),
        "pid": None,
        "usage": usage,
        "hits": [],
        "memory_bytes": memory_bytes,
        "tasks": tasks,
        "commands": commands + waiting,
        "background": list(itertools.islice(background, _MOST_BACKGROUND)),
    }
