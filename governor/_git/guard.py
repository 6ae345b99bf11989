"""A box's guard: its vault, and the check of all its repositories.

The guard's whole state is a file in the vault, since checks run in forks, and a sweep makes the last one if the keeper
dies. The vault's place follows from the box's id.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import shutil
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from governor._files.owned import File, OwnedFolder, folder_at
from governor._git import nested, records
from governor._git.layout import is_git_folder, linked_worktree
from governor._git.leases import Leases
from governor._git.repository import GuardedRepository
from governor._policy.binds import holds
from governor._text.names import printable
from governor.errors import SandboxNotAvailable

Stamp = tuple[int, int, int] | None

_PARENTS = ("/var/tmp", "/tmp")
_TICK_NS = 10_000_000  # A file's times can lag the clock by this much.
_UNSURE = (0, 0, 0)
_MOST_SENTENCES = 8


@dataclass
class GitGuard:
    vault: str
    roots: list[str]
    inodes: dict[str, int]  # Of each root. An agent can't remove or replace a root, so the user did if it differs.
    since_ns: int
    repositories: list[GuardedRepository] = field(default_factory=list)
    pointers: dict[OwnedFolder, File] = field(default_factory=dict)  # The `.git` files of worktrees and submodules.
    has_failed: bool = False
    stores_made: int = 0

    def stamps(self) -> dict[str, Stamp]:
        """While each of these paths keeps its stamp, there is nothing to check."""
        paths = [pointer.path() for pointer in self.pointers]
        for root in self.roots:
            if not self._knows_path(root) and not self._knows_path(f"{root}/.git"):
                paths += [f"{root}/.git", f"{root}/HEAD"]  # A repository may be started there.
        for repository in self.repositories:
            try:
                paths += repository.watched()
            except OSError:
                return {repository.folder.path(): _UNSURE}
        recent_ns = time.time_ns() - _TICK_NS
        found = {path: stamp_of(path) for path in paths}
        # A second change within the same tick would leave the stamp as it is.
        return {path: _UNSURE if stamp and stamp[2] > recent_ns else stamp for path, stamp in found.items()}

    def check(self, is_users_work: bool, is_last: bool) -> tuple[str, ...]:
        """`is_users_work` says that no process of the box has lived since the last check."""
        sentences, self.has_failed = [], False
        jobs = [(pointer, self._mend_pointer(pointer, is_users_work)) for pointer in self.pointers]
        jobs += [(each.folder, self._mend(each, is_users_work)) for each in self.repositories]
        if is_last:
            found = filter(None, (nested.repository_of(path, self.roots) for path in nested.git_folders(self.roots)))
            jobs += [(folder, self._disarm_unknown(folder)) for folder in dict.fromkeys(found)]
        else:
            jobs += [(folder, self._adopt(folder, is_users_work)) for folder in self.tops()]
        for folder, job in jobs:
            try:
                if (stamp_of(folder.root) or _UNSURE)[0] == self.inodes[folder.root]:
                    for done in job:
                        sentences.append(f"protect_git {done}.")
            except OSError as error:
                has_copy = any(folder == each.folder for each in self.repositories)
                self.has_failed |= has_copy
                copy = f" Its objects are kept in {self.vault}." * has_copy
                sentences.insert(0, f"protect_git could not check {folder.path()}: {error}.{copy}")
        with contextlib.suppress(OSError):  # The next check then starts from the earlier state.
            self.save()
        sentences = list(dict.fromkeys(map(printable, sentences)))
        more = len(sentences) - _MOST_SENTENCES
        return (*sentences[:_MOST_SENTENCES], *[f"protect_git did {more} more such things."] * (more > 0))

    def save(self) -> None:
        with open(f"{self.vault}/state.new", "wb") as file:
            pickle.dump(self, file)
        os.rename(f"{self.vault}/state.new", f"{self.vault}/state")

    def close(self) -> None:
        """After a check that failed, the vault may hold the only copy of a commit, and so it stays."""
        if not self.has_failed:
            shutil.rmtree(self.vault, ignore_errors=True)

    def tops(self) -> list[OwnedFolder]:
        """Where each root would have its repository: in itself if that is bare, and otherwise in its `.git`."""
        paths = (path for root in self.roots for path in (root, os.path.realpath(f"{root}/.git")))
        return [folder for path in paths if (folder := folder_at(path, self.roots))]

    def add_top(self, folder: OwnedFolder, leases: Leases | None = None, is_users: bool = True) -> None:
        """Guard the repository or the `.git` file that is there, if there is one."""
        if is_git_folder(folder.path()):
            for each in (folder, *records.submodules(folder)):
                self._add(each, leases, is_users)
        elif os.path.isfile(folder.path()):
            file = folder.read("")
            if file and file.content.startswith(b"gitdir:"):
                self.pointers.setdefault(folder, file)

    def _add(self, folder: OwnedFolder, leases: Leases | None = None, is_users: bool = True) -> None:
        if not self._knows(folder):
            self.stores_made += 1
            repository = GuardedRepository(
                folder, f"{self.vault}/store-{self.stores_made}", self.roots, is_users=is_users
            )
            repository.accept(leases)
            self.repositories.append(repository)

    def _knows(self, folder: OwnedFolder) -> bool:
        return self._knows_path(folder.path())

    def _knows_path(self, path: str) -> bool:
        return any(path == each.folder.path() for each in self.repositories)

    def _adopt(self, folder: OwnedFolder, is_users_work: bool) -> Iterator[str]:
        """Even a repository that the agent started is guarded, since the user may have committed in it."""
        if self._knows(folder):
            return
        if not is_users_work and is_git_folder(folder.path()):
            yield from self._disarm_unknown(folder)
        self.add_top(folder, is_users=is_users_work)

    def _mend(self, repository: GuardedRepository, is_users_work: bool) -> Iterator[str]:
        may_be_removed = is_users_work or not (repository.is_users or repository.objects)
        if may_be_removed and not repository.folder.status("HEAD"):
            self.repositories.remove(repository)
            return
        if is_users_work:
            repository.accept()
        else:
            yield from repository.mend()
        for submodule in records.submodules(repository.folder):
            if not is_users_work:
                yield from self._disarm_unknown(submodule)
            self._add(submodule)

    def _disarm_unknown(self, folder: OwnedFolder) -> Iterator[str]:
        if not self._knows(folder):
            for each in (folder, *records.submodules(folder)):
                yield from nested.disarm(each, self.roots, self.since_ns, f"{self.vault}/draft")

    def _mend_pointer(self, pointer: OwnedFolder, is_users_work: bool) -> Iterator[str]:
        now, before = pointer.read(""), self.pointers[pointer]
        if is_users_work and now and stat.S_ISREG(now.mode):
            self.pointers[pointer] = now
        elif is_users_work:
            del self.pointers[pointer]
        elif not now or now.content != before.content:
            aside = f", and moved what was there to {pointer.move_aside('')}" if now else ""
            pointer.write("", *before)
            yield f"restored {pointer.path()}{aside}"


def open_guard(box_id: str, writable_binds: tuple[str, ...], leases: Leases) -> GitGuard | None:
    """None if no folder of the host's is writable."""
    binds = [path for path in map(os.path.realpath, writable_binds) if os.path.isdir(path)]
    binds = [path for path in binds if not holds("/dev", path) or holds("/dev/shm", path)]
    if not binds:
        return None
    commons = [worktree[0] for worktree in map(linked_worktree, binds) if worktree]
    roots = list(dict.fromkeys([*binds, *commons]))
    # The vault is best out of the binds, and on the repository's file system, where packs need not be copied.
    device = os.stat([*commons, *binds][0]).st_dev
    parents = [os.path.realpath(path) for path in _PARENTS if os.access(path, os.W_OK)] or [_PARENTS[0]]
    parent = min(parents, key=lambda path: (bool(folder_at(path, roots)), os.stat(path).st_dev != device))
    guard = GitGuard(_vault_in(parent, box_id), roots, {root: os.stat(root).st_ino for root in roots}, time.time_ns())
    try:
        os.mkdir(guard.vault, 0o700)
        for folder in guard.tops():
            guard.add_top(folder, leases)
        guard.save()
    except OSError as error:
        guard.close()
        raise SandboxNotAvailable(
            f"protect_git could not keep a copy of the repository in {parent}: {error}. "
            "Mend that, or set protect_git=False (--no-protect-git)."
        ) from None
    return guard


