"""What a sandbox has done in one `bind_cow` folder: the one list of differences that everything else reads."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable

from governor._changes.comparing import Comparison, Difference
from governor._changes.records import Record, last_before, records_of
from governor._changes.repositories import GitFolder, Repository, repositories_at
from governor._files.trees import is_at_or_below, joined, split
from governor._store.manifest import Manifest
from governor._store.stack import OpenLayers, Version, are_same, is_file


class Work:
    """Each volume of the manifest must list all of its layers, a live sandbox's top one included."""

    def __init__(self, layers: OpenLayers, manifest: Manifest, folder: str) -> None:
        self.folder = folder
        self.manifest = manifest
        self.volume = manifest.volumes[folder]
        self.layers = layers
        self.base = layers.stack(self.volume.base)
        self.files = layers.stack([*self.volume.base, *self.volume.layers])
        self.skipped = set(self.volume.skipped)
        records = records_of(layers.store, self.volume.identity)
        self.last_apply: Record | None = last_before(records, manifest.lineage)
        self._comparison = Comparison(self.base, self.files, self.skipped)

    @functools.cached_property
    def since_base(self) -> list[Difference]:
        if self.volume.worktree is not None:  # The whole folder is a git folder.
            return []
        spared = set(self.volume.spared)
        return [each for each in self._comparison.differences() if each.path not in spared]

    def unapplied(self, anew: Iterable[str] = ()) -> list[Difference]:
        """The differences from what was last applied, by path. At and below the paths in `anew`, from the base."""
        found = {difference.path: difference for difference in self.since_base}
        tops = set(anew)
        for path, layer in (self.last_apply.contents.applied if self.last_apply else {}).items():
            if is_at_or_below(path, tops) or is_at_or_below(path, self.skipped):
                continue
            old = Version.at(self.layers[layer], path) if layer else None
            new = found[path].new if path in found else self.files.find(path)
            if are_same(old, new):
                found.pop(path, None)
            else:
                found[path] = Difference(path, old, new)
        return [found[path] for path in sorted(found)]

    @functools.cached_property
    def repositories(self) -> list[Repository]:
        """The folder's own, and the others that the sandbox has written to."""
        landed = self.last_apply.contents.landed if self.last_apply else {}
        found = []
        # A linked worktree's repository is a volume of its own.
        git_volume = self.manifest.volumes.get(self.volume.repository or self.folder)
        if git_volume and git_volume.worktree is not None:
            own = self.volume.own_git_folder or git_volume.worktree
            before = GitFolder(self.layers.stack(git_volume.base), "", own)
            agents = GitFolder(self.layers.stack([*git_volume.base, *git_volume.layers]), "", own)
            found.append(Repository(before, agents, "", landed.get("")))
        for path in self._git_paths():
            found += repositories_at(self.base, self.files, path, landed)
        return found

    def repository_at(self, checkout: str) -> Repository | None:
        """The user's repository for the checkout at that path, even if the sandbox has left it alone or removed it."""
        for repository in self.repositories:
            if repository.checkout == checkout and repository.base.exists:
                return repository
        path = joined(checkout, ".git")
        before = GitFolder(self.base, path, path)
        return Repository(before, GitFolder(self.files, path, path), checkout, None) if before.exists else None

    @functools.cached_property
    def new_worktrees(self) -> list[str]:
        """The folders that the agent has made with `git worktree add`."""
        found = []
        for path in self._git_paths():
            if path != ".git" and is_file(self.files.find(path)) and not self.base.find(path):
                git_folder = os.path.dirname(self.files.read(path, 8192).rstrip())
                if git_folder.startswith(b"gitdir: ") and git_folder.endswith(b"/worktrees"):
                    found.append(split(path)[0])
        return found

    def is_anything_unapplied(self) -> bool:
        """A new commit counts too."""
        if not (self.last_apply or self.volume.spared) and self.volume.worktree is None:
            comparison = Comparison(self.base, self.files, self.skipped)
            if next(comparison.differences(), None):  # The first settles it, however many there are.
                return True
        return bool(self.unapplied()) or any(repository.has_news for repository in self.repositories)

    def _git_paths(self) -> list[str]:
        self.since_base  # noqa: B018 - the comparison notes them as it goes
        own = [".git"] if self.volume.worktree is None else []
        return sorted({*own, *self._comparison.git_paths})
