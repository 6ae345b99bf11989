"""A box's timers: each command's wall clock, and the samples that hold its budgets and, on `portable`, its ceilings.

One sample reads the box once, however many commands it has. The less room is left, the sooner the next one comes.
"""

from __future__ import annotations

import time

from governor._keeper.command.command import Command
from governor._keeper.command.roster import Roster
from governor._keeper.memory.borrowing import Borrower
from governor._keeper.memory.ceilings import Ceilings
from governor._keeper.memory.tmpfs import TmpfsLedger
from governor._keeper.processes.loop import Loop
from governor._limits.base import Enclosure
from governor._limits.portable import Watchdog
from governor._linux.census import Census
from governor._linux.waiting import NEVER, Steps

_FASTEST_ALLOCATION = 4 << 30  # This is in bytes a second.
_SHORTEST_S = 0.002
_SOON_S = 4 * _SHORTEST_S
_LONGEST_BUSY_S = 0.05
_SHORTEST_ASLEEP_S = 0.025
_LONGEST_ASLEEP_S = 0.25
_LONGEST_UNLIMITED_S = 1.0
_BUSY_SHARE = 0.1  # Sampling may take this share of a core while processes run.
_ASLEEP_SHARE = 0.01  # It may take this share once they have slept for `_ASLEEP_AFTER_S`.
_ASLEEP_AFTER_S = 1.0
_FEW_FILES = 0.25  # This is a share of the ceiling on memory.


class Sampler:
    def __init__(
        self,
        enclosure: Enclosure,
        roster: Roster,
        census: Census,
        tmpfs: TmpfsLedger,
        ceilings: Ceilings,
        borrower: Borrower | None,
        loop: Loop,
    ) -> None:
        self._enclosure = enclosure
        self._roster = roster
        self._census = census
        self._tmpfs = tmpfs
        self._ceilings = ceilings
        self._borrower = borrower
        self._loop = loop
        self._watchdog = enclosure if isinstance(enclosure, Watchdog) else None
        if self._watchdog:
            self._watchdog.is_in_pool = borrower is not None
        self._deadline = NEVER  # This is when the first of the commands' wall clocks is due to be checked.
        self._sample_at = NEVER
        self._interval_s = NEVER
        self._sampled_at = 0.0
        self._busy_at = 0.0
        self._rested_at = 0.0  # A sample before this time would take more than its share of a core.
        self._tasks = 0
        self._must_read = False

    def expect(self, command: Command) -> None:
        """Call this when the command has started, or when its deadlines or its processes have changed."""
        self._deadline = min(self._deadline, command.deadline)
        due = command.budgets_due
        if command.is_in_background or (self._watchdog and (not command.main_has_ended or command.is_ending)):
            room_s = command.limits.get("memory_bytes", NEVER) / _FASTEST_ALLOCATION
            self._interval_s = min(self._interval_s, max(room_s / 2, _SHORTEST_S), _SOON_S)
            self._must_read = True
            due = min(due, time.monotonic() + self._interval_s)
        if command.main_has_ended:
            due = max(due, self._rested_at)
        self._sample_at = min(self._sample_at, due)

    def rest(self) -> None:
        """A command has gone. A box with no process takes no sample, unless files may be filling its memory."""
        if self._roster.commands:
            return
        self._deadline = NEVER
        has_files = self._tmpfs.used_bytes >= _FEW_FILES * self._enclosure.limits.get("memory_bytes", NEVER)
        if not has_files and not self._census.unclaimed.processes:
            self._sample_at = NEVER

    def tell_borrower(self) -> None:
        """A command has gone, and may have written or deleted files in a tmpfs since the last sample."""
        if not self._borrower:
            return
        if self._watchdog:
            self._watchdog.measure(self._tmpfs.used_bytes)
            self._borrower.note_sample(self._watchdog.memory_use()[0])
        self._borrower.note_change()
        self._loop.stir()

    def watch(self) -> Steps[None]:
        while True:
            now = time.monotonic()
            if now >= self._deadline:
                commands = self._roster.started()
                for command in commands:
                    if now >= command.deadline:
                        command.check_clock(now)
                self._deadline = min((command.deadline for command in commands), default=NEVER)
            if now >= self._sample_at:
                self._sample(now)
            yield min(self._deadline, self._sample_at)

    def _sample(self, now: float) -> None:
        cpu_before_s = time.process_time()
        watchdog = self._watchdog
        if watchdog or self._must_read:
            self._census.sample()
        self._must_read = False
        commands = self._roster.started()
        changed = [command for command in commands if command.tree.changed_at > self._sampled_at]
        is_busy = bool(changed) or self._census.unclaimed.changed_at > self._sampled_at
        self._sampled_at = time.monotonic()
        self._tmpfs.update()

        if watchdog and (is_busy or watchdog.is_rough):
            self._ceilings.enforce(watchdog, changed)
            if self._borrower:
                self._borrower.note_sample(watchdog.memory_use()[0])
        for command in commands:
            command.check_budgets(now)
        for command in changed:
            if command.is_in_background and not command.tree.processes and not command.has_processes():
                command.look()  # The last of them may have died of a limit, and the kernel's word may be yet to come.
                command.end("exited", grace_s=0)

        due = min((command.budgets_due for command in commands), default=NEVER)
        if watchdog and (commands or self._census.unclaimed.processes):
            watchdog.follow_hosts_tasks()
            watchdog.host_kills.follow()
            # A tree that has only just gone quiet is likely to wake, so the interval grows by steps.
            grown_s = self._interval_s * (2 if is_busy else 1.25)
            self._interval_s = max(min(grown_s, self._longest_interval_s(watchdog, changed, is_busy)), _SHORTEST_S)
            due = min(due, now + self._interval_s)
        if is_busy:
            self._busy_at = now
        share = _ASLEEP_SHARE if now > self._busy_at + _ASLEEP_AFTER_S else _BUSY_SHARE
        self._rested_at = now + min((time.process_time() - cpu_before_s) / share, _LONGEST_ASLEEP_S)
        self._sample_at = max(due, self._rested_at)

    def _longest_interval_s(self, box: Watchdog, changed: list[Command], is_busy: bool) -> float:
        tasks_before = self._tasks
        self._tasks = box.tasks
        commands = changed if is_busy else self._roster.started()
        enclosures = [box, *(command.enclosure for command in commands)]
        limited = [one for one in enclosures if "memory_bytes" in one.limits or "nproc" in one.limits]
        room_bytes = self._borrower.room_bytes() if self._borrower else NEVER
        if not limited and room_bytes == NEVER:
            return _LONGEST_UNLIMITED_S
        if not is_busy:
            return min(max(room_bytes / _FASTEST_ALLOCATION, _SHORTEST_ASLEEP_S), _LONGEST_ASLEEP_S)
        if box.tasks > tasks_before > 0:
            return _SOON_S
        for enclosure in limited:
            if isinstance(enclosure, Watchdog):
                room_bytes = min(room_bytes, enclosure.limits.get("memory_bytes", NEVER) - enclosure.memory_bytes)
        return min(room_bytes / _FASTEST_ALLOCATION, _LONGEST_BUSY_S)
