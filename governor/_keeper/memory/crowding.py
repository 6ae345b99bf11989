"""A box's part in keeping under its container's limits: it takes the looks, and ends the command that must give way."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

from governor import errors
from governor._keeper.command.command import Command
from governor._keeper.memory.loads import memory_loads, task_loads
from governor._limits.container import ContainerGuard
from governor._linux.aside import aside
from governor._linux.waiting import NEVER, Steps
from governor._verdict.evidence import Crowding
from governor._verdict.victims import Load, who_gives_way

KILLED = (-9, 128 + 9)  # The second is from a shell whose child was.
_PEAKS = {"memory": "memory_peak_bytes", "pids": "tasks_peak"}


class ContainerWatch:
    def __init__(self, guards: list[ContainerGuard]) -> None:
        """Make it before the box's first process starts."""
        self._guards = guards
        for guard in guards:
            guard.prepare()

    def times_enforced(self) -> list[int]:
        """Return where the counters stand, for a command that is about to start."""
        return [guard.times_enforced() for guard in self._guards]

    def tasks(self, with_processes: Callable[[], Sequence[Command]]) -> list[Steps[None]]:
        return [self._watch(guard, with_processes) for guard in self._guards]

    def explain(self, command: Command, returncode: int, usage: dict[str, Any]) -> tuple[Crowding, ...]:
        """Return the container's limits that an ended command ran into, and note a hit that only this can infer."""
        findings = command.findings
        if findings.crowding:
            return (findings.crowding,)
        found = []
        for guard, times_before in zip(self._guards, findings.container_times, strict=True):
            limit = guard.container.resource
            is_known = findings.hits.find(limit, "host") is not None
            # Without a cgroup of its own, all that shows is that it failed while the container's limit was enforced.
            has_failed = returncode in KILLED if limit == "memory" else returncode != 0
            is_suspect = has_failed and not (command.enclosure.cgroup or findings.stopped_for or findings.hits.touches)
            if not is_known and not is_suspect:
                continue
            crowding = guard.explain(usage[_PEAKS[limit]], times_before)
            if crowding:
                command.note_hit(limit, "host")
                found.append(crowding)
        return tuple(found)

    def _watch(self, guard: ContainerGuard, with_processes: Callable[[], Sequence[Command]]) -> Steps[None]:
        loads: dict[Command, Load] = {}

        def own_use() -> int:
            """The guard calls this only when the container is filling up, since a fresh reading is costly."""
            if guard.container.resource == "memory":
                loads.update(memory_loads(commands, tmpfs=None, is_fresh=True))
            else:
                loads.update(task_loads(commands, is_fresh=True))
            return sum(load.held for load in loads.values())

        while True:
            due = time.monotonic() + guard.next_look_s
            while time.monotonic() < due:
                yield due
            commands = with_processes()
            while not commands:
                yield NEVER
                guard.note_idle()
                commands = with_processes()
            if any(command.is_being_killed for command in commands):
                continue  # What it holds is about to be free.
            crowding = guard.look(own_use)
            if crowding:
                victim = who_gives_way(loads) or commands[0]
                victim.give_way(crowding)
            loads.clear()
            write = guard.overdue_write()
            if write:
                try:
                    yield from aside(write)
                except errors.EXPECTED:
                    pass  # The next look tries again.
