"""Which of a box's commands are frozen while it waits for memory: those that are growing."""

from __future__ import annotations

import signal
import time

from governor._keeper.command.command import Command
from governor._keeper.memory.loads import memory_loads
from governor._keeper.memory.tmpfs import TmpfsLedger
from governor._linux import procfs
from governor._verdict.victims import Load, who_gives_way

_SMALL_BYTES = 8 << 20  # In a sandbox, a command of less than this is never held, so that `kill` and `rm` can run.
_SLACK_BYTES = 16 << 20
_FATAL_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)


class Holds:
    def __init__(self, tmpfs: TmpfsLedger, is_lasting: bool) -> None:
        self._tmpfs = tmpfs
        self._least_bytes = _SMALL_BYTES if is_lasting else 0
        self._loads: dict[Command, Load] = {}  # These are from the last reading.
        self._sizes_when_held: dict[Command, int] = {}
        self._since: float | None = None
        self._past_s = 0.0

    @property
    def held_s(self) -> float:
        """For how long any command has been held."""
        return self._past_s + (time.monotonic() - self._since if self._since else 0)

    def read(self, commands: list[Command]) -> list[Command]:
        """Read the commands, and return those that have grown since the last reading.

        Among several, one that is read for the first time may be a server that has long been that size, so it takes a
        second reading to show growth. One that a caller is waiting for is no server, and counts at once.
        """
        before = self._loads
        self._loads = memory_loads(commands, self._tmpfs, is_fresh=False)
        self._sizes_when_held = {one: size for one, size in self._sizes_when_held.items() if one in self._loads}
        growers = []
        for command, load in self._loads.items():
            if command in before:
                has_grown = load.size > before[command].size
            else:
                may_be_server = len(commands) > 1 and not load.is_waited_for
                has_grown = load.size > 0 and not may_be_server
            if has_grown and load.size >= self._least_bytes:
                growers.append(command)
        return growers

    def hold(self, growers: list[Command]) -> None:
        for command in growers:
            size = self.size_of(command)
            has_run_on = size > self._sizes_when_held.setdefault(command, size) + _SLACK_BYTES
            if command.is_ending and has_run_on:  # It was let go on for its grace, but not in order to grow.
                command.end("crowded_out", grace_s=0)
            elif not command.is_ending and (has_run_on or not command.is_held):  # A SIGCONT can undo a hold.
                command.hold()
        for command in self._loads:
            # A frozen process can't act on a `kill`. If it lives through that and grows, it is held again.
            if command.is_held and not command.is_paused and _has_fatal_signal_pending(command):
                command.release()
        self._keep_time()

    def release(self, commands: list[Command]) -> None:
        """Release these commands, and forget those that have gone since the last reading."""
        self._loads = {command: load for command, load in self._loads.items() if command in commands}
        self._sizes_when_held.clear()
        for command in self._loads:
            command.release()
        self._keep_time()

    def is_waiting(self) -> bool:
        """A command that is paused as well couldn't use the memory, so nobody is ended for its sake."""
        return any(command.is_held and not command.is_paused for command in self._loads)

    def first_to_go(self, grant_bytes: int) -> Command | None:
        """Ending a small command would free nothing. That leaves none where files in a tmpfs are the whole loan."""
        loads = {one: load for one, load in self._loads.items() if load.size >= self._least_bytes or one.is_held}
        return who_gives_way(loads, grant_bytes)

    def size_of(self, command: Command) -> int:
        """Return what it held at the last reading."""
        return self._loads[command].size

    def _keep_time(self) -> None:
        self._past_s = self.held_s
        self._since = time.monotonic() if any(command.is_held for command in self._loads) else None


def _has_fatal_signal_pending(command: Command) -> bool:
    return any(procfs.has_pending(member.pid, _FATAL_SIGNALS) for member in command.tree.last_members())