def load(vault: str) -> GitGuard:
    with open(f"{vault}/state", "rb") as file:
        guard: GitGuard = _StateReader(file).load()
    return guard


class _StateReader(pickle.Unpickler):
    """It builds only the guard's own records, since a policy that binds `/` leaves the vault in the agent's reach."""

    def find_class(self, module: str, name: str) -> type:
        for kind in (GitGuard, GuardedRepository, OwnedFolder, File):
            if (module, name) == (kind.__module__, kind.__name__):
                return kind
        raise OSError(f"The guard's state names {module}.{name}")


def finish_for(box_id: str) -> None:
    """For a box whose keeper has died, and whose processes are gone: make the last check, and remove the vault."""
    for vault in {_vault_in(os.path.realpath(parent), box_id) for parent in _PARENTS if box_id.isalnum()}:
        with contextlib.suppress(OSError):
            status = os.lstat(vault)
            if (status.st_uid, status.st_mode & ~stat.S_ISGID) != (os.geteuid(), stat.S_IFDIR | 0o700):
                continue  # Anyone can make a folder of that name.
            if not os.path.exists(f"{vault}/state"):  # No command ever ran.
                shutil.rmtree(vault)
                continue
            guard = load(vault)
            guard.check(is_users_work=False, is_last=True)
            guard.close()


def stamp_of(path: str) -> Stamp:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns


def _vault_in(parent: str, box_id: str) -> str:
    return f"{parent}/governor-git-{box_id}"
