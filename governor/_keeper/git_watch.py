"""A box's part in `protect_git`: it has the guard check the repositories as each command starts and ends."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable

from governor import errors
from governor._git import guard, hints
from governor._git.leases import Leases, replace_with_copies
from governor._isolation.base import Isolation
from governor._kernel.aside import aside
from governor._kernel.tree import Tree, note_reaped_writes
from governor._kernel.waiting import Steps, until


class GitWatch:
    def __init__(self, isolation: Isolation, tree: Tree, is_busy: Callable[[], bool]) -> None:
        """Called before any command runs. It may block. `is_busy` says whether a command has a process."""
        self._spec = spec = isolation.spec
        self._tree = tree
        self._is_busy = is_busy
        self._leases = Leases()
        self._is_checking = self._is_copying = False
        self._has_been_quiet = False  # No process of the box has lived since the last check began.
        self._starts = 0
        self._unsaid: tuple[str, ...] = ()
        self._guard = None
        try:
            if spec.policy.protect_git:
                self._guard = guard.open_guard(spec.id, spec.policy.bind_rw, self._leases)
        except BaseException:
            self.close()
            raise
        self._stamps = self._guard.stamps() if self._guard else {}
        self._has_been_quiet = spec.is_lasting

    def before_command(self) -> Steps[None]:
        """Keep what the user has committed meanwhile, before the command can delete it."""
        self._starts += 1
        self._unsaid = yield from self._check(is_last=False)
        self._starts += 1
        self._has_been_quiet = False

    def check(self, is_last: bool) -> Steps[tuple[str, ...]]:
        """Sentences that say what the guard did. `is_last` says that no process of the box is left."""
        if not self._guard:
            return ()
        starts, was_busy = self._starts, is_last or self._is_busy()
        sentences = yield from self._check(is_last)
        self._has_been_quiet = not was_busy and starts == self._starts and not self._guard.has_failed
        return sentences

    def save_leased(self) -> Steps[None]:
        """After SIGIO: copy each pack that somebody is about to write to, and let them go on."""
        while not self._is_copying and (links := self._leases.broken()):
            self._is_copying = True
            with contextlib.suppress(*errors.EXPECTED):
                yield from aside(lambda: replace_with_copies(links), self._tree)
            self._leases.release(links)
            self._is_copying = False

    def may_explain(self, argv: list[bytes], shown_as: str | None) -> bool:
        """Whether to ask for the output of a command that succeeded, which takes time."""
        return bool(self._guard) and ("git" in (shown_as or "") or any(b"git" in word for word in argv))

    def explain(self, output_tail: bytes, folder: str, has_failed: bool) -> list[str]:
        policy = self._spec.policy
        if not policy.protect_git:
            return []
        found = hints.unsaved_settings(output_tail)
        if has_failed and not found:
            for path, place in policy.bind_at:
                if (folder + "/").startswith(place.rstrip("/") + "/"):
                    folder = path + folder[len(place.rstrip("/")) :]
                    break
            binds = [os.path.realpath(path) for path in (*policy.bind_ro, *policy.bind_rw)]
            found = hints.out_of_view(output_tail, os.path.realpath(folder), binds)
        return found

    def close(self) -> None:
        self._leases.release(self._leases.held())
        if self._guard:
            self._guard.close()
            note_reaped_writes()  # What the checks wrote is not the next box's.

    def _check(self, is_last: bool) -> Steps[tuple[str, ...]]:
        if not self._guard:
            return ()
        yield from until(lambda: not self._is_checking)
        sentences, self._unsaid = self._unsaid, ()
        if not is_last and all(guard.stamp_of(path) == stamp for path, stamp in self._stamps.items()):
            return sentences
        vault, is_users_work = self._guard.vault, self._has_been_quiet

        def work() -> tuple[dict[str, guard.Stamp], tuple[str, ...], bool]:
            current = guard.load(vault)
            stamps = current.stamps()  # They come first, so that a change during the check brings another.
            done = current.check(is_users_work, is_last)
            stamps = {} if is_last else current.stamps() | stamps
            return stamps, done, current.has_failed

        self._is_checking = True
        try:
            self._stamps, done, self._guard.has_failed = yield from aside(work, self._tree)
        except errors.EXPECTED as error:
            self._guard.has_failed = True
            done = (f"protect_git could not check the repositories: {error} Their objects are kept in {vault}.",)
        finally:
            self._is_checking = False
        if self._guard.has_failed:
            self._stamps = {vault: None}  # The next command's check tries again.
        return (*sentences, *done)
