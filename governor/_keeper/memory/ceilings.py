"""What happens when a box reaches its ceiling on memory or on tasks. `who_gives_way` makes each choice.

On `portable`, a sample shows that a ceiling has been passed. With a cgroup, the kernel has already killed a process or
refused a fork, and what is left to decide is whose doing that was.
"""

from __future__ import annotations

import errno
import time

from governor._keeper.box.place import Place
from governor._keeper.command.command import Command
from governor._limits.portable import Watchdog
from governor._linux.children import kill
from governor._linux.footprint import Footprint
from governor._linux.waiting import NEVER, Steps, polled
from governor._verdict.victims import Load, who_gives_way

_NEARLY_ALL_TASKS = 0.75  # With fewer than this, whoever was refused a fork has gone already.
_PATIENCE_S = 1.0  # For a command that may cope with a refused fork, as it could in a run of its own.
_ROOM_WAIT_S = 10


class Ceilings:
    def __init__(self, place: Place) -> None:
        self._place = place
        self._refusals = 0
        self._was_refused = False
        self._patient_until = NEVER

    def enforce(self, box: Watchdog, changed: list[Command]) -> None:
        """After a sample on `portable`. A command's own limit comes before its sandbox's."""
        box.measure(self._place.tmpfs.used_bytes)
        is_flooded = box.tasks > box.limits.get("nproc", NEVER)
        for command in changed:
            part = command.enclosure
            if isinstance(part, Watchdog) and part is not box and (not is_flooded or "nproc" in part.limits):
                part.measure()
                self._hold(part, [command], "agent", changed)
        self._hold(box, self._place.started(), "sandbox" if self._place.spec.is_lasting else "agent", changed)

    def note_kernels_hit(self, command: Command, limit: str) -> None:
        """The kernel has refused this command a fork at the sandbox's ceiling, or has killed a process of it there.

        The OOM killer takes the largest process, which need not be in the largest command.
        """
        place = self._place
        if limit == "pids":
            self._was_refused = True
            place.loop.stir()
            return
        place.tmpfs.update()
        ceiling = place.enclosure.limits.get("memory_bytes", 0)
        held = {one: one.enclosure.current()[0] or 0 for one in place.started() if one is not command}
        own = command.enclosure.usage()["memory_peak_bytes"] or ceiling - sum(held.values())
        # The others may have grown into the room that the kill has made.
        held = {command: own} | {one: min(size, ceiling - own) for one, size in held.items()}
        loads = {}
        for one, size in held.items():
            file_bytes, has_grown = place.tmpfs.file_bytes_of(one), one is command or one in place.tmpfs.writers
            loads[one] = Load(max(0, size - file_bytes), file_bytes, _is_waited_for(one), has_grown)
        culprit = who_gives_way(loads, ceiling, place.tmpfs.used_bytes)
        command.is_bystander = culprit not in (None, command)
        if culprit and command.is_bystander and "memory" in culprit.kill_on and not culprit.is_being_killed:
            culprit.take_hit("memory", "sandbox")

    def look(self) -> None:
        """An event file of a lasting box's own cgroup has changed."""
        for limit, owner, count in self._place.enclosure.hits():
            if (limit, owner) == ("pids", "agent") and count > self._refusals:
                self._refusals, self._was_refused = count, True

    def watch(self) -> Steps[None]:
        while True:
            is_overdue = time.monotonic() >= self._patient_until
            if self._was_refused or is_overdue:
                self._was_refused, self._patient_until = False, NEVER if is_overdue else self._patient_until
                self._relieve_tasks(is_urgent=is_overdue)
            yield self._patient_until

    def make_room(self) -> Steps[None]:
        """Before a command starts: if every task is taken, the tree with the most goes."""
        box = self._place.enclosure

        def has_room() -> bool:
            most = box.limits.get("nproc", NEVER)  # It can be lifted meanwhile.
            if (isinstance(box, Watchdog) and box.tasks < most) or (box.current()[1] or 0) < most:
                return True
            self._relieve_tasks(is_urgent=True, may_end_waited=False)
            return False

        if "nproc" in box.limits and self._place.commands and not (yield from polled(has_room, _ROOM_WAIT_S)):
            why = "Running commands hold all of the sandbox's tasks. Wait for one, or raise nproc"
            raise BlockingIOError(errno.EAGAIN, why)

    def _hold(self, enclosure: Watchdog, commands: list[Command], owner: str, changed: list[Command]) -> None:
        if enclosure.tasks > enclosure.limits.get("nproc", NEVER):
            if owner == "sandbox":
                self._relieve_tasks(is_urgent=True, is_read=True)
            elif commands:
                commands[0].take_hit("pids", owner, is_fatal=True)  # A watchdog can't refuse a fork.
            return
        ceiling, tmpfs = enclosure.limits.get("memory_bytes", NEVER), self._place.tmpfs
        if enclosure.memory_bytes <= ceiling:
            return
        footprints: dict[Command | None, Footprint] = {None: enclosure.footprint} if owner == "sandbox" else {}
        footprints |= {one: one.enclosure.footprint for one in commands if isinstance(one.enclosure, Watchdog)}
        loads, freed_bytes = {}, 0
        for one, footprint in footprints.items():
            held = footprint.memory.size_bytes
            if one is None:
                loads[footprint] = Load(held, has_grown=footprint.has_grown)
            elif one.is_being_killed:
                freed_bytes += held
            else:
                has_grown = (one in changed and footprint.has_grown) or one in tmpfs.writers
                loads[footprint] = Load(held, tmpfs.file_bytes_of(one), _is_waited_for(one), has_grown)
        chosen = who_gives_way(loads, ceiling, enclosure.file_bytes)
        if chosen and chosen.by_pid and enclosure.memory_bytes - freed_bytes > ceiling:
            chosen.dying.add(largest := max(chosen.by_pid, key=lambda pid: chosen.by_pid[pid].size_bytes))
            if command := next(one for one, footprint in footprints.items() if footprint is chosen):
                command.take_hit("memory", owner)
            kill(largest)

    def _relieve_tasks(self, is_urgent: bool, may_end_waited: bool = True, is_read: bool = False) -> None:
        place = self._place
        # All comes from one reading. Otherwise a bomb that died between two would leave the blame to a bystander.
        if not is_read:
            place.census.sample()
        loads = {tree: Load(sum(one.threads for one in tree.processes)) for tree in place.census.trees()}
        if sum(load.held for load in loads.values()) < _NEARLY_ALL_TASKS * place.enclosure.limits.get("nproc", NEVER):
            return
        if (chosen := who_gives_way(loads)) is place.census.unclaimed:
            chosen.kill()
        command = next((one for one in place.started() if one.tree is chosen), None)
        if command is None or (_is_waited_for(command) and not may_end_waited):
            return
        if command.is_ending:
            command.end("pids", grace_s=0)
            return
        is_fatal = is_urgent or "pids" in command.kill_on or not _is_waited_for(command)
        command.take_hit("pids", "sandbox", count=1, is_fatal=is_fatal)
        if not is_fatal:
            self._patient_until = min(self._patient_until, time.monotonic() + _PATIENCE_S)


def _is_waited_for(command: Command) -> bool:
    return command.spec.is_waited_for and not command.is_in_background
