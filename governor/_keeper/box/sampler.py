"""A box's timers: each command's wall clock, and the samples that hold its budgets and, on `portable`, its ceilings.

One sample reads the box once, however many commands it has. The less room is left, the sooner the next one comes.
"""

from __future__ import annotations

import time

from governor._keeper.box.place import Place
from governor._keeper.command.command import Command
from governor._keeper.memory.ceilings import Ceilings
from governor._limits.portable import Watchdog
from governor._linux.waiting import NEVER, Steps

_FASTEST_ALLOCATION = 4 << 30  # Bytes a second.
_SHORTEST_S = 0.002
_SOON_S = 4 * _SHORTEST_S
_LONGEST_BUSY_S = 0.05
_SHORTEST_ASLEEP_S, _LONGEST_ASLEEP_S = 0.025, 0.25
_LONGEST_UNLIMITED_S = 1.0
# Sampling may take this share of a core while processes run, and that one once they have slept for a while.
_BUSY_SHARE, _ASLEEP_SHARE, _ASLEEP_AFTER_S = 0.1, 0.01, 1.0
_FEW_FILES = 0.25  # Of the ceiling on memory.


class Sampler:
    def __init__(self, place: Place, ceilings: Ceilings) -> None:
        self._place = place
        self._ceilings = ceilings
        self._watchdog = place.enclosure if isinstance(place.enclosure, Watchdog) else None
        self._deadline = self._sample_at = self._interval_s = NEVER
        self._sampled_at = self._busy_at = self._rested_at = 0.0
        self._tasks = 0
        self._must_read = False

    def expect(self, command: Command) -> None:
        """The command has started, or its deadlines or its processes have changed."""
        self._deadline = min(self._deadline, command.deadline)
        due = command.budgets_due
        if command.is_in_background or (self._watchdog and (not command.main_has_ended or command.is_ending)):
            room_s = command.limits.get("memory_bytes", NEVER) / _FASTEST_ALLOCATION
            self._interval_s = min(self._interval_s, max(room_s / 2, _SHORTEST_S), _SOON_S)
            due, self._must_read = min(due, time.monotonic() + self._interval_s), True
        self._sample_at = min(self._sample_at, max(due, self._rested_at if command.main_has_ended else 0))

    def rest(self) -> None:
        """A command has gone. A box with no process takes no sample, unless files may be filling its memory."""
        place = self._place
        if not place.commands:
            self._deadline = NEVER
            has_files = place.tmpfs.used_bytes >= _FEW_FILES * place.enclosure.limits.get("memory_bytes", NEVER)
            if not has_files and not place.census.unclaimed.processes:
                self._sample_at = NEVER

    def tell_borrower(self) -> None:
        """A command has gone, and may have written or deleted files in a tmpfs since the last sample."""
        place = self._place
        if place.borrower:
            if self._watchdog:
                self._watchdog.measure(place.tmpfs.used_bytes)
                place.borrower.note_sample(self._watchdog.memory_bytes)
            place.borrower.note_change()
            place.loop.stir()

    def watch(self) -> Steps[None]:
        while True:
            if (now := time.monotonic()) >= self._deadline:
                commands = self._place.started()
                for command in commands:
                    if now >= command.deadline:
                        command.check_clock(now)
                self._deadline = min((command.deadline for command in commands), default=NEVER)
            if now >= self._sample_at:
                self._sample(now)
            yield min(self._deadline, self._sample_at)

    def _sample(self, now: float) -> None:
        place, watchdog, began_s = self._place, self._watchdog, time.process_time()
        if watchdog or self._must_read:
            place.census.sample()
        commands, since, self._must_read = place.started(), self._sampled_at, False
        changed = [command for command in commands if command.tree.changed_at > since]
        is_busy = bool(changed) or place.census.unclaimed.changed_at > since
        self._sampled_at = time.monotonic()
        place.tmpfs.update()
        if watchdog and (is_busy or watchdog.is_rough):
            self._ceilings.enforce(watchdog, changed)
            if place.borrower:
                place.borrower.note_sample(watchdog.memory_bytes)
        for command in commands:
            command.check_budgets(now)
        for command in changed:
            if command.is_in_background and not command.tree.processes and not command.has_processes():
                command.look()  # The last of them may have died of a limit, and the kernel's word may be yet to come.
                command.end("exited", grace_s=0)

        due = min((command.budgets_due for command in commands), default=NEVER)
        if watchdog and (commands or place.census.unclaimed.processes):
            watchdog.follow_hosts_tasks()
            watchdog.host_kills.follow()
            # A tree that has only just gone quiet is likely to wake, so the interval grows by steps.
            grown_s = self._interval_s * (2 if is_busy else 1.25)
            self._interval_s = max(min(grown_s, self._longest_interval_s(watchdog, changed, is_busy)), _SHORTEST_S)
            due = min(due, now + self._interval_s)
        self._busy_at = now if is_busy else self._busy_at
        share = _ASLEEP_SHARE if now > self._busy_at + _ASLEEP_AFTER_S else _BUSY_SHARE
        self._rested_at = now + min((time.process_time() - began_s) / share, _LONGEST_ASLEEP_S)
        self._sample_at = max(due, self._rested_at)

    def _longest_interval_s(self, box: Watchdog, changed: list[Command], is_busy: bool) -> float:
        tasks_before, self._tasks = self._tasks, box.tasks
        parts = (command.enclosure for command in (changed if is_busy else self._place.started()))
        limited = [one for one in (box, *parts) if "memory_bytes" in one.limits or "nproc" in one.limits]
        pools_room = self._place.borrower.room_bytes() if self._place.borrower else NEVER
        if not limited and pools_room == NEVER:
            return _LONGEST_UNLIMITED_S
        if not is_busy:
            return min(max(pools_room / _FASTEST_ALLOCATION, _SHORTEST_ASLEEP_S), _LONGEST_ASLEEP_S)
        if box.tasks > tasks_before > 0:
            return _SOON_S
        rooms = (
            one.limits.get("memory_bytes", NEVER) - one.memory_bytes for one in limited if isinstance(one, Watchdog)
        )
        return float(min(min(pools_room, *rooms, NEVER) / _FASTEST_ALLOCATION, _LONGEST_BUSY_S))
