"""One `bind_cow` folder's work, set beside the user's folder as it is today."""

from __future__ import annotations

import functools
import os
from collections.abc import Collection, Iterable, Mapping

from governor._changes.arrivals import Arrivals
from governor._changes.checkouts import find_checkout
from governor._changes.comparing import Comparison, Difference
from governor._changes.ignoring import Ignoring
from governor._changes.mirror import Mirror
from governor._changes.repositories import Repository
from governor._changes.scratch import Scratch
from governor._changes.scratch_git import ScratchGit
from governor._changes.work import Work
from governor._files.trees import Entry, Tree, is_at_or_below, joined, with_ancestors
from governor._policy.hidden import HiddenPaths
from governor._store.stack import Stack, Version, is_file, is_folder
from governor._text.names import printable
from governor.errors import SandboxNotAvailable, SandboxPolicyError


class ReadableTree(Tree):
    """To it, a folder that can't be read is empty."""

    def __init__(self, root: str) -> None:
        super().__init__(root, may_unlock=False)

    def names(self, path: str) -> list[str]:
        try:
            return super().names(path)
        except PermissionError:
            return []

    def entry(self, path: str) -> Entry | None:
        try:
            return super().entry(path)
        except PermissionError:
            return None


class BoundFolder:
    """With `takes_any`, whatever folder is at the old path will do if the user's own can't be found."""

    def __init__(self, work: Work, scratch: Scratch, takes_any: bool = False) -> None:
        self.work = work
        self.scratch = scratch
        path = find_checkout(work.folder, work.volume.identity)
        if path is None and takes_any and os.path.isdir(work.folder):
            path = work.folder
        self.path = path or work.folder
        self.host = scratch.closer.enter_context(ReadableTree(path)) if path else None
        self._hidden = HiddenPaths(work.manifest.hide)
        self._mirrors: dict[str, Mirror] = {}
        self.ignoring = Ignoring(work, self.host, scratch, self.mirror_of)

    def require_host(self) -> Tree:
        if self.host:
            return self.host
        folder = printable(self.work.folder)
        if os.path.isdir(self.work.folder):
            raise SandboxPolicyError(
                f"These are changes to a folder that was at {folder}, and another is there now. If you have moved it, "
                "do this from inside it. To merge them into the one that is there now, use force=True (--force)."
            )
        raise SandboxPolicyError(
            f"These are changes to {folder}, which is gone. If you have moved it, do this from inside it."
        )

    def mirror_of(self, repository: Repository) -> Mirror:
        if repository.path not in self._mirrors:
            self._mirrors[repository.path] = Mirror(self.scratch, repository)
        return self._mirrors[repository.path]

    def real_changes(self, differences: list[Difference]) -> list[Difference]:
        """Leave out what only a sparse checkout has removed, and what would be written over a file that is hidden."""
        sparse: set[str] = set()
        for repository in self.work.repositories:
            if repository.checkout is not None and repository.agents.is_sparse:
                sparse.update(joined(repository.checkout, path) for path in self.mirror_of(repository).sparse_paths)
        left_out = _deleted_among(sparse, differences)
        if self.host and self.work.manifest.hide:
            for each in differences:
                if self._hidden.covers(f"{self.work.folder}/{each.path}") and self.host.entry(each.path):
                    left_out.add(each.path)
        return [each for each in differences if each.path not in left_out]

    def ignored_among(self, differences: Iterable[Difference]) -> set[str]:
        return self.ignoring.among({each.path: is_folder(each.new or each.old) for each in differences})

    @functools.cached_property
    def with_news(self) -> list[Repository]:
        return [repository for repository in self.work.repositories if repository.has_news]

    def ignored_repositories(self) -> list[Repository]:
        """Those that the agent has made in an ignored folder, as pip does for a package that it takes from git."""
        new = {each.checkout: each for each in self.with_news if each.is_new and each.checkout}
        return [new[checkout] for checkout in self.ignoring.among(dict.fromkeys(new, True))]

    def arrivals_of(self, repository: Repository, work_id: str) -> Arrivals:
        self.require_readable(repository)
        return Arrivals(repository, self.mirror_of(repository), self.host, self.scratch, work_id)

    def require_readable(self, repository: Repository) -> None:
        if repository.has_unreadable_refs:
            raise SandboxNotAvailable(
                f"{printable(os.path.join(self.path, repository.path))} keeps its refs in the reftable format, which "
                "Governor can't read. Name the paths to apply, which leaves the repository as it is."
            )

    def unfinished(self, repositories: Iterable[Repository]) -> dict[str, str]:
        """A sentence for each merge or rebase that the agent left unfinished, by the host's path that would mark it."""
        found = {}
        for repository in repositories:
            unfinished = repository.unfinished()
            if unfinished:
                checkout = os.path.join(self.path, repository.checkout or "").rstrip("/")
                sentence = f"The agent left a {unfinished[1]} unfinished in {printable(checkout)}."
                found[os.path.join(self.path, unfinished[0])] = sentence
        return found

    def moved_into(self, deleted: Iterable[Difference], left_out: Iterable[Difference]) -> dict[str, str]:
        """For each deleted file whose content is now at one of the paths that are left out: that path."""
        gone = [each.old for each in deleted if each.old and is_file(each.old) and each.old.entry.size]
        sizes = {version.entry.size for version in gone}
        worktrees = set(self.work.new_worktrees)
        arrived = [
            each.new
            for each in left_out
            if each.new and is_file(each.new) and each.new.entry.size in sizes
            if not is_at_or_below(each.path, worktrees)
        ]
        sizes = {version.entry.size for version in arrived}
        places = {version.sha256(): version.path for version in arrived}
        digests = {version.path: version.sha256() for version in gone if version.entry.size in sizes}
        return {path: places[digest] for path, digest in digests.items() if digest in places}

    def users_renames(self, missing: Mapping[str, Version]) -> Mapping[str, str]:
        """This walks the user's whole folder, so it is asked only when a file that the agent changed is missing."""
        applied = self.work.last_apply.contents.applied if self.work.last_apply else {}
        today = Stack([self.require_host()])
        deleted = dict(missing)
        added = {}
        for each in Comparison(self.work.base, today, self.work.skipped, _are_both_there).differences():
            if each.path in applied or self._hidden.covers(f"{self.work.folder}/{each.path}"):
                continue
            if each.old:
                deleted.setdefault(each.path, each.old)
            elif each.new and is_file(each.new) and os.access(f"{self.path}/{each.path}", os.R_OK):
                added[each.path] = each.new
        for path in self.ignoring.among(dict.fromkeys(added, False)):
            del added[path]
        return ScratchGit(self.scratch).renames(deleted, added) if added else {}


def _deleted_among(missing: Collection[str], differences: list[Difference]) -> set[str]:
    """Those of the deleted paths that are in `missing`, and the deleted folders that held any of them."""
    if not missing:
        return set()
    paths = with_ancestors(missing)
    return {each.path for each in differences if each.new is None and each.path in paths}


def _are_both_there(old: Version | None, new: Version | None) -> bool:
    return (old is None) == (new is None)
