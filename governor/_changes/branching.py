"""An agent's work as one commit to put a branch on: its own commits, and one more for what it left uncommitted.

The base may hold uncommitted work of the user's. That is merged out of the last commit.
"""

from __future__ import annotations

import os
import subprocess
from contextlib import ExitStack

from governor._changes.applying import indented, left_out_sentences
from governor._changes.bound_folder import BoundFolder
from governor._changes.comparing import worth_listing
from governor._changes.merging import merge_text
from governor._changes.repositories import Repository
from governor._changes.scratch_git import LARGEST_TEXT_BYTES, is_blob, paths_in, quoted_path, running_git
from governor._changes.users_git import UsersGit, users_settings
from governor._files.trees import is_at_or_below, with_ancestors
from governor._git.program import GitError
from governor._store.stack import Stack, Version
from governor._text.names import listed_briefly, printable
from governor.errors import ApplyConflict, SandboxNotAvailable

Blob = tuple[str, str]  # A mode and an id.

_SUBMODULE = "160000"
_NOBODY = {"NAME": "Governor", "EMAIL": "governor@localhost"}


class _Inseparable(Exception):
    pass


class WorkCommit:
    """`tip` is None if the work has nothing that the user's history lacks."""

    def __init__(self, bound: BoundFolder, repository: Repository, users: UsersGit, work_id: str) -> None:
        self.notes: list[str] = []
        self.mirror = bound.mirror_of(repository)
        self._bound = bound
        self._users = users
        known = self.mirror.commits_at(filter(None, (repository.base.head, repository.agents.head)))
        self._start = known.get(repository.base.head or "")
        self._head = known.get(repository.agents.head or "") if repository.agents.exists else self._start
        if repository.agents.head and not (self._head and self.mirror.is_whole([self._head])):
            raise SandboxNotAvailable(
                "The sandbox lacks some objects of its commits, so they can't be a branch. `apply` takes its files."
            )
        uncommitted = self._uncommitted()
        self.tip = self._commit(uncommitted, work_id) if uncommitted else self._head
        if self.tip and not self.mirror.commits_between(self.mirror.old_commits, [self.tip]):
            self.tip = None

    def _uncommitted(self) -> dict[str, Blob | None]:
        """What the last commit has to change, by path."""
        work = self._bound.work
        started = self._files_in(self._start)
        committed = self._files_in(self._head)
        paths = self._paths_to_look_at(started, committed)
        before, after = self._blobs_of(work.base, work.files, paths)
        wanted = {}
        inseparable = []
        for path in paths:
            try:
                blob = self._agents_own(started.get(path), committed.get(path), before.get(path), after.get(path))
            except _Inseparable:
                inseparable.append(os.path.join(self._bound.path, path))
                continue
            if blob != committed.get(path):
                wanted[path] = blob
        if inseparable:
            raise ApplyConflict(
                inseparable,
                f"No branch was made, because the agent's changes to {listed_briefly(inseparable)} rest on work that "
                "you had not committed, and a branch leaves that out. `apply` merges them into your files instead.",
            )
        return wanted

    def _paths_to_look_at(self, started: dict[str, Blob], committed: dict[str, Blob]) -> list[str]:
        bound = self._bound
        work = self._bound.work
        differences = bound.real_changes(work.since_base)
        ignored = bound.ignored_among(differences)
        left_out = [each for each in worth_listing(differences) if each.path in ignored]
        self.notes += left_out_sentences(bound, left_out, can_be_taken=False)
        paths = {each.path for each in differences if each.path not in ignored}
        # An agent that has reset its branch has changed no file, and yet has uncommitted changes.
        paths.update(path for path in started.keys() | committed.keys() if started.get(path) != committed.get(path))
        inner = {path for path, blob in committed.items() if blob[0] == _SUBMODULE}
        folders = sorted(with_ancestors(paths) - {""})
        inner.update(folder for folder in folders if work.files.find(f"{folder}/.git"))
        touched = inner & with_ancestors(paths)
        if touched:
            heading = "Left out, because each is a repository of its own (apply takes its files and its commits):"
            self.notes.append(indented(heading, sorted(map(printable, touched))))
        unseen = inner | work.skipped | self.mirror.sparse_paths
        return sorted(path for path in paths if not is_at_or_below(path, unseen))

    def _blobs_of(self, base: Stack, files: Stack, paths: list[str]) -> list[dict[str, Blob]]:
        """Each path as a commit would have it, in the base and in the sandbox."""
        sides: list[dict[str, Version]] = []
        for stack in (base, files):
            found = {path: stack.find(path) for path in paths}
            sides.append({path: version for path, version in found.items() if version and is_blob(version)})
        if not any(sides):
            return [{}, {}]
        converted = self._users.converted(self._bound.path, sides, self.mirror)
        commits = self.mirror.commits_of(sides[0] | converted[0], sides[1] | converted[1])
        return [self._files_in(commit) for commit in commits]

    def _files_in(self, commit: str | None) -> dict[str, Blob]:
        files = {}
        for line in paths_in(self.mirror.git("ls-tree", "-r", "-z", commit)) if commit else ():
            details, _, path = line.partition("\t")
            mode, _, blob = details.split(" ")
            files[path] = (mode, blob)
        return files

    def _agents_own(
        self, started: Blob | None, committed: Blob | None, before: Blob | None, after: Blob | None
    ) -> Blob | None:
        """One path without the user's uncommitted work, which is how `before` differs from `started`."""
        if before == started or after == committed:
            return after
        if after == before:
            return committed
        if before is None or after is None:
            return after
        try:
            with_users = self._merged(started, committed, before)
        except _Inseparable:  # The agent has committed its own version of the user's very lines.
            return after
        return self._merged(with_users, committed, after)

    def _merged(self, ancestor: Blob | None, one: Blob | None, other: Blob | None) -> Blob | None:
        if other in (ancestor, one):
            return one
        if one == ancestor:
            return other
        if not (ancestor and one and other) or any(blob[0][:3] != "100" for blob in (ancestor, one, other)):
            raise _Inseparable
        with ExitStack() as closer:
            *sides, output = (closer.enter_context(open(self._bound.scratch.new_path(), "w+b")) for _ in range(4))
            for file, blob in zip(sides, (one, ancestor, other), strict=True):
                if int(self.mirror.git("cat-file", "-s", blob[1])) > LARGEST_TEXT_BYTES:
                    raise _Inseparable
                file.write(self.mirror.git("cat-file", "blob", blob[1]))
                file.flush()
            if not merge_text(sides, output):
                raise _Inseparable
            blob_id = self.mirror.git("hash-object", "-w", "--no-filters", output.name).decode().strip()
        return (other[0] if one[0] == ancestor[0] else one[0], blob_id)

    def _commit(self, changes: dict[str, Blob | None], work_id: str) -> str:
        ref = self.mirror.new_ref()
        message = f"Uncommitted changes of the agent in {work_id}\n".encode()
        lines = [b"commit %s" % ref.encode(), b"author " + self._identity("AUTHOR")]
        lines += [b"committer " + self._identity("COMMITTER"), b"data %d" % len(message), message]
        if self._head:
            lines.append(b"from " + self._head.encode())
        lines += [b"D " + quoted_path(path) for path, blob in changes.items() if not blob]
        lines += [f"M {blob[0]} {blob[1]} ".encode() + quoted_path(path) for path, blob in changes.items() if blob]
        with running_git(("fast-import", "--quiet"), self.mirror.path, subprocess.PIPE, subprocess.DEVNULL) as importer:
            importer.communicate(b"\n".join(lines) + b"\n")
        return self.mirror.git("rev-parse", ref).decode().strip()

    def _identity(self, role: str) -> bytes:
        try:
            return self._users.git("var", f"GIT_{role}_IDENT", env=users_settings()).strip()
        except GitError:
            nobody = {f"GIT_{role}_{part}": value for part, value in _NOBODY.items()}
            return self._users.git("var", f"GIT_{role}_IDENT", env=users_settings() | nobody).strip()
