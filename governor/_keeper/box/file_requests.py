"""Requests about a sandbox's files as a whole: snapshots, drafts, restores and discards. One is served at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, get_args

from governor import errors
from governor._keeper.box.view import BoxView
from governor._keeper.command.roster import Roster
from governor._keeper.processes.loop import Loop
from governor._linux.process_tree import KILL_WAIT_S, ProcessTree
from governor._linux.waiting import Steps, until
from governor._protocol.messages import Control, FileAction

ACTIONS = get_args(FileAction)


class FileRequests:
    """`has_open_file` says whether a caller is reading or writing a file.

    `strays` has the processes that belong to no command. `while_frozen` does some work with the whole box frozen.
    """

    def __init__(
        self,
        view: BoxView,
        roster: Roster,
        strays: ProcessTree,
        loop: Loop,
        has_open_file: Callable[[], bool],
        while_frozen: Callable[[Steps[Any]], Steps[Any]],
    ) -> None:
        self.is_busy = False  # While a request is being served, no command starts and no file is opened.
        self.entering = 0  # This many commands are being started.
        self._view = view
        self._roster = roster
        self._strays = strays
        self._loop = loop
        self._has_open_file = has_open_file
        self._while_frozen = while_frozen

    @property
    def is_broken(self) -> bool:
        """Whether a request failed halfway, so that the view can no longer be trusted."""
        volumes = self._view.volumes
        return bool(volumes and not volumes.is_settled and not self.is_busy)

    @contextlib.contextmanager
    def entry(self) -> Iterator[None]:
        """Put this around the start of a command, which a request has to wait for."""
        self.entering += 1
        try:
            yield
        finally:
            self.entering -= 1

    def serve(self, request: Control, check_open: Callable[[], None]) -> Steps[Any]:
        yield from until(lambda: not self.is_busy)
        self.is_busy = True
        try:
            yield from until(lambda: not self.entering)
            check_open()
            return (yield from self._serve(request.action, request.argument))
        finally:
            self.is_busy = False
            self._loop.stir()

    def _serve(self, action: str, argument: Any) -> Steps[Any]:
        view = self._view
        if view.plan.isolation == "none":
            raise errors.SandboxPolicyError(
                f"{action} needs isolation, since this sandbox's commands can write anywhere. "
                "Start from SANDBOX_WORKSPACE."
            )
        volumes = yield from view.opened_volumes()
        if action == "draft" and argument == "read":
            return (yield from volumes.do(lambda files: files.draft_to_read()))
        if action in ("snapshot", "draft"):
            is_idle = not (self._roster.commands or self._strays.live_members() or self._has_open_file())
            if action == "snapshot":
                work = volumes.snapshot(argument, is_idle, is_draft=False, is_only_cow=False)
            else:
                work = volumes.snapshot(None, is_idle, is_draft=True, is_only_cow=argument == "land")
            if is_idle:
                return (yield from self._swapping(work))
            return (yield from self._while_frozen(work))
        yield from self._end_processes(f"a {action} of its sandbox")
        if action == "restore":
            return (yield from self._swapping(volumes.restore(argument), view.isolation.first_places))
        # What is mounted in a discarded folder goes back to its own path in that folder, wherever the folder is.
        inner = view.isolation.points_in_cow_folders()
        outer_moves = {point: now for point, now in view.isolation.places().items() if point not in inner}
        return (yield from self._swapping(volumes.discard(), outer_moves))

    def _swapping(self, work: Steps[Any], moves_after: Mapping[str, str] | None = None) -> Steps[Any]:
        """Do work that may replace the view's mounts. No process is alive, so nothing else can move them."""
        moves = self._view.isolation.places()
        try:
            answer = yield from work
        except errors.EXPECTED:
            yield from self._view.follow_mounts(moves)
            raise
        yield from self._view.follow_mounts(moves if moves_after is None else moves_after)
        return answer

    def _end_processes(self, who: str) -> Steps[None]:
        for command in self._roster.started():
            command.cancel(who, has_grace=False)
        self._strays.kill()
        self._loop.stir()
        have_commands_gone = yield from until(lambda: not self._roster.commands, 2 * KILL_WAIT_S)
        if not have_commands_gone or (yield from self._strays.until_killed()):
            raise errors.SandboxNotAvailable(
                "Some of the sandbox's processes could not be ended, so nothing was changed."
            )
