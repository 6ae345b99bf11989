"""Requests about a sandbox's files as a whole: snapshots, drafts, restores and discards. One is served at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, get_args

from governor import errors
from governor._keeper.box.place import Place
from governor._linux.process_tree import KILL_WAIT_S
from governor._linux.waiting import Steps, until
from governor._protocol.messages import Control, FileAction

ACTIONS = get_args(FileAction)


class FileRequests:
    """`has_open_file` says whether a caller is reading or writing a file, and `is_paused` whether the sandbox is."""

    def __init__(self, place: Place, has_open_file: Callable[[], bool], is_paused: Callable[[], bool]) -> None:
        self.is_busy = False  # Meanwhile no command starts, and no file is opened.
        self.has_frozen = False
        self.entering = 0  # This many commands are being started.
        self._place, self._has_open_file, self._is_paused = place, has_open_file, is_paused

    @property
    def is_broken(self) -> bool:
        """A request failed halfway, and the view can no longer be trusted."""
        return bool(self._place.volumes and not self._place.volumes.is_settled and not self.is_busy)

    @contextlib.contextmanager
    def entry(self) -> Iterator[None]:
        """Around the start of a command, which a request has to wait for."""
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
            self._place.loop.stir()

    def _serve(self, action: str, argument: Any) -> Steps[Any]:
        place = self._place
        if place.plan.isolation == "none":
            raise errors.SandboxPolicyError(
                f"{action} needs isolation, since this sandbox's commands can write anywhere. "
                "Start from SANDBOX_WORKSPACE."
            )
        volumes = yield from place.opened_volumes()
        if action == "draft" and argument == "read":
            return (yield from volumes.do(lambda files: files.draft_to_read()))
        if action in ("snapshot", "draft"):
            is_idle = not (place.commands or place.census.unclaimed.live_members() or self._has_open_file())
            if action == "snapshot":
                work = volumes.snapshot(argument, is_idle, is_draft=False, is_only_cow=False)
            else:
                work = volumes.snapshot(None, is_idle, is_draft=True, is_only_cow=argument == "land")
            return (yield from self._swapping(work) if is_idle else self._frozen(work))
        yield from self._end_processes(f"a {action} of its sandbox")
        if action == "restore":
            return (yield from self._swapping(volumes.restore(argument), place.isolation.first_places))
        # What is mounted in a discarded folder goes back to its own place in that folder, wherever the folder is.
        inner = place.isolation.points_in_cow_folders()
        outer_places = {point: now for point, now in place.isolation.places().items() if point not in inner}
        return (yield from self._swapping(volumes.discard(), outer_places))

    def _swapping(self, work: Steps[Any], new_places: Mapping[str, str] | None = None) -> Steps[Any]:
        """For work that may replace the view's mounts. No process is alive, so nothing else can move them."""
        places = self._place.isolation.places()
        try:
            answer = yield from work
        except errors.EXPECTED:
            yield from self._place.follow_mounts(places)
            raise
        yield from self._place.follow_mounts(places if new_places is None else new_places)
        return answer

    def _frozen(self, work: Steps[Any]) -> Steps[Any]:
        place = self._place
        if not place.commands:
            return (yield from work)
        self.has_frozen = True
        try:
            yield from place.enclosure.freeze()
            for command in place.started():
                command.follow_box(is_paused=True)
            return (yield from work)
        finally:
            self.has_frozen = False
            if not self._is_paused():
                place.enclosure.thaw()
                for command in place.started():
                    command.follow_box(is_paused=False)

    def _end_processes(self, who: str) -> Steps[None]:
        place, strays = self._place, self._place.census.unclaimed
        for command in place.started():
            command.cancel(who, has_grace=False)
        strays.kill()
        place.loop.stir()
        if not (yield from until(lambda: not place.commands, 2 * KILL_WAIT_S)) or (yield from strays.until_killed()):
            raise errors.SandboxNotAvailable(
                "Some of the sandbox's processes could not be ended, so nothing was changed."
            )
