"""All that a user has in a git checkout, as one value to compare."""

from typing import NamedTuple

from support.cow import contents
from support.views import git


class GitState(NamedTuple):
    files: dict
    branch: str | None  # The whole name of the one that is checked out.
    head: str
    refs: dict
    index: str
    stashes: list
    settings: dict  # What else lies in the git folder, such as its config, its hooks and any lock.


def git_state(checkout):
    lines = git(checkout, "show-ref", "--head").splitlines()
    refs = {name: tip for tip, name in map(str.split, lines)}
    head = (checkout / ".git/HEAD").read_text().split()
    stash_log = checkout / ".git/logs/refs/stash"
    return GitState(
        files=contents(checkout),
        branch=head[1] if head[0] == "ref:" else None,
        head=refs.pop("HEAD"),
        refs=refs,
        index=git(checkout, "ls-files", "--stage"),
        stashes=stash_log.read_text().splitlines() if stash_log.exists() else [],
        settings=contents(checkout / ".git", leaving_out=("objects", "refs", "logs", "index", "packed-refs")),
    )
