"""An agent's git folder, read as plain files. git is never run on it, since its settings can name any program."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterator

from governor._changes.comparing import unshared_sources
from governor._changes.records import Landed
from governor._files.trees import joined, split
from governor._git.layout import hash_name_in
from governor._store import cancelling
from governor._store.stack import Stack, is_folder

_ID = rb"[0-9a-f]{40}(?:[0-9a-f]{24})?"
_MOST_REF_BYTES = 4096
# These hold no commit of the agent's own, or would change what the user's git shows.
_UNCROSSED = ("refs/remotes/", "refs/prefetch/", "refs/replace/", "refs/bisect/", "refs/rewritten/", "refs/stash")
_UNFINISHED = {
    "MERGE_HEAD": "merge",
    "rebase-merge": "rebase",
    "rebase-apply": "rebase",
    "CHERRY_PICK_HEAD": "cherry-pick",
    "REVERT_HEAD": "revert",
}


class GitFolder:
    """A git folder at `path` of a stack. HEAD and the index are in `own`, which differs for a linked worktree."""

    def __init__(self, stack: Stack, path: str, own: str) -> None:
        self.stack = stack
        self.path = path
        self.own = own

    @property
    def exists(self) -> bool:
        return self.stack.find(joined(self.own, "HEAD")) is not None

    @property
    def is_sparse(self) -> bool:
        return self.stack.find(joined(self.own, "info/sparse-checkout")) is not None

    @functools.cached_property
    def hash_name(self) -> str:
        return hash_name_in(self.read("config"))

    def read(self, name: str) -> bytes:
        return self.stack.read(joined(self.path, name))

    @functools.cached_property
    def refs(self) -> dict[str, str]:
        packed = re.findall(rb"(?m)^(%s) (refs/\S+)$" % _ID, self.read("packed-refs"))
        refs = {os.fsdecode(name): tip.decode() for tip, name in packed}
        for file in self.stack.files_below(joined(self.path, "refs")):
            cancelling.check()
            tip = self._id_in(file.path)
            if tip and not file.path.endswith(".lock"):
                refs[file.path.removeprefix(joined(self.path, ""))] = tip
        return refs

    @functools.cached_property
    def branch(self) -> str | None:
        """The whole name of the branch that is checked out."""
        found = re.fullmatch(rb"ref: (refs/heads/\S+)\s*", self.stack.read(joined(self.own, "HEAD"), _MOST_REF_BYTES))
        return os.fsdecode(found[1]) if found else None

    @property
    def head(self) -> str | None:
        return self.refs.get(self.branch) if self.branch else self._id_in(joined(self.own, "HEAD"))

    @functools.cached_property
    def tips(self) -> dict[str, str]:
        """Each place where work is kept. A ref is under its own name, and the others have a label that isn't one."""
        tips = {name: tip for name, tip in self.refs.items() if not name.startswith(_UNCROSSED)}
        worktrees = [child.path for child in self.stack.children(joined(self.path, "worktrees"))]
        for folder in (self.path, *worktrees):
            detached = self._id_in(joined(folder, "HEAD"))
            if detached:
                tips[f"head {detached}"] = detached
        if "refs/stash" in self.refs:
            older = re.findall(rb"(?m)^%s (%s) " % (_ID, _ID), self.read("logs/refs/stash"))
            for tip in (self.refs["refs/stash"], *map(bytes.decode, reversed(older))):
                tips[f"stash {tip}"] = tip
        return tips

    def _id_in(self, path: str) -> str | None:
        found = re.fullmatch(rb"(%s)\s*" % _ID, self.stack.read(path, _MOST_REF_BYTES))
        return found[1].decode() if found else None


class Repository:
    """One repository, as the base and the sandbox have it. `checkout` is where its files are in the bound folder."""

    def __init__(self, base: GitFolder, agents: GitFolder, checkout: str | None, landed: Landed | None) -> None:
        self.base = base
        self.agents = agents
        self.path = agents.path
        self.checkout = checkout
        self.is_new = not base.exists and landed is None
        self.landed = landed or Landed()

    @functools.cached_property
    def news(self) -> dict[str, str]:
        """The tips that the agent has made or moved, and that no apply has taken."""
        known = self.base.tips | self.landed.tips
        return {name: tip for name, tip in self.agents.tips.items() if known.get(name) != tip}

    @property
    def has_news(self) -> bool:
        return self.agents.exists and (self.is_new or self.has_unreadable_refs or bool(self.news))

    @property
    def has_unreadable_refs(self) -> bool:
        return bool(unshared_sources(self.base.stack, self.agents.stack, joined(self.path, "reftable")))

    def unfinished(self) -> tuple[str, str] | None:
        """The path that shows that the agent stopped in the middle of a merge or its like, and the name of that."""
        for name, operation in _UNFINISHED.items():
            path = joined(self.agents.own, name)
            if self.agents.stack.find(path) and not self.base.stack.find(path):
                return path, operation
        return None


def repositories_at(base: Stack, files: Stack, path: str, landed: dict[str, Landed]) -> Iterator[Repository]:
    """The repository at this path, and those of its submodules that the sandbox has written to."""
    if not is_folder(files.find(path)):
        return
    yield Repository(GitFolder(base, path, path), GitFolder(files, path, path), split(path)[0], landed.get(path))
    pending = [joined(path, "modules")]
    while pending:  # A submodule's name may have slashes.
        for child in files.children(pending.pop()):
            cancelling.check()
            if not unshared_sources(base, files, child.path):
                continue
            agents = GitFolder(files, child.path, child.path)
            if agents.exists:
                before = GitFolder(base, child.path, child.path)
                yield Repository(before, agents, _checkout_of(agents), landed.get(child.path))
            pending.append(joined(child.path, "modules") if agents.exists else child.path)


def _checkout_of(submodule: GitFolder) -> str | None:
    setting = re.search(rb"(?m)^\s*worktree = (\.\./.+)$", submodule.read("config"))
    if not setting:
        return None
    checkout = os.path.normpath(f"{submodule.path}/{os.fsdecode(setting[1])}")
    is_astray = "\0" in checkout or {"..", ".", ".git"} & set(checkout.lower().split("/"))
    return None if is_astray else checkout
