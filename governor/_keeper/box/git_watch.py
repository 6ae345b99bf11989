"""A box's part in `protect_git`: it has the guard check the repositories as each command starts and ends."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial

from governor import errors
from governor._git.leases import Leases, replace_with_copies
from governor._linux.aside import aside
from governor._linux.waiting import Steps, until
from governor._protocol.specs import BoxSpec, Furnishing


class GitWatch:
    def __init__(self, spec: BoxSpec, is_busy: Callable[[], bool]) -> None:
        """Called before any command runs. It may block. `is_busy` says whether a command has a process."""
        self._is_busy = is_busy
        self._leases = Leases()
        self._is_checking = False
        self._is_copying = False
        self._has_been_quiet = False  # No process of the box has lived since the last check began.
        self._starts = 0
        self._unsaid: tuple[str, ...] = ()
        self._guard = None
        try:
            writable = (*spec.policy.bind_rw, *Furnishing.of(spec.furnishing).bind_rw)
            if spec.policy.protect_git and writable:
                from governor._git import guard  # It is slow to import, and many keepers never need it.

                self._guard = guard.open_guard(spec.id, writable, self._leases)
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
        starts = self._starts
        was_busy = is_last or self._is_busy()
        sentences = yield from self._check(is_last)
        self._has_been_quiet = not was_busy and starts == self._starts and not self._guard.has_failed
        return sentences

    def save_leased(self) -> Steps[None]:
        """After SIGIO: copy each pack that somebody is about to write to, and let them go on."""
        while not self._is_copying:
            links = self._leases.broken()
            if not links:
                return
            self._is_copying = True
            with contextlib.suppress(*errors.EXPECTED):
                yield from aside(partial(replace_with_copies, links))
            self._leases.release(links)
            self._is_copying = False

    def close(self) -> None:
        self._leases.release(self._leases.held())
        if self._guard:
            self._guard.close()

    def _check(self, is_last: bool) -> Steps[tuple[str, ...]]:
        if not self._guard:
            return ()
        from governor._git import guard

        yield from until(lambda: not self._is_checking)
        sentences = self._unsaid
        self._unsaid = ()
        if not is_last and all(guard.stamp_of(path) == stamp for path, stamp in self._stamps.items()):
            return sentences
        vault = self._guard.vault
        is_users_work = self._has_been_quiet

        def work() -> tuple[dict[str, guard.Stamp], tuple[str, ...], bool]:
            current = guard.load(vault)
            stamps = current.stamps()  # They come first, so that a change during the check brings another.
            done = current.check(is_users_work, is_last)
            stamps = {} if is_last else current.stamps() | stamps
            return stamps, done, current.has_failed

        self._is_checking = True
        try:
            self._stamps, done, self._guard.has_failed = yield from aside(work)
        except errors.EXPECTED as error:
            self._guard.has_failed = True
            done = (f"protect_git could not check the repositories: {error} Their objects are kept in {vault}.",)
        finally:
            self._is_checking = False
        if self._guard.has_failed:
            self._stamps = {vault: None}  # The next command's check tries again.
        return (*sentences, *done)
