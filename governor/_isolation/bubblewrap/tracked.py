"""Refusing to hide what git tracks: git would take it for emptied or deleted, and the next commit would record that."""

from __future__ import annotations

import os
from collections.abc import Iterable

from governor._isolation.bubblewrap.mounts import Mounts, parents_of
from governor.errors import SandboxPolicyError

# An agent may have written the repository's config. Listing the index can start a file system monitor, a hook, or a
# fetch of missing objects. The options turn off the first two, and the empty list of protocols turns off the third.
_OPTIONS = ("--no-pager", "--literal-pathspecs", "-c", "core.fsmonitor=", "-c", "core.hooksPath=/dev/null")
_ENV = {"PATH": "/usr/bin:/bin:/usr/local/bin", "GIT_ALLOW_PROTOCOL": "", "GIT_CONFIG_NOSYSTEM": "1"}
_SUBMODULE = b"160000 "  # An empty folder in its place is only a submodule that isn't checked out.
_WAIT_S = 60


def refuse_tracked(mounts: Mounts, hidden_paths: Iterable[str]) -> None:
    """The paths are the host's. A repository whose `.git` is out of view can't be committed to, and is passed over."""
    by_checkout: dict[str, list[str]] = {}
    for path in hidden_paths:
        checkout = checkout_above(path)
        if checkout and mounts.places_of(os.path.realpath(f"{checkout}/.git")):
            by_checkout.setdefault(checkout, []).append(os.path.relpath(path, checkout))
    for checkout, names in by_checkout.items():
        tracked = tracked_among(checkout, names)
        if tracked:
            raise SandboxPolicyError(
                f"hide: git tracks {os.path.join(checkout, tracked[0])}, so its history would still show the file, and "
                "a commit in the sandbox would record it as empty or deleted. Stop tracking it with `git rm --cached`, "
                f"hide {checkout}/.git too, or take it out of hide (--hide)."
            )


def checkout_above(path: str) -> str | None:
    return next((folder for folder in parents_of(path) if os.path.exists(f"{folder}/.git")), None)


def tracked_among(checkout: str, names: list[str]) -> list[str]:
    """The tracked files at or below these paths, which are relative to the checkout."""
    import subprocess  # Few keepers need it.

    # A git folder that is named outright is read whoever owns it, as it must be for a root caller.
    argv = ["git", *_OPTIONS, "--git-dir=.git", "--work-tree=.", "ls-files", "--stage", "-z", "--", *names]
    try:
        done = subprocess.run(
            argv, cwd=checkout, env=_ENV, stdin=subprocess.DEVNULL, capture_output=True, timeout=_WAIT_S, check=False
        )
    except FileNotFoundError:
        return []  # The system has no git to make a commit with.
    except subprocess.TimeoutExpired:
        raise SandboxPolicyError(
            f"hide: git did not list the files of {checkout} in {_WAIT_S} s. Check that `git status` works there."
        ) from None
    entries = (entry for entry in done.stdout.split(b"\0") if entry and not entry.startswith(_SUBMODULE))
    return [os.fsdecode(entry.partition(b"\t")[2]) for entry in entries]
