"""Pausing a whole sandbox, and its idle clock, which stands still during a pause."""

from __future__ import annotations

import time
from typing import Any

from governor._keeper.box.file_requests import FileRequests
from governor._keeper.command.roster import Roster
from governor._keeper.processes.starters import SpawnerLink
from governor._limits.base import Enclosure
from governor._linux.process_tree import KILL_WAIT_S
from governor._linux.waiting import Steps, until


class SandboxPause:
    def __init__(
        self, enclosure: Enclosure, roster: Roster, spawner: SpawnerLink, files: FileRequests, idle_since: float
    ) -> None:
        self.idle_since = idle_since  # This moves forward by the length of each pause.
        self._enclosure = enclosure
        self._roster = roster
        self._spawner = spawner
        self._files = files
        self._paused_at: float | None = None
        self._is_copying = False  # The sandbox is frozen for a request about its files.

    @property
    def is_on(self) -> bool:
        return self._paused_at is not None

    def note_use(self) -> None:
        """Start the idle clock afresh."""
        self.idle_since = time.monotonic()

    def idle_s(self) -> float:
        return max((self._paused_at or time.monotonic()) - self.idle_since, 0)

    def begin(self) -> Steps[None]:
        if not self.is_on:
            self._paused_at = time.monotonic()
        try:
            # A command that is being started must be paused too.
            yield from until(lambda: not (self._spawner.is_busy or self._files.entering), KILL_WAIT_S)
            yield from self._enclosure.freeze()
        except BaseException:
            self._paused_at = None
            if not self._is_copying:  # A command that started meanwhile has stopped its clock for this pause.
                for command in self._roster.started():
                    command.follow_box(is_paused=False)
            raise
        # The sandbox may have been ended meanwhile, which ends its pause.
        for command in self._roster.started():
            command.follow_box(is_paused=self.is_on)

    def end(self) -> None:
        was_on = self.is_on
        self.idle_since = time.monotonic() - self.idle_s()
        self._paused_at = None
        # If a request about the files has frozen the sandbox too, that request thaws it when its work is done.
        if was_on and not self._is_copying:
            self._enclosure.thaw()
            for command in self._roster.started():
                command.follow_box(is_paused=False)

    def during(self, work: Steps[Any]) -> Steps[Any]:
        """Do work on the files with the sandbox frozen. Afterwards it goes on, unless it is paused as well."""
        if not self._roster.commands:
            return (yield from work)
        self._is_copying = True
        try:
            yield from self._enclosure.freeze()
            for command in self._roster.started():
                command.follow_box(is_paused=True)
            return (yield from work)
        finally:
            self._is_copying = False
            if not self.is_on:
                self._enclosure.thaw()
                for command in self._roster.started():
                    command.follow_box(is_paused=False)
