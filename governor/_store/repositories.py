"""Applying a `.git` folder as a repository: objects are added, refs move, and the index follows. Nothing else crosses.

The sandbox's refs are read as plain files. git itself runs only on the host's repository, with its hooks turned off.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import tempfile
from collections.abc import Iterator

from governor._files.trees import ancestors, give_owner, joined
from governor._git.layout import is_git_folder
from governor._git.program import NO_SETTINGS, GitError, git
from governor._store.comparison import Comparison
from governor._store.merged import Overlaid
from governor._store.origin import submodules_in
from governor._store.refs import packed_refs_in, refs_in
from governor._store.writing import put_file
from governor._values.folders import holds
from governor._values.names import printable
from governor.errors import SandboxNotAvailable

NO_PROGRAMS = ("-c", "core.hooksPath=/dev/null", "-c", "core.fsmonitor=")

_OBJECT = re.compile(
    r"objects/([0-9a-f]{2}/[0-9a-f]{38,62}|pack/pack-[0-9a-f]+\.(pack|idx))|lfs/objects/\w\w/\w\w/[0-9a-f]{64}"
)
_UNCROSSED = ("refs/replace/", "refs/bisect/", "refs/rewritten/")  # These would change what the user's git shows.

Index = dict[bytes, list[bytes]]  # The lines of `git ls-files --stage`, by path.


def repositories_of(comparison: Comparison, scratch: str) -> Iterator[Repository]:
    """Those whose refs or index the sandbox has changed. `scratch` is a folder for temporary files."""

    def names_in(path: str) -> list[str]:
        node = comparison.view.node(path)[0]
        return list(node.children) if node else []

    for top in comparison.git_folders:
        for path in (top, *submodules_in(comparison.view, top, names_in)):
            is_new = not comparison.host.entry(path) and not comparison.origin.repository(path)[0]
            if is_new or is_git_folder(os.path.join(comparison.folder, path)):
                own = path if path or comparison.worktree is None else comparison.worktree
                if (repository := Repository(comparison, path, own, is_new, scratch)).has_changes:
                    yield repository


class Repository:
    def __init__(self, comparison: Comparison, path: str, own: str, is_new: bool, scratch: str) -> None:
        self.path = path
        self.conflicts: list[str] = []  # As the host's paths.
        self.fingerprints: dict[str, str] = {}
        self.is_new = is_new
        self._comparison, self._own, self._scratch = comparison, own, scratch
        self._moves: dict[str, tuple[str | None, str]] = {}  # From what to what, for each ref.
        self._rescued: dict[str, str] = {}  # New branches, for the user's commits that a forced move would drop.
        self._index_lines = b""
        self._is_index_unreadable = False
        view = comparison.view
        if view.node(joined(path, "reftable"))[0]:
            raise SandboxNotAvailable(
                f"{self._on_host(path)} keeps its refs in the reftable format, which apply can't read. "
                "Name the paths to apply, which leaves the repository as it is."
            )
        base_refs, base_packed, base_index = comparison.origin.repository(path)
        ours, theirs = refs_in(view, path, own), refs_in(Overlaid(comparison.host), path, own)
        if view.node(joined(path, "packed-refs"))[0]:
            # A ref that the sandbox has packed would be covered by a loose one that the host has written since.
            for name, tip in packed_refs_in(view, path).items():
                if tip != base_packed.get(name) and not view.node(joined(path, name))[0]:
                    ours[name] = tip
        self._theirs = theirs
        self._id_length = max((len(tip) for tip in (ours | theirs).values() if " " not in tip), default=40)
        for name, tip in ours.items():
            key = joined(own if name == "HEAD" else path, name)
            if self._is_change(key, base_refs.get(name), tip, theirs.get(name)) and not name.startswith(_UNCROSSED):
                self._moves[name], self.fingerprints[key] = (theirs.get(name), tip), tip
                is_ours = key in comparison.applied.begun and name == "HEAD" and not base_refs
                has_moved = theirs.get(name) != self._as_we_know_it(key, base_refs.get(name)) and not is_ours
                if has_moved and name.startswith("refs/heads/") and (users := theirs.get(name)):
                    self._rescued[f"{name}-before-apply-{users[:7]}"] = users
                if has_moved or self._is_checked_out_elsewhere(name):
                    self.conflicts.append(self._on_host(key))
        if view.node(key := joined(own, "index"))[0] and (content := view.read(key)):
            self._compare_index(key, base_index, content)

    @property
    def has_changes(self) -> bool:
        return bool(self._moves or self._index_lines)

    def add_objects(self) -> None:
        """Raises if a ref would then still lack one."""
        host, root = self._comparison.host, self._comparison.view.node(self.path)[0]
        assert root
        for name in self._moves.keys() - self._theirs.keys():
            if clash := next((one for one in self._theirs if holds(one, name) or holds(name, one)), None):
                raise SandboxNotAvailable(
                    printable(
                        f"The new ref {name} can't exist beside your {clash}, so nothing was applied. Rename that."
                    )
                )
        if self.is_new:
            self._make_folders_to(self.path)
            self._git(
                "init", "-q", "--template=", *self._format(), env={"GIT_WORK_TREE": self._on_host(self.path + "/..")}
            )
            with contextlib.suppress(GitError):
                self._git("config", "--unset", "core.worktree")
            if border := re.findall(
                rb"(?m)^[0-9a-f]{40,64}$", self._comparison.view.read(f"{self.path}/shallow") or b""
            ):
                with open(self._on_host(f"{self.path}/shallow"), "wb") as file:
                    file.write(b"\n".join(border) + b"\n")
        found = [(name, node) for name, node in root.walk() if _OBJECT.fullmatch(name)]
        for name, node in sorted(found, key=lambda pair: pair[0].endswith(".idx")):  # git finds a pack by its index.
            if node.tree and node.entry and node.entry.is_file and not host.entry(path := joined(self.path, name)):
                self._make_folders_to(path)
                put_file(node.tree, path, node.entry._replace(mode=node.entry.mode & ~0o333), host, None)
        tips = [tip for _, tip in self._moves.values() if " " not in tip]
        try:
            self._git(
                "rev-list",
                "--objects",
                "--quiet",
                "--stdin",
                "--not",
                "--all",
                given="\n".join([*tips, ""]).encode() if tips else b"",
            )
        except GitError as error:
            raise SandboxNotAvailable(
                f"The sandbox's commits in {self._on_host(self.path)} lack objects ({error}). "
                "Name the paths to apply, which leaves the repository as it is."
            ) from None

    def move_refs(self) -> None:
        for name, tip in self._rescued.items():
            self._git("update-ref", "-m", "governor apply", name, tip)
        if self._index_lines:
            self._git("update-index", "-z", "--index-info", given=self._index_lines)
        head = self._moves.get("HEAD")
        updates = (
            os.fsencode(f"update {name}\0{tip}\0{before or '0' * len(tip)}\0")
            for name, (before, tip) in self._moves.items()
            if name != "HEAD"
        )
        self._git("update-ref", "-m", "governor apply", "--create-reflog", "-z", "--stdin", given=b"".join(updates))
        if head and head[1].startswith("ref: "):
            self._git("symbolic-ref", "-m", "governor apply", "HEAD", head[1].removeprefix("ref: "))
        elif head:
            self._git("update-ref", "-m", "governor apply", "--no-deref", "HEAD", head[1])
        if self._is_index_unreadable and self._moves:
            self._git("read-tree", "HEAD")
        if self.is_new:
            self._connect_submodule()
        self._hand_over()

    def _make_folders_to(self, path: str) -> None:
        host = self._comparison.host
        for folder in reversed([folder for folder in ancestors(path) if not host.entry(folder)]):
            host.make_folder(folder)
            host.set_folder(folder, next(filter(None, map(host.entry, ancestors(folder)))), with_time=False)

    def _connect_submodule(self) -> None:
        """Its git folder is inside its parent's, and the two name each other."""
        comparison, host = self._comparison, self._comparison.host
        setting = re.search(rb"(?m)^\s*worktree = (\.\./.+)$", comparison.view.read(f"{self.path}/config") or b"")
        checkout = os.path.normpath(f"{self.path}/{os.fsdecode(setting[1])}") if setting else ".."
        if {"..", ".", ".git"} & set(checkout.split("/")) or not ((found := host.entry(checkout)) and found.is_folder):
            return
        if not host.entry(f"{checkout}/.git"):
            self._git("config", "core.worktree", os.path.relpath(checkout, self.path))
            fd = host.folder(checkout, to_write=True)
            with open(os.open(".git", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=fd), "wb") as file:
                file.write(os.fsencode(f"gitdir: {os.path.relpath(self.path, checkout)}\n"))
            give_owner(".git", found, fd)

    def _is_checked_out_elsewhere(self, name: str) -> bool:
        """Moving it would leave that worktree with the reverse of the new commits staged."""
        host, worktrees = self._comparison.host, joined(self.path, "worktrees")
        others = {self.path, *(joined(worktrees, one) for one in host.names(worktrees))} - {self._own}
        heads = (Overlaid(host).read(joined(other, "HEAD")) or b"" for other in others)
        return name in self._theirs and any(head.strip() == os.fsencode(f"ref: {name}") for head in heads)

    def _is_change(self, key: str, base: str | None, ours: str, theirs: str | None) -> bool:
        applied = self._comparison.applied
        is_as_it_was = ours == base and applied.written.get(key, ...) != theirs
        return ours not in (theirs, applied.settled.get(key)) and not is_as_it_was

    def _as_we_know_it(self, key: str, base: str | None) -> str | None:
        return self._comparison.applied.written.get(key, base)

    def _compare_index(self, key: str, base_path: str, content: bytes) -> None:
        """By its entries, since git rewrites the file whenever it refreshes it."""
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            with open(f"{folder}/index", "wb") as file:
                file.write(content)
            git_folder = self._on_host(self._own)
            if self.is_new:
                git("init", "-q", "--template=", *self._format(), git_folder=(git_folder := f"{folder}/git"))
            try:
                ours = _entries(git_folder, f"{folder}/index")
            except GitError:
                self._is_index_unreadable = True  # As a split one is. The host's then follows the new HEAD.
                self.conflicts += [self._on_host(key)] * (not self.is_new and self._has_staged_anything())
                return
            base, theirs = _entries(git_folder, base_path), _entries(git_folder, self._on_host(key))
        if not self._is_change(key, _digest(base), _digest(ours), _digest(theirs)):
            return
        self.fingerprints[key] = _digest(ours)
        if _digest(theirs) == self._as_we_know_it(key, _digest(base)):
            base = theirs
        elif self._has_staged_anything():
            self.conflicts.append(self._on_host(key))
        changed = [path for path in base.keys() | ours.keys() if base.get(path) != ours.get(path) != theirs.get(path)]
        removals = (b"0 %s\t%s\0" % (b"0" * self._id_length, path) for path in changed)
        self._index_lines = b"".join((*removals, *(line + b"\0" for path in changed for line in ours.get(path, ()))))

    def _has_staged_anything(self) -> bool:
        try:
            self._git("diff-index", "--cached", "--quiet", "HEAD", "--")
        except GitError:
            return True
        return False

    def _hand_over(self) -> None:
        """What root's git has made must belong to the repository's owner."""
        host = self._comparison.host
        owner = host.entry(next(ancestors(self.path)) if self.is_new else self.path)
        if os.geteuid() != 0 or not owner or not owner.uid:
            return
        skipped = [] if self.is_new else [joined(self.path, name) for name in ("objects", "lfs", "modules")]
        for path, entry in [(self.path, host.entry(self.path)), *host.walk(self.path, skipped)]:
            if entry and not entry.uid:
                fd, name = host.place(path)
                give_owner(name, owner, fd)

    def _format(self) -> list[str]:
        return ["--object-format=sha256"] * (self._id_length > 40)

    def _on_host(self, path: str) -> str:
        return os.path.normpath(os.path.join(self._comparison.folder, path))

    def _git(self, *words: str, given: bytes = b"", env: dict[str, str] | None = None) -> bytes:
        return git(
            *NO_PROGRAMS, *words, git_folder=self._on_host(self._own), given=given, env=NO_SETTINGS | (env or {})
        )


def _entries(git_folder: str, index_path: str) -> Index:
    env = NO_SETTINGS | {"GIT_INDEX_FILE": index_path}
    entries: Index = {}
    for line in git(*NO_PROGRAMS, "ls-files", "--stage", "-z", git_folder=git_folder, env=env).split(b"\0")[:-1]:
        entries.setdefault(line.partition(b"\t")[2], []).append(line)
    return entries


def _digest(index: Index) -> str:
    return hashlib.sha256(b"\0".join(line for lines in index.values() for line in lines)).hexdigest()
