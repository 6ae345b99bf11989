"""Where the user may have moved a file since an apply wrote it.

No list of the user's files is kept from that moment. But an apply gives its files the time of now, and a rename keeps
that time, so only a file that is at least as new can be one of them.
"""

from __future__ import annotations

import os
from collections.abc import Iterator

from governor._changes.bound_folder import ReadableTree
from governor._changes.records import Record
from governor._changes.scratch_git import as_lines, git_output, paths_in
from governor._changes.users_git import git_folder_of, users_settings
from governor._files.trees import Tree, joined
from governor._policy.hidden import HiddenPaths
from governor._store import cancelling
from governor._store.stack import Version

_COARSEST_CLOCK_S = 2  # Some file systems round a file's time down by as much.


def files_written_since(record: Record, host: Tree) -> dict[str, Version]:
    """What the apply wrote itself is left out, and so is what is hidden or ignored."""
    applied = {path for path, _, after in record.contents.steps if after}
    paths = [path for path in _newer_files(record, host.root) if path not in applied]
    found = {path: Version.at(host, path) for path in set(paths) - _ignored_among(paths, host.root)}
    return {path: version for path, version in found.items() if version}


def _newer_files(record: Record, folder: str) -> Iterator[str]:
    hidden = HiddenPaths(record.contents.hide)
    skipped = set(record.contents.skipped)
    pending = [""]
    with ReadableTree(folder) as tree:
        while pending:
            cancelling.check()
            parent = pending.pop()
            for name in tree.names(parent):
                path = joined(parent, name)
                entry = tree.entry(path)
                if not entry or name == ".git" or path in skipped or hidden.covers(f"{record.about.folder}/{path}"):
                    continue
                slack_s = 0 if entry.mtime_ns % 10**9 else _COARSEST_CLOCK_S
                is_newer = entry.mtime_ns / 1e9 + slack_s >= record.about.made_at
                if entry.is_folder:
                    pending.append(path)
                elif entry.is_file and is_newer and os.access(f"{folder}/{path}", os.R_OK):
                    yield path


def _ignored_among(paths: list[str], folder: str) -> set[str]:
    git_folder = git_folder_of(folder)
    if not (git_folder and paths):
        return set()
    # The prefix keeps a name that starts with a colon from being read as git's magic.
    given = as_lines((f"./{path}" for path in paths), "\0")
    env = users_settings() | {"GIT_WORK_TREE": folder}
    output = git_output(("check-ignore", "--no-index", "-z", "--stdin"), git_folder, given, env, folder, (0, 1))
    return {path.removeprefix("./") for path in paths_in(output)}
