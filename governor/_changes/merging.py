"""The three-way merge of a list of differences with the user's files. It works out each step, and writes nothing."""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from typing import IO, NamedTuple

from governor._changes.comparing import Difference
from governor._changes.scratch import Scratch
from governor._changes.scratch_git import LARGEST_TEXT_BYTES, ScratchGit, running_git
from governor._files.trees import Tree, joined, split
from governor._git.program import GitError
from governor._store import cancelling
from governor._store.stack import Version, are_same, is_file, is_folder

# Given the old version of each file that the user no longer has: the path to which they have renamed it, if they have.
UsersRenames = Callable[[Mapping[str, Version]], Mapping[str, str]]


class Step(NamedTuple):
    path: str
    users: Version | None  # What the host has there now.
    result: Version | None  # What it is to have, or None if the path is to be deleted.
    stored: Version | None = None  # A version in the store that is known to equal the user's.
    is_merged: bool = False  # The result has content from both sides.


class _Conflict(Exception):
    pass


class Merge:
    """With `force`, the new version wins each conflict. The paths in `doubtful` conflict whatever they hold."""

    def __init__(self, host: Tree, scratch: Scratch, force: bool = False, doubtful: Collection[str] = ()) -> None:
        self.conflicts: set[str] = set()
        self._steps: dict[str, Step] = {}
        self._host = host
        self._scratch = scratch
        self._force = force
        self._doubtful = doubtful

    def steps_for(
        self,
        differences: list[Difference],
        folder_like: Callable[[str], Version | None],
        users_renames: UsersRenames = lambda missing: {},
    ) -> list[Step]:
        """`folder_like` gives the version of a folder that has to be made for something in it."""
        for each in differences:
            cancelling.check()
            users = self._users(each.path)
            try:
                self._steps[each.path] = self._merged(each.path, each.old, each.new, users)
            except (_Conflict, PermissionError):
                self.conflicts.add(each.path)
                self._steps[each.path] = Step(each.path, users, each.new)
        self._follow_renames({each.path: each for each in differences}, users_renames)
        self._steps = {path: step for path, step in self._steps.items() if step.result is not step.users}
        self._add_parents(folder_like)
        if self._force:
            self.conflicts.clear()
        self._spare_folders_in_use()
        return [self._steps[path] for path in sorted(self._steps)]

    def _users(self, path: str) -> Version | None:
        return Version.at(self._host, path)

    def _merged(self, path: str, old: Version | None, new: Version | None, users: Version | None) -> Step:
        """A step whose result is the user's own version changes nothing."""
        unchanged = Step(path, users, users)
        if are_same(users, new):
            return unchanged
        if path in self._doubtful:
            raise _Conflict
        if are_same(users, old):
            return Step(path, users, new, stored=old)
        if users is None and is_folder(old) != is_folder(new) and new:  # Both sides have removed the old one.
            return Step(path, None, new)
        if new is None and is_folder(old) != is_folder(users):  # So they have here, and the user has made another.
            return unchanged
        if is_folder(old) and is_folder(users) and not is_folder(new):
            return Step(path, users, new)
        if is_folder(new) and (is_folder(users) or (users is None and is_folder(old))):
            if old and new and users and is_folder(old):
                return Step(path, users, new.with_mode(_merged_mode(old, new, users)))
            return unchanged
        if not (old and new and users and is_file(old) and is_file(new) and is_file(users)):
            raise _Conflict
        result, is_merged = self._merged_file(old, new, users)
        return unchanged if are_same(result, users) else Step(path, users, result, is_merged=is_merged)

    def _merged_file(self, old: Version, new: Version, users: Version) -> tuple[Version, bool]:
        mode = _merged_mode(old, new, users)
        if users.has_content_of(old) or users.has_content_of(new):
            return new.with_mode(mode), False
        if new.has_content_of(old):
            return users.with_mode(mode), True
        if max(side.entry.size for side in (old, new, users)) > LARGEST_TEXT_BYTES:
            raise _Conflict
        layer = self._scratch.layer
        name = self._scratch.new_name()
        with ExitStack() as closer:
            sides = [closer.enter_context(side.open()) for side in (users, old, new)]
            output = closer.enter_context(open(f"{layer.root}/{name}", "xb"))
            if not merge_text(sides, output):
                raise _Conflict
        merged = Version.at(layer, name)
        assert merged
        return merged.with_mode(mode), True

    def _follow_renames(self, differences: Mapping[str, Difference], users_renames: UsersRenames) -> None:
        """As in git, an edit follows a file that the other side has renamed."""
        gone = {path: each.old for path, each in differences.items() if each.old and not each.new and is_file(each.old)}
        missing = {
            path: each.old
            for path, each in differences.items()
            if each.old and is_file(each.old) and not self._steps[path].users and not is_folder(each.new)
        }
        troubled = missing.keys() | (gone.keys() & self.conflicts)
        if not troubled:
            return
        added = {path: each.new for path, each in differences.items() if each.new and not each.old}
        agents_targets = ScratchGit(self._scratch).renames(gone, added) if gone and added else {}
        users_targets = users_renames(missing) if missing else {}
        for path in sorted(troubled.difference(self._doubtful)):
            old = differences[path].old
            agents_path = agents_targets.get(path)
            users_path = users_targets.get(path)
            if agents_path and path not in missing:
                self._carry(path, old, added[agents_path], path, agents_path)
            elif agents_path and self._users(agents_path):  # Both have given it the same new name.
                self._carry(path, old, added[agents_path], agents_path, agents_path)
            elif users_path and path not in gone and users_path not in differences:
                self._carry(path, old, differences[path].new, users_path, users_path)
            elif agents_path or users_path:  # One side has renamed it, and the other deleted it or chose another name.
                self.conflicts.add(path)

    def _carry(self, path: str, old: Version | None, new: Version | None, users_path: str, target: str) -> None:
        """Merge the file that was at `path`, and that the user has at `users_path`, into `target`."""
        users = self._users(users_path)
        at_target = self._users(target)
        with contextlib.suppress(_Conflict, PermissionError):
            step = self._merged(target, old, new, users)
            if target != users_path and at_target and not are_same(at_target, step.result):
                raise _Conflict
            self._steps[path] = Step(path, self._users(path), None)
            self._steps[target] = step if target == users_path else Step(target, at_target, step.result, None, True)
            self.conflicts -= {path, target}

    def _add_parents(self, folder_like: Callable[[str], Version | None]) -> None:
        checked = {""}
        for step in list(self._steps.values()):
            folder = split(step.path)[0]
            while step.result and folder not in checked:
                checked.add(folder)
                users = self._users(folder)
                planned = self._steps.get(folder)
                if is_folder(users) and planned and not is_folder(planned.result):
                    del self._steps[folder]
                    if planned.result:
                        self.conflicts.add(folder)
                elif not is_folder(users) and not (planned and is_folder(planned.result)):
                    self._steps[folder] = Step(folder, users, folder_like(folder) or self._users(""))
                    if users and not planned:
                        self.conflicts.add(folder)
                folder = split(folder)[0]

    def _spare_folders_in_use(self) -> None:
        """A folder that still holds something of the user's stays. Not even `force` puts a file in its place."""
        for path in sorted(self._steps, reverse=True):
            step = self._steps[path]
            if not is_folder(step.users) or is_folder(step.result):
                continue
            below = (self._steps.get(joined(path, name)) for name in self._host.names(path))
            if all(each and each.result is None for each in below):
                continue
            if step.result:
                self.conflicts.add(path)
            else:
                del self._steps[path]


def merge_text(sides: Sequence[IO[bytes]], output: IO[bytes]) -> bool:
    """`sides` are one side's file, their common ancestor, and the other side's. False if they conflict."""
    fds = [side.fileno() for side in sides]
    words = ("merge-file", "-p", "-q", *(f"/proc/self/fd/{fd}" for fd in fds))
    # Up to 127, the status counts the conflicts. 255 is for a binary file, and for a failure to write.
    statuses = (*range(128), 255)
    with running_git(words, os.devnull, subprocess.DEVNULL, output, good_statuses=statuses, pass_fds=fds) as process:
        pass
    if process.returncode == 255 and not any(b"\0" in os.pread(fd, 8000, 0) for fd in fds):
        raise GitError("git merge-file could not write its result. See that the store's disk has room.")
    return process.returncode == 0


def _merged_mode(old: Version, new: Version, users: Version) -> int:
    changed_bits = old.mode ^ new.mode
    return users.mode & ~changed_bits | new.mode & changed_bits
