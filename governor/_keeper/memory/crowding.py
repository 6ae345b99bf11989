"""A box's part in keeping under its container's limits: it takes the looks, and ends the command that must give way."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

from governor import errors
from governor._keeper.command.command import Command
from governor._limits.base import Enclosure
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
        """Where the counters stand, for a command that is about to start."""
        return [guard.times_enforced() for guard in self._guards]

    def tasks(self, with_processes: Callable[[], Sequence[Command]]) -> list[Steps[None]]:
        return [self._watch(guard, with_processes) for guard in self._guards]

    def explain(self, command: Command, returncode: int, usage: dict[str, Any]) -> tuple[Crowding, ...]:
        """The container's limits that a command which has ended ran into. It notes a hit that only this can infer."""
        if command.crowding:
            return (command.crowding,)
        found = []
        for guard, times_before in zip(self._guards, command.container_times, strict=True):
            limit = guard.container.resource
            is_known = command.hits.find(limit, "host") is not None
            # Without a cgroup of its own, all that shows is that it failed while the container's limit was enforced.
            has_failed = returncode in KILLED if limit == "memory" else returncode != 0
            is_suspect = has_failed and not (command.enclosure.cgroup or command.stopped_for or command.hits.touches)
            if (is_known or is_suspect) and (crowding := guard.explain(usage[_PEAKS[limit]], times_before)):
                command.note_hit(limit, "host")
                found.append(crowding)
        return tuple(found)

    def _watch(self, guard: ContainerGuard, with_processes: Callable[[], Sequence[Command]]) -> Steps[None]:
        loads: dict[Command, Load] = {}

        def own_use() -> int:
            loads.update({one: Load(_use(one.enclosure, guard.container.resource)) for one in commands})
            return sum(load.held for load in loads.values())

        while True:
            due = time.monotonic() + guard.next_look_s
            while time.monotonic() < due:
                yield due
            while not (commands := with_processes()):
                yield NEVER
                guard.note_idle()
            if any(command.is_being_killed for command in commands):
                continue  # What it holds is about to be free.
            if crowding := guard.look(own_use):
                (who_gives_way(loads) or commands[0]).give_way(crowding)
            loads.clear()
            if write := guard.overdue_write():
                try:
                    yield from aside(write)
                except errors.EXPECTED:
                    pass  # The next look tries again.


def _use(enclosure: Enclosure, limit: str) -> int:
    memory_bytes, tasks = enclosure.current()
    return (memory_bytes if limit == "memory" else tasks) or 0
