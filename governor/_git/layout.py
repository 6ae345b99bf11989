"""Where a checkout keeps its repository. The files are read, never run, and an agent may have written them."""

from __future__ import annotations

import os

_MOST_LINE_BYTES = 8192


def is_git_folder(path: str) -> bool:
    return os.path.isfile(f"{path}/HEAD") and os.path.isdir(f"{path}/objects") and os.path.isdir(f"{path}/refs")


def hash_name_in(config: bytes) -> str:
    """The name of the hash that a repository with this config file uses for its objects."""
    lines = (b"".join(line.lower().split()) for line in config.splitlines())
    return "sha256" if b"objectformat=sha256" in lines else "sha1"


def linked_worktree(checkout: str) -> tuple[str, str] | None:
    """For a linked worktree, given by its real path: the repository's git folder, and the worktree's own one in it.

    An agent can write any `.git` file into its folder, so the repository must point back at the checkout. The git
    folder is taken from where that pointer lies, and not from `commondir`, which could name any folder of the host.
    """
    own = path_in(f"{checkout}/.git", prefix="gitdir: ")
    if own is None or (own + "/").startswith(checkout + "/"):
        return None
    worktrees = os.path.dirname(own)
    common = os.path.dirname(worktrees)
    is_in_a_repository = os.path.basename(worktrees) == "worktrees" and is_git_folder(common)
    return (common, own) if is_in_a_repository and path_in(f"{own}/gitdir") == f"{checkout}/.git" else None


def checkout_of(own_folder: str) -> str | None:
    """The linked worktree that this folder in `.git/worktrees` belongs to."""
    pointer = path_in(f"{own_folder}/gitdir")
    return pointer and os.path.dirname(pointer)


def path_in(file: str, prefix: str = "") -> str | None:
    """The real path that a one-line file names, which may be relative to that file."""
    if not os.path.isfile(file):
        return None
    try:
        with open(os.open(file, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as opened:
            line = os.fsdecode(opened.read(_MOST_LINE_BYTES)).rstrip("\r\n")
    except OSError:
        return None
    if not line.startswith(prefix) or "\0" in line:
        return None
    return os.path.realpath(os.path.join(os.path.dirname(file), line.removeprefix(prefix)))
