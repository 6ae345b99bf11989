"""Where each of an agent's commits goes in the user's repository.

The branch that the user is on is fast-forwarded when that can surprise nobody. No other ref of theirs ever moves, and
HEAD never does: whatever else the agent has committed arrives under a name that is free.
"""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Collection, Iterable, Mapping

from governor._changes.mirror import Mirror
from governor._changes.records import Landed
from governor._changes.repositories import Repository
from governor._changes.scratch import Scratch
from governor._changes.scratch_git import git_output
from governor._changes.users_git import UsersGit, git_folder_of
from governor._files.copying import make_like
from governor._files.trees import Tree, ancestors, give_owner, joined, split, with_ancestors
from governor._git.layout import is_git_folder
from governor._git.program import NO_SETTINGS, GitError
from governor._text.names import printable
from governor.errors import SandboxNotAvailable

BRANCHES = "refs/heads/"
_TAGS = "refs/tags/"
_BAD_NAME = re.compile(r"[\0- ~^:?*\[\\\x7f]|\.\.|@\{|//|/\.|\.lock(/|$)|^[-./]|[./]$|^(@|HEAD|)$")
_LARGE_FILE = re.compile(r"lfs/objects/\w\w/\w\w/([0-9a-f]{64})")
_MOST_NAME_BYTES = 200


def is_good_name(short_name: str) -> bool:
    return not _BAD_NAME.search(short_name) and len(os.fsencode(short_name)) <= _MOST_NAME_BYTES


class Names:
    """The names that are taken in a repository. A tag or a remote's branch takes its short name from branches too."""

    def __init__(self, refs: Mapping[str, str], in_use: Iterable[str] = ()) -> None:
        self._tips = dict(refs)
        self._short_names = {_short(name) for name in (*refs, *in_use)}
        self._folders = with_ancestors(self._short_names)

    def is_free(self, short_name: str) -> bool:
        is_below_another = not self._short_names.isdisjoint(ancestors(short_name))
        return is_good_name(short_name) and short_name not in self._folders and not is_below_another

    def has(self, ref: str, tip: str) -> bool:
        return self._tips.get(ref) == tip

    def take(self, ref: str, tip: str) -> None:
        self._tips[ref] = tip
        self._short_names.add(_short(ref))
        self._folders |= with_ancestors([_short(ref)])

    def own_branch(self, work_id: str, label: str, tip: str) -> str:
        """A branch that is named after the work, and is free or has this tip already."""
        word = re.sub(r"\W+", "-", label, flags=re.ASCII).strip("-")[:80] or "work"
        stem = f"governor{'-' if 'governor' in self._short_names else '/'}{work_id[:8]}-{word}"
        for number in itertools.count(1):
            name = stem if number == 1 else f"{stem}-{number}"
            if self.has(BRANCHES + name, tip) or self.is_free(name):
                break
        return BRANCHES + name


