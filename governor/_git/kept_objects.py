"""A bare repository in the vault, with every object that the guarded one has had."""

from __future__ import annotations

import contextlib
import glob
import itertools
import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from governor._files.owned import OwnedFolder
from governor._git.leases import Leases
from governor._git.program import NO_SETTINGS, GitError, git
from governor._git.programs import ASIDE
from governor._git.records import Records

Stamps = dict[str, tuple[int, int, int]]  # Each object file's inode, size and time of change.

_OBJECT_FILE = re.compile(r"objects/([0-9a-f]{2}/[0-9a-f]{38,62}|pack/[^./][^/]*\.(pack|idx|promisor))")
_LEAST_LEASED_BYTES = 256 << 10
_SHA256 = b"[core]\nrepositoryformatversion = 1\n[extensions]\nobjectformat = sha256\n"
_CHUNK_BYTES = 1 << 20


def object_files(folder: OwnedFolder) -> Stamps:
    return {
        name: (status.st_ino, status.st_size, status.st_mtime_ns)
        for name, status in folder.walk("objects").items()
        if stat.S_ISREG(status.st_mode) and _OBJECT_FILE.fullmatch(name)
    }


class Layout(NamedTuple):
    is_bare: bool
    work_tree: str  # From the git folder. It is empty where that is the usual one.


