"""`protect_git`: commits work, while what git runs on the host stays as it is."""

from __future__ import annotations

import contextlib
import os

from governor._git.layout import checkout_of, is_git_folder, linked_worktree
from governor._isolation.bubblewrap.mounts import READ_ONLY, WRITABLE, MountsDraft
from governor._isolation.bubblewrap.view import View
from governor._linux.files import entries_of

_MOST_WORKTREES = 100  # Each takes a mount. The guard restores any others after the command.


def bring_git_folders(mounts: MountsDraft, checkouts: list[str]) -> None:
    """Bind the repository of each linked worktree, unless the policy itself says what is at that path."""
    for common, own in filter(None, map(linked_worktree, checkouts)):
        if common not in mounts.table and mounts.kind_at(common) != WRITABLE:
            mounts.add(common, WRITABLE, common)
            # The other worktrees are out of view, so `git worktree prune` would take them for deleted.
            mounts.add(os.path.dirname(own), READ_ONLY, os.path.dirname(own))
        if mounts.kind_at(common) == WRITABLE:
            mounts.add(own, WRITABLE, own)


def protect(mounts: MountsDraft, checkouts: list[str]) -> set[str]:
    """Returns the paths of the sandbox that were made read-only. A path that is itself in `checkouts` is spared."""
    protected = set()
    for checkout in checkouts:
        for path in map(os.path.realpath, [*_guarded_paths(checkout), *_unseen_worktrees(mounts, checkout)]):
            if (os.path.exists(path) or _is_missing_hooks(path)) and path not in checkouts:
                for place in mounts.places_of(path):
                    if mounts.kind_at(place) == WRITABLE:
                        mounts.cover(place, READ_ONLY, path)
                        protected.add(place)
    return protected


def _guarded_paths(checkout: str) -> list[str]:
    dot_git = f"{checkout}/.git"
    if worktree := linked_worktree(checkout):
        common, own = worktree
        return [dot_git, *_settings_of(common), *(f"{own}/{n}" for n in ("commondir", "gitdir", "config.worktree"))]
    if os.path.isfile(dot_git):  # A submodule, or a repository that is kept elsewhere.
        return [dot_git]
    return [path for folder in (dot_git, checkout) if is_git_folder(folder) for path in _settings_of(folder)]


def _unseen_worktrees(mounts: MountsDraft, checkout: str) -> list[str]:
    """The entries that `git worktree prune` would take for those of deleted worktrees."""
    entries = [entry.path for entry in entries_of(f"{checkout}/.git/worktrees")[:_MOST_WORKTREES]]
    others = {entry: path for entry in entries if (path := checkout_of(entry)) and os.path.isdir(path)}
    return [entry for entry, path in others.items() if path not in mounts.places_of(path)]


def make_hooks_folders(view: View) -> None:
    """Only what exists can be mounted over, so a repository that has no folder for hooks gets an empty one."""
    for path in filter(_is_missing_hooks, (view.before_hiding.table[place][1] for place in view.protected)):
        os.makedirs(path, exist_ok=True)
        owner = os.stat(os.path.dirname(path))
        with contextlib.suppress(PermissionError):
            os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)


def _is_missing_hooks(path: str) -> bool:
    folder, name = os.path.split(path)
    return name == "hooks" and not os.path.lexists(path) and os.access(folder, os.W_OK)


def _settings_of(git_folder: str) -> list[str]:
    return [f"{git_folder}/{name}" for name in ("hooks", "config", "config.worktree")]
