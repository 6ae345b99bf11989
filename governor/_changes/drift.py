"""How the user's folder has changed since a snapshot's base was taken from it."""

from __future__ import annotations

import os
from typing import NamedTuple

from governor._changes.bound_folder import BoundFolder, ReadableTree
from governor._changes.repositories import GitFolder
from governor._files.trees import Tree, joined, split
from governor._policy.hidden import HiddenPaths
from governor._store.stack import Stack, Version, are_same, is_file, is_folder, names_in
from governor._store.survey import Survey


class Drift(NamedTuple):
    paths: list[str]  # Those that git doesn't ignore. A new or a deleted folder stands for all that is in it.
    has_other_commit: bool


def drift_of(folder: BoundFolder, host: Tree) -> Drift:
    work = folder.work
    hidden = HiddenPaths(work.manifest.hide)
    today = Stack([host])
    different = {}
    for parent in _touched_folders(folder, host, hidden):
        if not work.base.sources(parent):
            continue
        for name in names_in([*work.base.sources(parent), host], parent):
            path = joined(parent, name)
            if name == ".git" or path in work.skipped or hidden.covers(f"{work.folder}/{path}"):
                continue
            old = work.base.find(path)
            new = today.find(path)
            if not _agree(old, new):
                different[path] = is_folder(new or old)
    ignored = folder.ignoring.among(different) if different else set()
    return Drift(sorted(different.keys() - ignored), _has_other_commit(folder, today))


def _touched_folders(folder: BoundFolder, host: Tree, hidden: HiddenPaths) -> set[str]:
    """Comparing every file would be slow. Any change moves a ctime past the making of the base's newest layer."""
    work = folder.work
    newest = os.path.dirname(work.layers.store.files_of(work.volume.base[-1]))
    survey = Survey(host, [*work.skipped, ".git"], hidden, os.stat(newest).st_mtime_ns)
    parents = {split(path)[0] for path in survey.changing}
    return {parent for parent in parents if ".git" not in parent.split("/")}


def _agree(old: Version | None, new: Version | None) -> bool:
    if old and new and is_file(old) and _looks(old) == _looks(new):
        return True
    try:
        return are_same(old, new)
    except PermissionError:
        return False


def _looks(version: Version) -> tuple[int, int, int]:
    return version.entry.mode, version.entry.size, version.entry.mtime_ns


def _has_other_commit(folder: BoundFolder, today: Stack) -> bool:
    work = folder.work
    repository = work.volume.repository
    own = work.volume.own_git_folder
    if not (repository and own):
        return GitFolder(work.base, ".git", ".git").head != GitFolder(today, ".git", ".git").head
    if not os.path.isdir(repository):
        return False
    base = work.layers.stack(work.manifest.volumes[repository].base)
    with ReadableTree(repository) as tree:
        return GitFolder(base, "", own).head != GitFolder(Stack([tree]), "", own).head