class KeptObjects:
    def __init__(self, path: str, folder: OwnedFolder) -> None:
        self.path = path
        self._folder = folder

    def take(self, files: Stamps, leases: Leases | None = None) -> None:
        for name, (_, size_bytes, _) in files.items():
            if os.path.exists(kept := f"{self.path}/{name}"):
                continue
            os.makedirs(os.path.dirname(kept), exist_ok=True)
            if leases and size_bytes >= _LEAST_LEASED_BYTES and self._link(name, kept):
                if leases.take(kept):
                    continue
                os.unlink(kept)
            self._copy(name, kept)

    def take_index(self, name: str) -> None:
        """A link is enough, since git replaces an index whole, and it holds no commit."""
        status, kept = self._folder.status(name), f"{self.path}/{name}"
        if status and stat.S_ISREG(status.st_mode):
            os.makedirs(os.path.dirname(kept), exist_ok=True)
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(status, os.lstat(kept)):
                    return  # A new link would change the index's stamp, and so bring another check.
                os.unlink(kept)
            if not self._link(name, kept):
                self._copy(name, kept)

    def restore_index(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError), open(f"{self.path}/{name}", "rb") as kept:
            self._folder.write(name, 0o644, kept)

    def prepare(self, records: Records) -> None:
        """Make it a repository that git can open. Most boxes never need that."""
        self._make_repository(self.path, records)

    def move_damaged_aside(self, now: Stamps, before: Stamps) -> Iterator[str]:
        """An object file never changes, so one that differs from its copy is damaged. It is taken out of `now`."""
        damaged = [name for name in now if before.get(name, now[name]) != now[name] and not self._is_as_kept(name)]
        for name in damaged:
            self._folder.move_aside(name, ASIDE)
            del now[name]
        if damaged:
            yield f"moved damaged object files to {self._folder.path(ASIDE)}"

    def unreachable(self, candidates: Iterable[str], tips: Iterable[str]) -> set[str]:
        """Those of the candidates, which may be tags, that none of the tips leads to."""
        commits = {each: self._peeled(each) for each in candidates}
        lines = [*filter(None, commits.values()), *(f"^{tip}" for tip in tips)]
        listed = set(self._git("rev-list", "--ignore-missing", "--stdin", lines=lines))
        return {each for each, commit in commits.items() if commit in listed}

    def parents_of(self, commits: Iterable[str]) -> dict[str, list[str]]:
        """For those of the commits whose parents are all here."""
        found = {}
        for commit in filter(self._peeled, commits):
            header = itertools.takewhile(bool, self._git("cat-file", "commit", commit))
            parents = [line.split()[1] for line in header if line.startswith("parent ")]
            if all(map(self._peeled, parents)):
                found[commit] = parents
        return found

    def layout_under(self, config: bytes) -> Layout | None:
        """None if git refuses a repository with this config. These commands run no program that it names."""
        self._make_repository(trial := f"{self.path}/trial", {})
        with open(f"{trial}/config", "wb") as file:
            file.write(config)
        try:
            work_tree = git("config", "--file", f"{trial}/config", "--default", "", "--get", "core.worktree")
            is_bare = git("config", "--file", f"{trial}/config", "--type=bool", "--default", "no", "core.bare")
            git("rev-parse", "--git-dir", git_folder=trial, env={**NO_SETTINGS, "GIT_WORK_TREE": trial})
        except GitError:
            return None
        except FileNotFoundError:  # With no git installed, nothing can be told.
            return Layout(False, "")
        return Layout(is_bare == b"true\n", os.fsdecode(work_tree).rstrip("\n"))

    def restore(self, tips: Iterable[str], present: Stamps, records: Records) -> int:
        """Add a pack of what the tips and the index need, and the `present` files lack. Returns how many objects."""
        if "reftable/tables.list" in records:  # Its refs are not read, so any object may be needed.
            needed = self._git("cat-file", "--batch-all-objects", "--batch-check=%(objectname)")
        else:
            listing = ("rev-list", "--objects", "--missing=allow-any", "--ignore-missing", "--stdin")
            needed = self._git(*listing, lines=tips)
            for index in ("index", *glob.glob("worktrees/*/index", root_dir=self.path)):
                with contextlib.suppress(GitError):
                    env = {**NO_SETTINGS, "GIT_INDEX_FILE": f"{self.path}/{index}"}
                    needed += os.fsdecode(git(*listing, "--indexed-objects", git_folder=self.path, env=env)).split(
                        "\n"
                    )[:-1]
        shutil.rmtree(view := f"{self.path}/present", ignore_errors=True)
        self._make_repository(view, records)
        for name in present:
            os.makedirs(os.path.dirname(f"{view}/{name}"), exist_ok=True)
            os.symlink(f"{self.path}/{name}", f"{view}/{name}")
        ids = "".join(line.partition(" ")[0] + "\n" for line in needed).encode()
        answers = git("cat-file", "--batch-check", git_folder=view, given=ids).decode().splitlines()
        missing = {line.partition(" ")[0] for line in answers if line.endswith(" missing")}
        # git says that every repository has the empty tree, yet `git fsck` fails if a commit's is not stored.
        empty_tree = {line.partition(" ")[0] for line in answers if line.endswith(" tree 0")}
        if missing:
            packed = missing | empty_tree
            for checksum in self._git("pack-objects", "-q", f"{self.path}/objects/pack/pack", lines=packed):
                self._put_back(f"objects/pack/pack-{checksum}")
        return len(missing)

    def _put_back(self, pack: str) -> None:
        if any(name.endswith(".promisor") for name in os.listdir(f"{self.path}/objects/pack")):
            self._folder.write(f"{pack}.promisor", 0o444, b"")  # A partial clone may lack what this pack refers to.
        for name in (f"{pack}.pack", f"{pack}.idx"):
            with open(f"{self.path}/{name}", "rb") as file:
                self._folder.write(name, 0o444, file)

    def _peeled(self, object_id: str) -> str | None:
        answer = self._git("cat-file", "--batch-check", lines=[f"{object_id}^{{commit}}"])[0].split()
        return answer[0] if answer[1] == "commit" else None

    def _git(self, *words: str, lines: Iterable[str] = ()) -> list[str]:
        given = "".join(line + "\n" for line in lines).encode()
        return os.fsdecode(git(*words, git_folder=self.path, given=given)).split("\n")[:-1]

    def _make_repository(self, path: str, records: Records) -> None:
        contents = {name: file.content for name, file in records.items()}
        lenders = os.fsdecode(contents.get("objects/info/alternates", b"")).splitlines()
        is_sha256 = re.search(rb"(?i)objectformat\s*=\s*sha256", contents.get("config", b""))
        for name in ("refs", "objects/info", "objects/pack"):
            os.makedirs(f"{path}/{name}", exist_ok=True)
        for name, content in {
            "HEAD": b"ref: refs/heads/none\n",
            "config": _SHA256 if is_sha256 else b"",
            "shallow": contents.get("shallow", b""),
            "objects/info/alternates": os.fsencode("\n".join(map(self._folder.at("objects").path, lenders))),
        }.items():
            with open(f"{path}/{name}", "wb") as file:
                file.write(content)

    def _is_as_kept(self, name: str) -> bool:
        with (
            contextlib.suppress(FileNotFoundError),
            self._folder.open(name) as theirs,
            open(f"{self.path}/{name}", "rb") as ours,
        ):
            while chunk := ours.read(_CHUNK_BYTES):
                if theirs.read(_CHUNK_BYTES) != chunk:
                    return False
            return not theirs.read(1)
        return True

    def _link(self, name: str, kept: str) -> bool:
        try:
            self._folder.link_to(name, kept)
        except OSError:  # Most often the vault is on another file system.
            return False
        if stat.S_ISREG(os.lstat(kept).st_mode):
            return True
        os.unlink(kept)
        return False

    def _copy(self, name: str, kept: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._folder.open(name) as source:  # A gc may have just taken it.
            with open(f"{kept}.copy", "wb") as copy:
                shutil.copyfileobj(source, copy, _CHUNK_BYTES)
            os.rename(f"{kept}.copy", kept)
