"""What happens when a box reaches its ceiling on memory or on tasks. `who_gives_way` makes each choice.

On `portable`, a sample shows that a ceiling has been passed. With a cgroup, the kernel has already killed a process or
refused a fork, and what is left to decide is whose doing that was.
"""

from __future__ import annotations

import errno
import time

from governor._keeper.command.command import Command
from governor._keeper.command.roster import Roster
from governor._keeper.memory.loads import memory_load, memory_loads, sampled_tasks, task_loads
from governor._keeper.memory.sparing import spared_pids
from governor._keeper.memory.tmpfs import TmpfsLedger
from governor._keeper.processes.loop import Loop
from governor._limits.base import Enclosure
from governor._limits.portable import Watchdog
from governor._linux.census import Census
from governor._linux.children import kill
from governor._linux.process_tree import ProcessTree
from governor._linux.waiting import NEVER, Steps, polled
from governor._verdict.victims import Load, who_gives_way

_NEARLY_ALL_TASKS = 0.75  # With fewer than this share of the tasks, whoever was refused a fork has gone already.
_PATIENCE_S = 1.0  # A command gets this long to cope with a refused fork, as it could in a run of its own.
_ROOM_WAIT_S = 10

# In a sandbox, the tree of the processes that no command could be found for competes with the commands.
_Holder = Command | ProcessTree


