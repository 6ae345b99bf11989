"""Which paths the user's git would ignore. The rules of the base and of the host count, and the agent's don't."""

from __future__ import annotations

import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from governor._changes.mirror import Mirror
from governor._changes.repositories import Repository
from governor._changes.scratch import Scratch
from governor._changes.scratch_git import ScratchGit, as_lines, git_output, paths_in
from governor._changes.users_git import UsersGit, git_folder_of, users_settings
from governor._changes.work import Work
from governor._files.trees import Tree, is_at_or_below, joined, split, with_ancestors
from governor._git.program import GitError
from governor._store.stack import Stack

_EXCLUDE = "\0"  # Among the files of rules, this stands for `info/exclude`.
_MOST_PATH_BYTES = 3500  # git can't open a file of rules that lies deeper.


class Ignoring:
    """`host` is None if the user's folder can't be found, and then only the base's rules count."""

    def __init__(
        self, work: Work, host: Tree | None, scratch: Scratch, mirror_of: Callable[[Repository], Mirror]
    ) -> None:
        self._work = work
        self._host = host
        self._today = Stack([host] if host else [])
        self._scratch = scratch
        self._mirror_of = mirror_of
        self._checkouts = {"": ""}

    def among(self, paths: Mapping[str, bool]) -> set[str]:
        """`paths` says for each whether it is a folder."""
        worktrees = set(self._work.new_worktrees)
        ignored = {path for path in paths if is_at_or_below(path, worktrees)} if worktrees else set()
        by_checkout = defaultdict(list)
        for path, is_a_folder in paths.items():
            checkout = self._checkout_over(split(path)[0])
            by_checkout[checkout].append(path.removeprefix(joined(checkout, "")) + ("/" if is_a_folder else ""))
        for checkout, inner_paths in by_checkout.items():
            ignored.update(joined(checkout, path) for path in self._ignored_in(checkout, inner_paths))
        return ignored

    def _checkout_over(self, folder: str) -> str:
        """The nearest of the user's own checkouts, such as a submodule. The rules of those around it don't count."""
        unknown = []
        while folder not in self._checkouts:
            unknown.append(folder)
            folder = split(folder)[0]
        checkout = self._checkouts[folder]
        for path in reversed(unknown):
            if self._work.base.find(f"{path}/.git") or self._today.find(f"{path}/.git"):
                checkout = path
            self._checkouts[path] = checkout
        return checkout

    def _ignored_in(self, checkout: str, paths: list[str]) -> set[str]:
        folders = with_ancestors(split(path.rstrip("/"))[0] for path in paths)
        repository = self._work.repository_at(checkout)
        git_folder = git_folder_of(os.path.join(self._host.root, checkout)) if self._host else None
        users = UsersGit(self._scratch, git_folder) if git_folder else None
        old_rules = _rules_in(self._work.base, checkout, folders)
        new_rules = _rules_in(self._today, checkout, folders)
        if repository:
            old_rules[_EXCLUDE] = repository.base.read("info/exclude")
        if users:
            with Tree(users.common_folder, may_unlock=False) as tree:
                new_rules[_EXCLUDE] = Stack([tree]).read("info/exclude")
        global_rules = users.setting("--type=path", "core.excludesFile") if users else ""
        matched: set[str] = set()
        for rules in [old_rules] if new_rules == old_rules else [old_rules, new_rules]:
            if rules:
                matched |= self._matching(rules, global_rules, paths)
        if not matched:
            return matched
        tracked = self._tracked(repository, users) if repository or users else self._tracked_by_outer_repository
        return matched - with_ancestors(tracked)

    def _matching(self, rules: Mapping[str, bytes], global_rules: str, paths: list[str]) -> set[str]:
        """git is asked in a work tree that holds nothing but the rules."""
        repository = ScratchGit(self._scratch)
        tree = self._scratch.new_folder()
        repository.put("info/exclude", rules.get(_EXCLUDE, b""))
        for folder in rules.keys() - {_EXCLUDE}:
            os.makedirs(f"{tree}/{folder}", exist_ok=True)
            with open(f"{tree}/{folder}/.gitignore", "wb") as file:
                file.write(rules[folder])
        settings = ["-c", "core.bare=false", "-c", "core.ignoreCase=false"]
        if global_rules:
            settings += ["-c", f"core.excludesFile={global_rules}"]
        words = (*settings, "check-ignore", "--no-index", "-z", "--stdin")
        env = users_settings() | {"GIT_WORK_TREE": tree}
        # The prefix keeps a name that starts with a colon from being read as git's magic.
        given = as_lines((f"./{path}" for path in paths), "\0")
        output = git_output(words, repository.path, given, env, tree, good_statuses=(0, 1))
        return {path.removeprefix("./").rstrip("/") for path in paths_in(output)}

    def _tracked(self, repository: Repository | None, users: UsersGit | None) -> set[str]:
        """A file that the agent has committed is tracked too: it would arrive with the commit, so it must be shown."""
        tracked = set(paths_in(users.git("ls-files", "-z"))) if users else set()
        if repository:
            mirror = self._mirror_of(repository)
            tracked.update(mirror.index_entries(repository.base))
            head = repository.agents.head
            if head and head != repository.base.head:
                with contextlib.suppress(GitError):
                    tracked.update(mirror.files_that_differ(repository.base.head, head))
        return tracked

    @functools.cached_property
    def _tracked_by_outer_repository(self) -> set[str]:
        top = outer_checkout(self._host.root) if self._host else None
        git_folder = git_folder_of(top) if top else None
        if not (self._host and top and git_folder):
            return set()
        prefix = os.path.relpath(self._host.root, top) + "/"
        paths = paths_in(UsersGit(self._scratch, git_folder).git("ls-files", "-z"))
        return {path.removeprefix(prefix) for path in paths if path.startswith(prefix)}


def outer_checkout(folder: str) -> str | None:
    """The top of the checkout that this folder is, or is in."""
    while not git_folder_of(folder):
        if folder == "/":
            return None
        folder = os.path.dirname(folder)
    return folder


def _rules_in(stack: Stack, checkout: str, folders: Iterable[str]) -> dict[str, bytes]:
    rules = {}
    for folder in sorted(folders):  # In this order each is a step or two from the last.
        if len(os.fsencode(folder)) < _MOST_PATH_BYTES:
            with contextlib.suppress(PermissionError):
                content = stack.read(joined(checkout, joined(folder, ".gitignore")))
                if content:
                    rules[folder] = content
    return rules
