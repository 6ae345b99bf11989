"""A box's part in `protect_git`: it has the guard check the repositories as each command ends."""

from __future__ import annotations

from governor._isolation.base import Isolation
from governor._kernel.tree import Tree
from governor._kernel.waiting import Steps


class GitWatch:
    def __init__(self, isolation: Isolation, tree: Tree) -> None:
        """Called before any command runs. It may block."""

    def check(self, is_last: bool) -> Steps[tuple[str, ...]]:
        """Sentences that say what the guard did. `is_last` says that no process of the box is left."""
        yield from ()
        return ()

    def close(self) -> None:
        pass
