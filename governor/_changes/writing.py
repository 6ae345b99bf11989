"""Writing a merge's steps to the user's folder.

All that needs room or rights is done first, on drafts that lie beside their places. If that fails, the drafts are
removed and nothing has changed. Then each draft is renamed into place, so every file is whole at every moment.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import sys
import time
from collections.abc import Iterable, Mapping

from governor._changes.merging import Step
from governor._changes.room import is_full_disk, no_room, require_room
from governor._files import attributes
from governor._files.content import ContentCopier
from governor._files.trees import Entry, Tree, give_owner, joined, split
from governor._store import cancelling
from governor._store.stack import Version, is_file, is_folder
from governor._text.names import printable
from governor.errors import ApplyConflict, SandboxNotAvailable


def new_draft_prefix() -> str:
    """The start of the names of one apply's drafts. It is random, so that no real file is taken for one."""
    return f".governor-draft-{os.urandom(6).hex()}-"


def remove_drafts(host: Tree, paths: Iterable[str], prefix: str) -> None:
    """Clear away what a writer of those paths has left, as when it was killed."""
    for folder in {split(path)[0] for path in paths}:
        for name in host.names(folder):
            if name.startswith(prefix):
                host.remove(joined(folder, name))


class Writer:
    """`steps` are sorted by path. With `restores`, a file that is added again gets its old owner and ACL."""

    def __init__(self, host: Tree, steps: list[Step], draft_prefix: str, restores: bool = False) -> None:
        self._host = host
        self._steps = steps
        self._draft_prefix = draft_prefix
        self._restores = restores
        self._content = ContentCopier()
        # Where each result is until it is renamed. What is in a new folder lies in that folder's draft.
        self._drafts: dict[str, str] = {}
        self._writable: set[str] = set()

    def check_room(self) -> None:
        results = [step.result.entry for step in self._steps if step.result]
        if results:
            require_room(self._host.root, sum(entry.allocated for entry in results), len(results))

    def stage(self) -> None:
        step = None
        try:
            for number, step in enumerate(self._steps):
                cancelling.check()
                self._stage(step, f"{self._draft_prefix}{number}")
            for step in reversed(self._steps):
                if step.result and step.path in self._drafts and step.result.entry.is_folder:
                    self._host.set_folder(self._drafts[step.path], self._owned(step, step.result), with_time=False)
            for step in self._steps:
                self._check_unchanged(step, is_under_way=False)
            self._set_times()
        except BaseException as error:
            self.drop_drafts()
            if is_full_disk(error):
                raise no_room(self._host.root) from None
            if isinstance(error, OSError) and step:
                raise SandboxNotAvailable(
                    f"Nothing was written, because {printable(self._host.root)}/{printable(step.path)} can't be "
                    f"written with its owner and attributes ({error.strerror}). Mend that, or name the other paths."
                ) from None
            raise

    def drop_drafts(self) -> None:
        remove_drafts(self._host, (step.path for step in self._steps), self._draft_prefix)

    def commit(self) -> None:
        """Additions go first, since only they can still need room, and they can be taken back."""
        placed = [step for step in self._steps if step.path in self._drafts and split(step.path)[0] not in self._drafts]
        added: list[Step] = []
        try:
            for step in placed:
                if not step.users:
                    self._place(step)
                    added.append(step)
        except OSError as error:
            for step in added:
                self._host.remove(step.path)
            self.drop_drafts()
            if is_full_disk(error):
                raise no_room(self._host.root) from None
            raise
        except BaseException:
            self.drop_drafts()
            raise
        try:
            to_place = {step.path for step in placed}
            for step in reversed(self._steps):
                if step.users:
                    self._replace(step, step.users, step.path in to_place)
        except BaseException:
            self.drop_drafts()
            raise

    def _stage(self, step: Step, draft_name: str) -> None:
        folder, name = split(step.path)
        if folder not in self._drafts and folder not in self._writable:
            self._check_writable(folder)
            self._writable.add(folder)
        if not step.result or (is_folder(step.result) and is_folder(step.users)):
            return
        draft = joined(self._drafts[folder], name) if folder in self._drafts else joined(folder, draft_name)
        self._drafts[step.path] = draft
        result = step.result
        if result.entry.is_file:
            self._stage_file(step, result, draft)
            return
        owned = self._owned(step, result)
        target = result.tree.target(result.path) if result.entry.is_link else ""
        old_attributes = result.tree.attributes(result.path) if self._restores and result.entry.is_folder else {}
        fd, name = self._host.locate(draft, to_write=True)
        if result.entry.is_folder:
            os.mkdir(name, 0o700, dir_fd=fd)
            attributes.write(f"/proc/self/fd/{fd}/{name}", old_attributes)
        elif result.entry.is_link:
            os.symlink(target, name, dir_fd=fd)
        else:
            os.mkfifo(name, dir_fd=fd)
            os.chmod(name, result.mode, dir_fd=fd)
        give_owner(name, owned, fd)

    def _stage_file(self, step: Step, result: Version, draft: str) -> None:
        owned = self._owned(step, result)
        source_fd, status = result.tree.open_listed(result.path)
        try:
            folder_fd, name = self._host.locate(draft, to_write=True)
            fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder_fd)
            try:
                self._content.copy(source_fd, status, fd)
                if step.users and is_file(step.users):
                    _make_like(fd, owned, self._users_attributes(step.path))
                else:
                    give_owner(name, owned, folder_fd)
                    if self._restores:
                        attributes.write(fd, attributes.read(source_fd))
                os.fchmod(fd, result.mode)
            finally:
                os.close(fd)
        finally:
            os.close(source_fd)

    def _owned(self, step: Step, result: Version) -> Entry:
        """The result's entry, with the owner that it is to have: that of what it replaces, or else its folder's."""
        if self._restores and not step.users:
            return result.entry
        folder = split(step.path)[0]
        like = step.users.entry if step.users else self._host.entry(self._drafts.get(folder, folder))
        assert like
        return result.entry._replace(uid=like.uid, gid=like.gid)

    def _users_attributes(self, path: str) -> dict[str, bytes]:
        fd, name = self._host.locate(path)
        return _all_attributes(f"/proc/self/fd/{fd}/{name}")

    def _check_writable(self, folder: str) -> None:
        fd = self._host.folder(folder, to_write=True)
        if not os.access(".", os.W_OK | os.X_OK, dir_fd=fd, effective_ids=True):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    def _set_times(self) -> None:
        """Files get the time of now, in the order in which the sandbox wrote them, so that `make` is right afterwards.

        A merged file is newer than all that the agent built from its own version.
        """
        ages = {
            step.path: (step.is_merged, step.result.entry.mtime_ns)
            for step in self._steps
            if step.result and not step.result.entry.is_folder
        }
        ranks = {age: rank for rank, age in enumerate(sorted(set(ages.values())))}
        now_ns = time.time_ns()
        for path, age in ages.items():
            fd, name = self._host.locate(self._drafts[path])
            time_ns = now_ns + ranks[age]
            os.utime(name, ns=(time_ns, time_ns), dir_fd=fd, follow_symlinks=False)

    def _replace(self, step: Step, users: Version, has_draft: bool) -> None:
        if step.result and not has_draft:
            self._host.set_folder(step.path, self._owned(step, step.result), with_time=False)
            return
        if not step.result or users.entry.is_folder or step.result.entry.is_folder:
            self._check_unchanged(step, is_under_way=True)
            try:
                self._host.remove_one(step.path, users.entry.is_folder)
            except OSError as error:
                if step.result or error.errno not in (errno.ENOTEMPTY, errno.EBUSY, errno.ENOENT):
                    raise
            step = step._replace(users=None)
        if step.result:
            self._place(step)

    def _place(self, step: Step) -> None:
        self._check_unchanged(step, is_under_way=True)
        self._host.rename(self._drafts[step.path], split(step.path)[1])

    def _check_unchanged(self, step: Step, is_under_way: bool) -> None:
        """The user may have saved the file since it was merged.

        Replacing another name of it moves only its ctime, and so does lifting its mode in order to read it.
        """
        now = self._host.entry(step.path)
        was = step.users.entry if step.users else None
        if now and was:
            compared = 4 if was.links == 1 and was.mode & stat.S_IRUSR else 3
            is_unchanged = now.is_folder if was.is_folder else now.stamp[:compared] == was.stamp[:compared]
        else:
            is_unchanged = now is was
        if not is_unchanged:
            path = f"{self._host.root}/{step.path}"
            rest = "Try again for the rest." if is_under_way else "Nothing was written. Try again."
            raise ApplyConflict([path], f"{printable(path)} was changed on the host just then. {rest}")


def _all_attributes(file: int | str) -> dict[str, bytes]:
    """Capabilities are left out, since a write to the file would clear them too."""
    if sys.platform == "linux":
        with contextlib.suppress(FileNotFoundError):
            try:
                names = os.listxattr(file)
            except OSError as error:
                if error.errno != errno.EOPNOTSUPP:
                    raise
                return {}
            return {name: os.getxattr(file, name) for name in names if name != attributes.CAPABILITIES}
    return {}


def _make_like(fd: int, owner: Entry, wanted: Mapping[str, bytes]) -> None:
    """Give a draft the owner and the attributes of the file that it replaces, or raise."""
    status = os.fstat(fd)
    if (status.st_uid, status.st_gid) != (owner.uid, owner.gid):
        os.fchown(fd, owner.uid, owner.gid)
    inherited = _all_attributes(fd)
    if sys.platform == "linux":
        for name in filter(attributes.is_kept, inherited.keys() - wanted.keys()):
            os.removexattr(fd, name)
        for name in sorted(wanted, reverse=True):  # An ACL may take away the right to set the others.
            if inherited.get(name) != wanted[name]:
                os.setxattr(fd, name, wanted[name])
