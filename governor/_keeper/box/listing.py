"""How a box appears to others: its entry in the state folder, and the figures that `governor ps` and `usage()` show."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Iterator
from typing import Any

from governor._keeper.command.command import Command
from governor._keeper.command.roster import Roster
from governor._limits.base import Enclosure
from governor._linux import procfs
from governor._policy.limits import in_force
from governor._protocol.specs import BoxSpec
from governor._state.live import Description, LiveEntry
from governor._verdict.evidence import UNKNOWN_USAGE

_MOST_BACKGROUND = 200


class BoxListing:
    """The box's description, which `publish` writes to the keeper's entry in the state folder."""

    def __init__(self, spec: BoxSpec, entry: LiveEntry, roster: Roster, command_text: str | None) -> None:
        self.description: Description = {
            "run_id": spec.id,
            "agent": spec.agent,
            "pool": spec.pool and spec.pool["name"],
            "backend": spec.backend,
            "started_at": time.time(),
            "command": command_text,
            "limits": in_force(spec.policy._asdict()),
            "unit": None,
            "cgroup": None,
            "keeper_pid": os.getpid(),
            "sandbox": spec.id if spec.is_lasting else None,
            "isolation": "none",
            "waited_s": spec.waited_s,
            "store": None,
            "folder": spec.folder or spec.callers_folder,
        }
        self._is_lasting = spec.is_lasting
        self._entry = entry
        self._roster = roster

    def publish(self) -> None:
        description = dict(self.description)
        if self._is_lasting or self._roster.asked_for:
            description["commands"] = list(self._roster.asked_for.values())
        self._entry.publish(description)

    def note_stop(self, who: str) -> None:
        """If the keeper is killed from here on, a sweep records its runs as cancelled and not as lost."""
        self.description.setdefault("stopped_by", who)
        self.publish()


class SandboxFigures:
    """What a whole sandbox uses now, and what it has used since it opened."""

    def __init__(self, enclosure: Enclosure, roster: Roster) -> None:
        self._enclosure = enclosure
        self._roster = roster
        # These two count the commands that have gone.
        self._past_cpu_s = 0.0
        self._past_write_bytes = 0

    def add_past(self, command: Command) -> None:
        """Keep the totals of a command that is about to leave the roster."""
        if command.tree.root:
            self._past_cpu_s += command.tree.cpu_s()
            self._past_write_bytes += command.tree.written_bytes() or 0

    def read(self, live_statuses: list[dict[str, Any]], held_s: float) -> dict[str, Any]:
        """Return the measured fields of the sandbox's status. `live_statuses` has the status of each live command."""
        memory_bytes, tasks = self._enclosure.current()
        return {
            "pid": None,
            "usage": self._usage(held_s),
            "hits": [],
            "memory_bytes": memory_bytes,
            "tasks": tasks,
            "commands": live_statuses + self._waiting_statuses(),
            "background": list(itertools.islice(self._background_processes(), _MOST_BACKGROUND)),
        }

    def _usage(self, held_s: float) -> dict[str, Any]:
        trees = [command.tree for command in self._roster.started()]
        usage = UNKNOWN_USAGE | self._enclosure.usage()
        usage["held_s"] = held_s
        if procfs.COUNTS_WRITES:
            usage["write_bytes"] = self._past_write_bytes + sum(tree.written_bytes() or 0 for tree in trees)
        if not self._enclosure.cgroup:
            usage["cpu_s"] += self._past_cpu_s + sum(tree.cpu_s() for tree in trees)
        return usage

    def _waiting_statuses(self) -> list[dict[str, Any]]:
        return [
            description | {"state": "waiting", "waiting_since": description["started_at"]}
            for run_id, description in self._roster.asked_for.items()
            if run_id not in self._roster.commands
        ]

    def _background_processes(self) -> Iterator[dict[str, Any]]:
        for command in self._roster.started():
            if not command.is_in_background:
                continue
            for process in command.tree.last_members():
                if process.is_alive:
                    yield {
                        "run_id": command.spec.run_id,
                        "pid": process.pid,
                        "name": procfs.name(process.pid).decode(errors="replace"),
                        "is_held": command.is_held,
                        "memory_bytes": sum(procfs.resident_bytes(process.live_task)),
                    }
