"""A scratch repository with the objects of one of the agent's, and none of its settings, hooks or alternates."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Collection, Iterable

from governor._changes.comparing import unshared_sources
from governor._changes.repositories import GitFolder, Repository
from governor._changes.scratch import Scratch
from governor._changes.scratch_git import ScratchGit, as_lines, git_output, paths_in, quoted_path
from governor._files.trees import joined, split
from governor._git.program import NO_SETTINGS, GitError
from governor._store import cancelling
from governor._store.stack import Stack, Version, is_file

_OBJECT = re.compile(r"[0-9a-f]{2}/[0-9a-f]{38,62}|pack/[\w-]+\.(pack|idx)")


class Mirror(ScratchGit):
    def __init__(self, scratch: Scratch, repository: Repository) -> None:
        known = repository.base if repository.base.exists else repository.agents
        super().__init__(scratch, known.hash_name)
        self._scratch = scratch
        self._repository = repository
        base = repository.base.stack
        agents = repository.agents.stack
        objects = joined(repository.path, "objects")
        # The base is the user's own, so git may read its folders as they are, with any alternates that they name.
        alternates = [quoted_path(f"{tree.root}/{objects}") + b"\n" for tree in base.sources(objects)]
        self.put("objects/info/alternates", b"".join(alternates))
        self._link_objects(base, agents, objects)
        border = re.findall(
            rb"(?m)^[0-9a-f]{40,64}$", repository.base.read("shallow") + repository.agents.read("shallow")
        )
        if border:
            self.put("shallow", b"\n".join(sorted(set(border))) + b"\n")

    def _link_objects(self, base: Stack, agents: Stack, objects: str) -> None:
        """Link each of the agent's objects, by way of one link to its layer.

        That keeps the links short enough to be stored in their inodes, so thousands are quick to make and to remove.
        """
        layers = agents.sources(objects)
        for number, tree in enumerate(layers):
            os.symlink(f"{tree.root}/{objects}", f"{self.path}/layer-{number}")
        for folder in agents.children(objects):
            if not unshared_sources(base, agents, folder.path):
                continue
            subfolder = split(folder.path)[1]
            targets = {}
            for file in agents.children(folder.path):
                cancelling.check()
                name = f"{subfolder}/{split(file.path)[1]}"
                if file.entry.is_file and _OBJECT.fullmatch(name):
                    targets[name] = f"../../layer-{layers.index(file.tree)}/{name}"
            if targets:
                os.makedirs(f"{self.path}/objects/{subfolder}", exist_ok=True)
            for name, target in targets.items():
                os.symlink(target, f"{self.path}/objects/{name}")

    def commits_at(self, tips: Iterable[str]) -> dict[str, str]:
        """The commit that each of these objects is or tags. Those that lead to none that can be read are left out."""
        asked = sorted(set(tips))
        given = as_lines(f"{tip}^{{commit}}" for tip in asked)
        try:
            lines = self.git("cat-file", "--batch-check=%(objectname)", given=given).decode().splitlines()
        except GitError:  # git stops at the first object that is damaged.
            half = len(asked) // 2
            return self.commits_at(asked[:half]) | self.commits_at(asked[half:]) if half else {}
        return {tip: line for tip, line in zip(asked, lines, strict=True) if " " not in line}

    @functools.cached_property
    def old_commits(self) -> set[str]:
        """The tips of all the history that the user had when the sandbox opened."""
        base = self._repository.base
        return set(self.commits_at([*base.refs.values(), *base.tips.values()]).values())

    def commits_between(self, old: Iterable[str], new: Iterable[str]) -> list[str]:
        return self.git("rev-list", "--stdin", given=_range(old, new)).decode().split()

    def subjects(self, commits: Collection[str]) -> list[str]:
        if not commits:
            return []
        output = self.git(
            "log", "--no-walk=unsorted", "--stdin", "-z", "--format=%h %<(100,trunc)%s", given=as_lines(commits)
        )
        return [line.rstrip() for line in paths_in(output)]

    def is_whole(self, tips: Iterable[str]) -> bool:
        """Whether every object that these add to the user's history is here."""
        try:
            self.git("rev-list", "--objects", "--quiet", "--stdin", given=_range(self.old_commits, tips))
        except GitError:
            return self._lacks_only_old_blobs(tips)
        return True

    def _lacks_only_old_blobs(self, tips: Iterable[str]) -> bool:
        """A partial clone lacks blobs of its own history, which a new commit may use again."""
        words = ("rev-list", "--objects", "--quiet", "--missing=print", "--stdin")
        try:
            missing = set(self.git(*words, given=_range(self.old_commits, tips)).split())
            return missing <= set(self.git(*words, given=_range((), self.old_commits)).split())
        except GitError:
            return False

    def descends(self, commit: str, ancestor: str) -> bool:
        return not self.commits_between([commit], [ancestor])

    def files_that_differ(self, old: str | None, new: str) -> list[str]:
        return paths_in(self.git("diff-tree", "-r", "-z", "--name-only", "--no-renames", old or self.empty_tree, new))

    @functools.cached_property
    def empty_tree(self) -> str:
        return self.git("hash-object", "-t", "tree", "--stdin").decode().strip()

    def index_entries(self, git_folder: GitFolder) -> dict[str, str]:
        """The paths in that folder's index, each with its tag from `git ls-files -t`. A damaged index has none."""
        folder = self._scratch.new_folder()
        for file in git_folder.stack.children(git_folder.own):
            name = split(file.path)[1]
            if is_file(file) and re.fullmatch(r"index|sharedindex\.[0-9a-f]+", name):
                _link(file, f"{folder}/{name}")
        env = NO_SETTINGS | {"GIT_INDEX_FILE": f"{folder}/index"}
        try:
            lines = paths_in(git_output(("ls-files", "-z", "-t"), self.path, env=env))
        except GitError:
            return {}
        return {line[2:]: line[0] for line in lines}

    @functools.cached_property
    def sparse_paths(self) -> set[str]:
        """The files that the agent's checkout tracks but leaves out. They are missing, and yet not deleted."""
        agents = self._repository.agents
        if not agents.is_sparse:
            return set()
        return {path for path, tag in self.index_entries(agents).items() if tag == "S"}


def _link(file: Version, path: str) -> None:
    os.symlink(f"{file.tree.root}/{file.path}", path)


def _range(old: Iterable[str], new: Iterable[str]) -> bytes:
    return as_lines([*new, *(f"^{commit}" for commit in old)])