class Arrivals:
    """The plan for one repository, and carrying it out. `host` is None if the user's folder can't be found."""

    def __init__(self, repository: Repository, mirror: Mirror, host: Tree | None, scratch: Scratch, work_id: str):
        self.repository = repository
        self.mirror = mirror
        self.fast_forward: tuple[str, str | None, str] | None = None  # The branch, and its tips before and after.
        self.new_refs: dict[str, str] = {}
        self._host = host
        self._scratch = scratch
        self._work_id = work_id
        self._commit_of = mirror.commits_at(repository.news.values())
        self._news = {name: tip for name, tip in repository.news.items() if tip in self._commit_of}
        if not mirror.is_whole(self._news.values()):
            self._news = {name: tip for name, tip in self._news.items() if mirror.is_whole([tip])}
        self.left_out = [name for name in repository.news if name not in self._news]
        git_folder = users_git_folder(host.root, repository.path) if host else None
        self.users = UsersGit(scratch, git_folder) if git_folder else None
        self.makes_repository = bool(host and repository.is_new and not self.users)
        if self.users or self.makes_repository:
            self._plan(may_fast_forward=True)

    @functools.cached_property
    def commits(self) -> list[str]:
        """Those that are new, the newest first."""
        landed = self.mirror.commits_at(self.repository.landed.tips.values()).values()
        return self.mirror.commits_between([*self.mirror.old_commits, *landed], self._news.values())

    def _plan(self, may_fast_forward: bool) -> None:
        refs = self.users.refs() if self.users else {}
        names = Names(refs, self.users.branches_in_use() if self.users else ())
        self.fast_forward = self._fast_forward(refs) if may_fast_forward else None
        self.new_refs = {}
        named_tips = [self.fast_forward[2]] if self.fast_forward else []
        nameless = {}
        for name, tip in self._news.items():
            if names.has(name, tip) or (self.fast_forward and name == self.fast_forward[0]):
                named_tips.append(tip)
            elif name.startswith((BRANCHES, _TAGS)) and self._may_make(name, tip, names):
                names.take(name, tip)
                self.new_refs[name] = tip
                named_tips.append(tip)
            elif not (self.makes_repository and tip == self.repository.agents.head):
                nameless[name] = self._commit_of[tip]
        # Branches go first, since they may hold the commits of a detached HEAD or of a tag.
        branches = {name: tip for name, tip in nameless.items() if name.startswith(BRANCHES)}
        others = {name: tip for name, tip in nameless.items() if name not in branches}
        for group, held_by in ((branches, []), (others, [*named_tips, *branches.values()])):
            unheld = self.mirror.commits_between([*self.mirror.old_commits, *held_by], group.values()) if group else []
            for name, tip in group.items():
                own = names.own_branch(self._work_id, _short(name).partition(" ")[0], tip)
                if tip in unheld and not names.has(own, tip):
                    names.take(own, tip)
                    self.new_refs[own] = tip

    def _may_make(self, name: str, tip: str, names: Names) -> bool:
        return names.is_free(_short(name)) and (name.startswith(_TAGS) or self._commit_of[tip] == tip)

    def _fast_forward(self, refs: Mapping[str, str]) -> tuple[str, str | None, str] | None:
        repository = self.repository
        started_on = repository.base if repository.base.exists else repository.agents
        branch = started_on.branch
        if not (self.users and branch and branch in self._news and branch == self.users.branch()):
            return None
        old = repository.landed.branch_tip or repository.base.refs.get(branch)
        new = self._news[branch]
        if refs.get(branch) != old or self._commit_of[new] != new or self.users.branches_in_use().count(branch) > 1:
            return None
        if old and not (self.mirror.commits_at([old]) and self.mirror.descends(new, old)):
            return None
        # An apply that was cut short may have moved the index and not yet the branch.
        is_unstaged = self.users.index_holds(old) or self.users.index_holds(new)
        return (branch, old, new) if is_unstaged else None

    def landed(self) -> Landed:
        """What the record is to say once this has been carried out."""
        before = self.repository.landed
        branch_tip = self.fast_forward[2] if self.fast_forward else before.branch_tip
        if self.makes_repository:
            branch_tip = self.repository.agents.head
        return Landed(before.tips | self._news, branch_tip)

    def bring_objects(self) -> None:
        """This changes nothing that the user can see, so it goes before any file is written."""
        if self.users:
            tips = [*self.new_refs.values(), *([self.fast_forward[2]] if self.fast_forward else [])]
            fetch_for(self.repository, self.mirror, self.users, tips)
            self._check_ancestry(self.users)

    def _check_ancestry(self, users: UsersGit) -> None:
        """In the mirror, a damaged object of the agent's can stand in for an old commit, and give it other parents."""
        if self.fast_forward:
            _, old, new = self.fast_forward
            if old and users.git("rev-list", "-1", old, f"^{new}", "--"):
                self._plan(may_fast_forward=False)

    def move_refs(self) -> None:
        try:
            if self.makes_repository:
                self._make_repository()
            elif self.users:
                self._move_refs_of(self.users)
        except GitError as error:
            raise GitError(
                f"The files were applied, but not all of the commits{self._where} ({printable(str(error))}). "
                "Mend that and apply again, or take the files back with undo."
            ) from None

    def _move_refs_of(self, users: UsersGit) -> None:
        try:
            if self.fast_forward and self.fast_forward != self._fast_forward(users.refs()):
                self._plan(may_fast_forward=False)  # The user has committed or staged meanwhile.
            users.update_refs({ref: (None, tip) for ref, tip in self.new_refs.items()}, "governor apply")
            if self.fast_forward:
                self._move_branch(users, *self.fast_forward)
        finally:
            users.hand_over()

    def _move_branch(self, users: UsersGit, branch: str, old: str | None, new: str) -> None:
        users.move_index(old, new)
        left_out = self.mirror.sparse_paths.intersection(self.mirror.files_that_differ(old, new))
        absent = [path for path in left_out if self._host and not self._host.entry(self._in_checkout(path))]
        if absent:
            users.leave_out(absent)
        users.update_refs({branch: (old, new)}, "governor apply: fast-forward")

    def _in_checkout(self, path: str) -> str:
        return joined(self.repository.checkout or "", path)

    def _make_repository(self) -> None:
        """It gets the agent's commits and git's default settings. It is made under another name, and then renamed."""
        host = self._host
        repository = self.repository
        assert host
        parent = split(repository.path)[0]
        for folder in reversed([parent, *ancestors(parent)]):
            if not host.entry(folder):
                like = host.entry(split(folder)[0])
                assert like
                host.make_folder(folder)
                host.set_folder(folder, like, with_time=False)
        draft = joined(parent, ".governor-draft-git")
        host.remove(draft)
        host.make_folder(draft)
        like = host.entry(parent)
        assert like
        host.set_folder(draft, like, with_time=False)
        try:
            self._fill_repository(host, draft)
            host.rename(draft, split(repository.path)[1])
        finally:
            host.remove(draft)

    def _fill_repository(self, host: Tree, draft: str) -> None:
        repository = self.repository
        agents = self.repository.agents
        parent = split(draft)[0]
        users = UsersGit(self._scratch, f"{host.root}/{draft}")
        words = ("init", "-q", "--template=", f"--object-format={self.mirror.hash_name}")
        git_output(words, users.git_folder, env=NO_SETTINGS | {"GIT_WORK_TREE": f"{host.root}/{parent}"})
        users.git("config", "--unset", "core.worktree", statuses=(0, 5))
        head = agents.head if agents.head in self._commit_of and agents.head in self._news.values() else None
        fetch_for(repository, self.mirror, users, [*self.new_refs.values(), *([head] if head else [])])
        users.update_refs({ref: (None, tip) for ref, tip in self.new_refs.items()}, "governor apply")
        if agents.branch and is_good_name(_short(agents.branch)):
            users.git("symbolic-ref", "HEAD", agents.branch)
        elif head:
            users.git("update-ref", "--no-deref", "HEAD", head)
        if head:
            users.git("read-tree", head)
        self._connect_submodule(host, users)
        users.hand_over()

    def _connect_submodule(self, host: Tree, users: UsersGit) -> None:
        """Its git folder is inside its parent's, and the two name each other."""
        path = self.repository.path
        checkout = self.repository.checkout
        folder = host.entry(checkout) if checkout else None
        if not (checkout and folder and folder.is_folder) or path == f"{checkout}/.git":
            return
        users.git("config", "core.worktree", os.path.relpath(checkout, path))
        if not host.entry(f"{checkout}/.git"):
            fd = host.folder(checkout, to_write=True)
            with open(os.open(".git", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=fd), "wb") as file:
                file.write(os.fsencode(f"gitdir: {os.path.relpath(path, checkout)}\n"))
            give_owner(".git", folder, fd)

    @property
    def _where(self) -> str:
        checkout = self.repository.checkout
        return "" if checkout == "" else f" in {printable(checkout or self.repository.path)}"

    def sentences(self, is_done: bool) -> list[str]:
        """Each ref that is made or moved, in words."""
        where = self._where
        makes, moves = ("Made", "Fast-forwarded") if is_done else ("apply would make", "apply would fast-forward")
        found = [f"{makes} a new repository{where}."] if self.makes_repository else []
        if self.fast_forward:
            found.append(f"{moves} {printable(_short(self.fast_forward[0]))}{where} to {self.fast_forward[2][:7]}.")
        for ref, tip in self.new_refs.items():
            kind = "tag" if ref.startswith(_TAGS) else "branch"
            found.append(f"{makes} the {kind} {printable(_short(ref))}{where}, at {tip[:7]}.")
        if self._gets_shallow_history():
            found.append(f"Some commits{where} have a shallow history, which `git fetch --unshallow` fills in.")
        for name in self.left_out:
            found.append(f"{printable(_short(name))}{where} is left out, since its history is damaged or incomplete.")
        if self._host and not (self.users or self.makes_repository):
            found.append(f"Your repository{where} is gone, so the commits are left out.")
        return found

    def _gets_shallow_history(self) -> bool:
        repository = self.repository
        new_border = set(repository.agents.read("shallow").split()) - set(repository.base.read("shallow").split())
        return bool(self.users and new_border) and not new_border.isdisjoint(map(str.encode, self.commits))


