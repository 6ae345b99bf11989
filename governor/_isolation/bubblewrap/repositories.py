"""`protect_git`: commits work, while what git runs on the host stays as it is."""

from __future__ import annotations

import os

from governor._git.layout import is_git_folder, linked_worktree
from governor._isolation.bubblewrap.mounts import READ_ONLY, WRITABLE, Mounts


def bring_git_folders(mounts: Mounts, checkouts: list[str]) -> None:
    """Bind the repository of each linked worktree, unless the policy itself says what is at that path."""
    for common, own in filter(None, map(linked_worktree, checkouts)):
        if common not in mounts.table and mounts.kind_at(common) != WRITABLE:
            mounts.add(common, WRITABLE, common)
            # The other worktrees are out of view, so `git worktree prune` would take them for deleted.
            mounts.add(os.path.dirname(own), READ_ONLY, os.path.dirname(own))
        if mounts.kind_at(common) == WRITABLE:
            mounts.add(own, WRITABLE, own)


def protect(mounts: Mounts, checkouts: list[str]) -> set[str]:
    """Returns the paths of the sandbox that were made read-only. A path that is itself in `checkouts` is spared."""
    protected = set()
    for checkout in checkouts:
        for path in map(os.path.realpath, _guarded_paths(checkout)):
            if os.path.exists(path) and path not in checkouts:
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


def _settings_of(git_folder: str) -> list[str]:
    hooks = f"{git_folder}/hooks"
    try:  # Only what exists can be mounted over.
        os.mkdir(hooks)
        owner = os.stat(git_folder)
        os.chown(hooks, owner.st_uid, owner.st_gid, follow_symlinks=False)
    except OSError:
        pass  # It is there already, or the agent couldn't make it either.
    return [hooks, f"{git_folder}/config", f"{git_folder}/config.worktree"]
