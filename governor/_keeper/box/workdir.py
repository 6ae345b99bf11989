"""Where a sandbox's paths lead, and where its commands start while `workdir` can't be entered."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable

from governor._isolation.base import Plan
from governor._linux.waiting import Steps
from governor._policy.binds import moved
from governor._protocol.spawning import Spawn, Spawned
from governor._text.names import printable

_REFUSAL = b'printf "governor: %s\\n" "$1" >&2; exit 126'
_LAST_RESORT = "/proc"  # It is always there, and a command that was meant for another folder can do no harm in it.


class Workdir:
    def __init__(self, plan: Plan, shell: str | None, scratch: Callable[[], str]) -> None:
        self._plan = plan
        self._shell = shell
        self._scratch = scratch
        self._has_warned = False

    def resolve(self, path: str | None) -> str:
        """A relative path starts at `workdir`, and `~` is the sandbox's HOME."""
        if not path:
            return self._plan.workdir
        if path == "~" or path.startswith("~/"):
            home = self._plan.env.get(b"HOME")
            if not home:
                if self._plan.ids:
                    return path
                raise OSError(errno.ENOENT, "The sandbox has no HOME for ~ to stand for. Give a whole path", path)
            path = os.fsdecode(home) + path[1:]
        return moved(os.path.join(self._plan.workdir, path), self._plan.copies)

    def start(
        self, request: Spawn, spawn: Callable[[Spawn], Steps[Spawned]], changes_folder: bool
    ) -> Steps[tuple[Spawned, tuple[str, ...]]]:
        """Start a command, and return any notes too for its message.

        A command that was meant for `workdir` must not run elsewhere without warning. So the first one to find it
        unusable is replaced by one that only says so. Later ones run in an empty folder, from where it can be repaired.
        """
        workdir = self._plan.workdir
        is_for_workdir = os.path.normpath(request.folder) == os.path.normpath(workdir)
        try:
            spawned = yield from spawn(request)
        except OSError as error:
            if not is_for_workdir or error.filename != request.folder or request.argv[0] == os.fsencode(request.folder):
                raise
            problem = f"The working folder {printable(workdir)} can't be entered ({error.strerror})"
        else:
            if is_for_workdir:
                self._has_warned = False
            return spawned, ()
        may_run = self._has_warned or changes_folder
        if not changes_folder:
            self._has_warned = True
        spare_folder = self._spare_folder()
        try:
            return (yield from self._start_in(spare_folder, request, spawn, problem, may_run, changes_folder))
        except OSError as error:
            if error.filename != spare_folder:
                raise
        return (yield from self._start_in(_LAST_RESORT, request, spawn, problem, may_run, changes_folder))

    def _start_in(
        self,
        folder: str,
        request: Spawn,
        spawn: Callable[[Spawn], Steps[Spawned]],
        problem: str,
        may_run: bool,
        changes_folder: bool,
    ) -> Steps[tuple[Spawned, tuple[str, ...]]]:
        request = request._replace(folder=folder, makes_folder=folder != _LAST_RESORT)
        if may_run:
            spawned = yield from spawn(request)
            notes = () if changes_folder else (f"{problem}, so this ran in {folder}.",)
            return spawned, notes
        refusal = f"{problem}, so this command was not run. Until that is repaired, commands start in {folder}."
        if not self._shell:
            raise OSError(errno.ENOENT, refusal)
        argv = [os.fsencode(self._shell), b"-c", _REFUSAL, b"sh", os.fsencode(refusal)]
        spawned = yield from spawn(request._replace(argv=argv))
        return spawned, ()

    def _spare_folder(self) -> str:
        """The spare is a folder of its own, since HOME and /tmp can hold the user's files or a bind."""
        parent = "/tmp" if self._plan.isolation == "bubblewrap" else f"{self._scratch()}/var-tmp"
        return f"{parent}/spare-workdir"