def users_git_folder(folder: str, path: str) -> str | None:
    """The host's counterpart of the git folder at that path of a bound folder. No link is followed on the way to it."""
    if path == "":  # The folder is a linked worktree, whose files an agent may have written, or a git folder itself.
        return git_folder_of(folder) or (folder if is_git_folder(folder) else None)
    if not is_git_folder(f"{folder}/{path}"):
        return None
    with Tree(folder, may_unlock=False) as tree:
        return f"{folder}/{path}" if tree.entry(path) else None


def fetch_for(repository: Repository, mirror: Mirror, users: UsersGit, tips: Collection[str]) -> None:
    """Bring the objects of these commits, and the large files that git-lfs keeps beside them."""
    if not tips:
        return
    try:
        # Old histories often have flaws that git now refuses, and a new repository is likely a clone of one.
        users.fetch(mirror, tips, checks_objects=not repository.is_new)
        _bring_large_files(repository, users)
    except GitError as error:
        raise SandboxNotAvailable(
            f"The sandbox's commits can't be added to {printable(users.git_folder)} ({printable(str(error))}). "
            "To take only its files, name their paths to apply."
        ) from None
    finally:
        users.hand_over()


def _bring_large_files(repository: Repository, users: UsersGit) -> None:
    with Tree(users.common_folder) as target:
        for file in repository.agents.stack.files_below(joined(repository.path, "lfs/objects")):
            name = file.path.removeprefix(joined(repository.path, ""))
            found = _LARGE_FILE.fullmatch(name)
            if not found or target.entry(name) or file.sha256() != found[1]:
                continue
            os.makedirs(f"{target.root}/{split(name)[0]}", exist_ok=True)
            target.remove(f"{name}.draft")
            make_like(file.tree, file.path, file.entry._replace(uid=0, gid=0), *target.locate(f"{name}.draft"))
            target.rename(f"{name}.draft", found[1])


def _short(ref: str) -> str:
    return re.sub(r"^refs/(heads/|tags/|remotes/)?", "", ref)
