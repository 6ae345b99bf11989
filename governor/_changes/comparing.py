"""Finding the paths at which two stacks of layers differ. Only the layers that they don't share are walked."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from typing import NamedTuple

from governor._files.trees import Tree, joined, split
from governor._store import cancelling
from governor._store.stack import Stack, Version, are_same, is_folder, names_in


class Difference(NamedTuple):
    path: str
    old: Version | None
    new: Version | None

    @property
    def kind(self) -> str:
        if self.new is None:
            return "deleted"
        return "added" if self.old is None else "modified"


class Comparison:
    """Nothing named `.git` is compared. Where the new stack has changed one, its path is in `git_paths` instead."""

    def __init__(
        self,
        old: Stack,
        new: Stack,
        skipped: Container[str],
        agree: Callable[[Version | None, Version | None], bool] = are_same,
    ) -> None:
        self.git_paths: list[str] = []
        self._old = old
        self._new = new
        self._skipped = skipped
        self._agree = agree

    def differences(self) -> Iterator[Difference]:
        """All that lies below an added or a deleted folder is a difference too."""
        pending = [""]
        while pending:
            folder = pending.pop()
            for name in sorted(names_in(unshared_sources(self._old, self._new, folder), folder)):
                cancelling.check()
                path = joined(folder, name)
                if path in self._skipped:
                    continue
                old = self._old.find(path)
                new = self._new.find(path)
                if name.lower() == ".git":
                    if name == ".git" and new:
                        self.git_paths.append(path)
                    continue
                if not self._agree(old, new):
                    yield Difference(path, old, new)
                if is_folder(old) or is_folder(new):
                    pending.append(path)


def unshared_sources(old: Stack, new: Stack, folder: str) -> list[Tree]:
    """The trees that could make this folder differ. Those at the bottom of both stacks can't."""
    olds = old.sources(folder)
    news = new.sources(folder)
    shared = 0
    while shared < min(len(olds), len(news)) and olds[shared] is news[shared]:
        shared += 1
    return [*olds[shared:], *news[shared:]]


def worth_listing(differences: list[Difference]) -> list[Difference]:
    """Leave out each folder that comes or goes only along with what it holds."""
    parents = {split(difference.path)[0] for difference in differences}
    return [each for each in differences if each.kind == "modified" or each.path not in parents]
