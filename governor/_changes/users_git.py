"""The user's own repository on the host. Its hooks never run, and its work tree is touched only by `writing.py`."""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import Collection, Iterable, Mapping, Sequence

from governor._changes.room import require_room
from governor._changes.scratch import Scratch
from governor._changes.scratch_git import ScratchGit, as_lines, git_mode, git_output, paths_in, running_git
from governor._files.trees import Tree, give_owner
from governor._git.layout import is_git_folder, path_in
from governor._git.program import NO_SETTINGS, GitError
from governor._store.stack import Version

_OWN_VARIABLES = ("HOME", "XDG_CONFIG_HOME", "EMAIL", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM")
_REF_BYTES = 16 << 10
_CONVERSIONS = ("filter", "ident", "working-tree-encoding")
_LINE_ENDINGS = ("text", "eol", "crlf")


def git_folder_of(checkout: str) -> str | None:
    folder = path_in(f"{checkout}/.git", prefix="gitdir: ") or f"{checkout}/.git"
    return folder if is_git_folder(folder) or os.path.isfile(f"{folder}/commondir") else None


def users_settings() -> dict[str, str]:
    """The variables with which git reads the user's global settings and identity."""
    return {
        name: value
        for name, value in os.environ.items()
        if name in _OWN_VARIABLES or name.startswith(("GIT_AUTHOR_", "GIT_COMMITTER_"))
    }


class UsersGit:
    def __init__(self, scratch: Scratch, git_folder: str) -> None:
        self.git_folder = git_folder
        self.common_folder = path_in(f"{git_folder}/commondir") or git_folder
        # In an empty work tree, git finds no attributes that an agent wrote, and so runs no filter for them.
        self._no_files = scratch.new_folder()

    def git(
        self, *words: str, given: bytes = b"", env: Mapping[str, str] = NO_SETTINGS, statuses: Sequence[int] = (0,)
    ) -> bytes:
        variables = {**env, "GIT_WORK_TREE": self._no_files}
        return git_output(words, self.git_folder, given, variables, self._no_files, statuses)

    def setting(self, *words: str) -> str:
        return os.fsdecode(self.git("config", *words, env=users_settings(), statuses=(0, 1))).rstrip("\n")

    def refs(self) -> dict[str, str]:
        lines = os.fsdecode(self.git("for-each-ref", "--format=%(refname) %(objectname)")).split("\n")[:-1]
        return dict(line.rsplit(" ", 1) for line in lines)

    def branch(self) -> str | None:
        return os.fsdecode(self.git("symbolic-ref", "-q", "HEAD", statuses=(0, 1))).rstrip("\n") or None

    def branches_in_use(self) -> list[str]:
        """The branch of each worktree, this one included. A branch with no commit yet is among them."""
        lines = os.fsdecode(self.git("worktree", "list", "--porcelain")).split("\n")
        return [line.removeprefix("branch ") for line in lines if line.startswith("branch ")]

    def index_holds(self, commit: str | None) -> bool:
        """Whether the index has the files of this commit, so that nothing else is staged."""
        if commit is None:
            return not self.git("ls-files")
        try:
            self.git("diff-index", "--cached", "--quiet", "--ignore-submodules=none", commit, "--")
        except GitError:
            return False
        return True

    def has_staged_over(self, old: str | None, new: str) -> bool:
        """Whether the index differs from `new` in a file that differs between the two commits."""
        staged = paths_in(self.git("diff-index", "--cached", "--name-only", "-z", new, "--"))
        changed = paths_in(self.git("diff-tree", "-r", "--name-only", "-z", old or self._empty_tree(), new))
        return not set(staged).isdisjoint(changed)

    def _empty_tree(self) -> str:
        return self.git("hash-object", "-t", "tree", "--stdin").decode().strip()

    def require_room(self, ref_count: int) -> None:
        """For a new index, and for each ref with its log and their folders."""
        index = f"{self.git_folder}/index"
        index_bytes = os.path.getsize(index) if os.path.exists(index) else 0
        require_room(self.common_folder, index_bytes + ref_count * _REF_BYTES, 4 * ref_count)

    def move_index(self, old: str | None, new: str | None) -> None:
        """It keeps what else is staged, and raises if that is in the way."""
        self._write_index("read-tree", "-m", "-i", old or self._empty_tree(), new or self._empty_tree())

    def leave_out(self, paths: Iterable[str]) -> None:
        """Mark files as outside the sparse checkout."""
        self._write_index("update-index", "--skip-worktree", "-z", "--stdin", given=as_lines(paths, "\0"))

    def _write_index(self, *words: str, given: bytes = b"") -> None:
        index = f"{self.git_folder}/index"
        written_at_ns = os.stat(index).st_mtime_ns if os.path.exists(index) else None
        self.git(*words, given=given)
        # git trusts the status of a file only if that is older than the index. It reads any other before it writes a
        # newer index, but here it can't see them. So the index keeps its time, or git might never notice such an edit.
        if written_at_ns is not None:
            os.utime(index, ns=(written_at_ns, written_at_ns))

    def fetch(self, source: ScratchGit, tips: Iterable[str], checks_objects: bool = True) -> None:
        """Bring the objects, and change no ref. git works out each object's id anew, so none can be forged."""
        refs = {source.new_ref().replace("/heads/", "/offered/"): tip for tip in set(tips)}
        if not refs:
            return
        source.put("packed-refs", as_lines(f"{tip} {ref}" for ref, tip in refs.items()))
        self.git(
            *("-c", f"fetch.fsckObjects={checks_objects}", "-c", "fetch.writeCommitGraph=false"),
            *("-c", "core.bigFileThreshold=17m", "-c", "fetch.unpackLimit=100", "-c", "core.alternateRefsCommand=:"),
            *("fetch", "--quiet", "--no-tags", "--no-prune", "--no-write-fetch-head", "--no-recurse-submodules"),
            *("--no-auto-gc", "--update-shallow", "--stdin", source.path),
            given=as_lines(refs),
            env=NO_SETTINGS | {"GIT_ALLOW_PROTOCOL": "file"},
        )

    def update_refs(self, moves: Mapping[str, tuple[str | None, str | None]], why: str) -> None:
        """Move each ref from its first tip to its second. If any is elsewhere by now, none is moved."""
        lines = []
        for name, (old, new) in moves.items():
            none = "0" * len(old or new or "")
            lines += [f"update {name}", new or none, old or none]
        if lines:
            self.git("update-ref", "-m", why, "-z", "--stdin", given=as_lines(lines, "\0"), env=users_settings())

    def converted(
        self, checkout: str, sides: Sequence[Mapping[str, Version]], into: ScratchGit
    ) -> list[dict[str, tuple[str, str]]]:
        """Store the files that the user's git would change on their way into a commit, and give each mode and id.

        Only the user's own attributes and settings choose the filters. Root runs no filter of another user's.
        """
        converted: list[dict[str, tuple[str, str]]] = [{} for _ in sides]
        if os.stat(self.git_folder).st_uid != os.geteuid():
            return converted
        env = users_settings() | {"GIT_WORK_TREE": checkout}
        always, if_crlf = self._paths_to_convert(checkout, {path for side in sides for path in side}, env)
        env |= {"GIT_OBJECT_DIRECTORY": f"{into.path}/objects"}
        for side, found in zip(sides, converted, strict=True):
            for path, version in side.items():
                if version.entry.is_file and (path in always or (path in if_crlf and _has_crlf(version))):
                    words = ("-c", "core.safecrlf=false", "hash-object", "-w", "--stdin", f"--path={path}")
                    with (
                        version.open() as file,
                        running_git(words, self.git_folder, file, subprocess.PIPE, env, checkout) as process,
                    ):
                        blob = process.communicate()[0]
                    found[path] = (git_mode(version), blob.decode().strip())
        return converted

    def _paths_to_convert(
        self, checkout: str, paths: Collection[str], env: Mapping[str, str]
    ) -> tuple[set[str], set[str]]:
        """Those that are always converted, and those that are if their lines end in CRLF."""
        always: set[str] = set()
        if_crlf = set(paths) if self.setting("core.autocrlf") not in ("", "false") else set()
        given = as_lines(paths, "\0")
        fields = paths_in(git_output(("check-attr", "-a", "-z", "--stdin"), self.git_folder, given, env, checkout))
        for path, name, value in zip(fields[::3], fields[1::3], fields[2::3], strict=True):
            if value != "unset" and name in _CONVERSIONS:
                always.add(path)
            elif value != "unset" and name in _LINE_ENDINGS:
                if_crlf.add(path)
        return always, if_crlf

    def hand_over(self) -> None:
        """What root's git has made must belong to the repository's owner."""
        if os.geteuid() != 0:
            return
        with Tree(self.common_folder) as tree:
            owner = tree.entry("")
            if not (owner and owner.uid):
                return
            for path, entry in tree.walk():
                if not entry.uid and (entry.is_folder or entry.links == 1):
                    with contextlib.suppress(FileNotFoundError):
                        fd, name = tree.locate(path)
                        give_owner(name, owner, fd)


def _has_crlf(version: Version) -> bool:
    with version.open() as file:
        return b"\r" in file.read(16 << 20)