class Ceilings:
    def __init__(
        self, enclosure: Enclosure, roster: Roster, census: Census, tmpfs: TmpfsLedger, loop: Loop, is_lasting: bool
    ) -> None:
        self._enclosure = enclosure
        self._roster = roster
        self._census = census
        self._tmpfs = tmpfs
        self._loop = loop
        self._is_lasting = is_lasting
        self._refusals = 0
        self._was_refused = False
        self._patient_until = NEVER

    def enforce(self, box: Watchdog, changed: list[Command]) -> None:
        """Act on a sample on `portable`. A command's own limit comes before its sandbox's."""
        box.measure(self._tmpfs.used_bytes)
        is_flooded = box.tasks > box.limits.get("nproc", NEVER)
        for command in changed:
            part = command.enclosure
            if isinstance(part, Watchdog) and part is not box and (not is_flooded or "nproc" in part.limits):
                part.measure()
                self._enforce_in(part, [command], "agent", changed)
        self._enforce_in(box, self._roster.started(), "sandbox" if self._is_lasting else "agent", changed)

    def note_kernels_hit(self, command: Command, limit: str) -> None:
        """The kernel has refused this command a fork at the sandbox's ceiling, or has killed a process of it there.

        The OOM killer takes the largest process, which need not be in the largest command.
        """
        if limit == "pids":
            self._was_refused = True
            self._loop.stir()
            return
        self._tmpfs.update()
        ceiling = self._enclosure.limits.get("memory_bytes", 0)
        culprit = who_gives_way(self._loads_before_kill(command, ceiling), ceiling, self._tmpfs.used_bytes)
        command.findings.is_bystander = culprit not in (None, command)
        if culprit and culprit is not command and "memory" in culprit.kill_on and not culprit.is_being_killed:
            culprit.take_hit("memory", "sandbox")

    def look(self) -> None:
        """Call this when an event file of a lasting box's own cgroup has changed."""
        for limit, owner, count in self._enclosure.hits():
            if (limit, owner) == ("pids", "agent") and count > self._refusals:
                self._refusals = count
                self._was_refused = True

    def watch(self) -> Steps[None]:
        while True:
            is_overdue = time.monotonic() >= self._patient_until
            if is_overdue:
                self._patient_until = NEVER
            if self._was_refused or is_overdue:
                self._was_refused = False
                self._census.sample()
                self._relieve_tasks(is_urgent=is_overdue)
            yield self._patient_until

    def make_room(self) -> Steps[None]:
        """Wait until a command can start. If every task is taken, the tree with the most goes."""
        box = self._enclosure
        if "nproc" not in box.limits or not self._roster.commands:
            return

        def has_room() -> bool:
            most = box.limits.get("nproc", NEVER)  # The limit can be lifted meanwhile.
            if (isinstance(box, Watchdog) and box.tasks < most) or (box.current()[1] or 0) < most:
                return True
            self._census.sample()
            self._relieve_tasks(is_urgent=True, may_end_waited=False)
            return False

        if not (yield from polled(has_room, _ROOM_WAIT_S)):
            why = "Running commands hold all of the sandbox's tasks. Wait for one, or raise nproc"
            raise BlockingIOError(errno.EAGAIN, why)

    def _loads_before_kill(self, victim: Command, ceiling: int) -> dict[Command, Load]:
        """Estimate what each command held when the kernel killed a process of `victim`."""
        others = [command for command in self._roster.started() if command is not victim]
        others_loads = memory_loads(others, self._tmpfs, is_fresh=True)
        victim_bytes = victim.enclosure.usage()["memory_peak_bytes"]
        if not victim_bytes:
            victim_bytes = max(0, ceiling - sum(load.size for load in others_loads.values()))
        loads = {victim: memory_load(victim, victim_bytes, self._tmpfs, has_grown=True)}
        for command, load in others_loads.items():
            # The others may have grown into the room that the kill has made.
            most_held = max(0, ceiling - victim_bytes - load.file_bytes)
            loads[command] = load._replace(held=min(load.held, most_held))
        return loads

    def _enforce_in(self, enclosure: Watchdog, commands: list[Command], owner: str, changed: list[Command]) -> None:
        if enclosure.tasks > enclosure.limits.get("nproc", NEVER):
            if owner == "sandbox":
                self._relieve_tasks(is_urgent=True)
            elif commands:
                commands[0].take_hit("pids", owner, is_fatal=True)  # A watchdog can't refuse a fork.
        elif enclosure.memory_bytes > enclosure.limits.get("memory_bytes", NEVER):
            if enclosure is self._enclosure and not self._is_lasting:
                self._relieve_run(enclosure, commands)
            else:
                self._relieve_memory(enclosure, commands, owner, changed)

    def _relieve_run(self, box: Watchdog, commands: list[Command]) -> None:
        """Do on `portable` what the OOM killer would in a one-off run: kill its largest process, or a guest's."""
        main = next((command for command in commands if not command.is_part), None)
        if main is None or main.is_being_killed:
            return
        footprints = [command.enclosure.footprint for command in commands if isinstance(command.enclosure, Watchdog)]
        sizes = {pid: memory.size_bytes for footprint in footprints for pid, memory in footprint.by_pid.items()}
        if not sizes:
            return
        if main.outlives_its_commands:
            for pid in spared_pids(main) & sizes.keys():
                sizes[pid] -= box.limits["memory_bytes"] // 2
        largest = max(sizes, key=lambda pid: sizes[pid])
        for footprint in footprints:
            if largest in footprint.by_pid:
                footprint.dying.add(largest)
        main.take_hit("memory", "agent")
        kill(largest)

    def _relieve_memory(self, enclosure: Watchdog, commands: list[Command], owner: str, changed: list[Command]) -> None:
        """Do on `portable` what the OOM killer would: kill the largest process of whoever gives way."""
        ceiling = enclosure.limits["memory_bytes"]
        footprints = {one: one.enclosure.footprint for one in commands if isinstance(one.enclosure, Watchdog)}
        freed_bytes = sum(footprint.memory.size_bytes for one, footprint in footprints.items() if one.is_being_killed)
        if enclosure.memory_bytes - freed_bytes <= ceiling:
            return

        loads: dict[_Holder, Load] = {}
        if owner == "sandbox":
            strays = enclosure.footprint
            loads[self._census.unclaimed] = Load(strays.memory.size_bytes, has_grown=strays.has_grown)
        candidates = [command for command in footprints if not command.is_being_killed]
        grown = {command for command in changed if command in footprints and footprints[command].has_grown}
        loads.update(memory_loads(candidates, self._tmpfs, is_fresh=False, grown=grown).items())
        chosen = who_gives_way(loads, ceiling, enclosure.file_bytes)
        if chosen is None:
            return

        footprint = footprints[chosen] if isinstance(chosen, Command) else enclosure.footprint
        if not footprint.by_pid:
            return
        largest = max(footprint.by_pid, key=lambda pid: footprint.by_pid[pid].size_bytes)
        footprint.dying.add(largest)
        if isinstance(chosen, Command):
            chosen.take_hit("memory", owner)
        kill(largest)

    def _relieve_tasks(self, is_urgent: bool, may_end_waited: bool = True) -> None:
        """Act against whoever had the most tasks in the last sample, if the sandbox had nearly run out of them."""
        # Everything comes from that one sample. Otherwise a bomb that died between two would leave the blame to a
        # bystander.
        strays = self._census.unclaimed
        loads: dict[_Holder, Load] = {}
        loads.update(task_loads(self._roster.commands.values(), is_fresh=False).items())
        loads[strays] = Load(sampled_tasks(strays))
        if sum(load.held for load in loads.values()) < _NEARLY_ALL_TASKS * self._enclosure.limits.get("nproc", NEVER):
            return
        chosen = who_gives_way(loads)
        if chosen is strays:
            strays.kill()
        if not isinstance(chosen, Command) or not (chosen.is_live or chosen.is_in_background):
            return
        if chosen.is_waited_for and not may_end_waited:
            return
        if chosen.is_ending:
            chosen.end("pids", grace_s=0)
            return
        is_fatal = is_urgent or "pids" in chosen.kill_on or not chosen.is_waited_for
        chosen.take_hit("pids", "sandbox", count=1, is_fatal=is_fatal)
        if not is_fatal:
            self._patient_until = min(self._patient_until, time.monotonic() + _PATIENCE_S)
