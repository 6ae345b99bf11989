"""Git folders of which the vault has no copy: those that are new, and those that lie deep in a work tree."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from governor._files.owned import OwnedFolder, folder_at
from governor._git import programs, records
from governor._git.layout import path_in


def git_folders(roots: list[str]) -> Iterator[str]:
    """The real path of each git folder that lies in the roots, or that a `.git` in them leads to."""
    pending = list(roots)
    while pending:
        with contextlib.suppress(OSError), os.scandir(path := pending.pop()) as listing:
            entries = {entry.name: entry for entry in listing}
            if ".git" in entries:
                yield path_in(f"{path}/.git", prefix="gitdir: ") or os.path.realpath(f"{path}/.git")
            if "HEAD" in entries and ("commondir" in entries or {"objects", "refs"} <= entries.keys()):
                yield path
            pending += [
                entry.path for name, entry in entries.items() if entry.is_dir(follow_symlinks=False) and name != ".git"
            ]


def disarm(folder: OwnedFolder, roots: list[str], since_ns: int, draft: str) -> Iterator[str]:
    """With no copy to compare them with, only the files that have not changed since that time are trusted."""

    def is_old(path: str) -> bool:
        return not os.path.lexists(path) or os.lstat(path).st_ctime_ns < since_ns

    now = records.read(folder)
    before = {name: file for name, file in now.items() if is_old(folder.path(name))}
    included = programs.read_included(folder, now, roots)
    old_included = {path: file for path, file in included.items() if is_old(path)}
    yield from programs.disarm(folder, now, before, (included, old_included), draft)


def repository_of(git_folder: str, roots: list[str]) -> OwnedFolder | None:
    """A linked worktree's own folder is checked as a part of its repository."""
    parent = os.path.dirname(git_folder)
    if os.path.basename(parent) == "worktrees" and os.path.lexists(f"{os.path.dirname(parent)}/HEAD"):
        git_folder = os.path.dirname(parent)
    return folder_at(git_folder, roots)
