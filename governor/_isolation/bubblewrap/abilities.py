"""What the installed bwrap can do, which depends on its version and on whether it is setuid."""

from __future__ import annotations

import os
import stat
from typing import NamedTuple

_OLDEST = (0, 4)  # The first with --json-status-fd.

_known: dict[tuple[int, int, int], Abilities] = {}


class Abilities(NamedTuple):
    version: str = ""
    is_setuid: bool = False

    @property
    def is_too_old(self) -> bool:
        return self._numbers() < _OLDEST

    @property
    def can_set_modes(self) -> bool:
        return self._numbers() >= (0, 5)

    @property
    def can_bound_tmpfs(self) -> bool:
        return self._numbers() >= (0, 7) and not self.is_setuid

    def _numbers(self) -> tuple[int, ...]:
        """A version that can't be read is taken for a new one: if it isn't, bwrap will refuse an option."""
        numbers = tuple(int(part) for part in self.version.split(".")[:2] if part.isdecimal())
        return numbers if len(numbers) == 2 else (1, 0)

    def why_tmpfs_is_unbounded(self) -> str:
        cause = "a setuid bubblewrap" if self.is_setuid else f"bubblewrap {self.version}"
        return (
            f"tmp_bytes is not enforced, since {cause} can't give a private /tmp a size. Files there "
            "still count towards memory_bytes. Install bubblewrap 0.7 or newer, not setuid, first on PATH."
        )


def abilities_of(bwrap: str) -> Abilities:
    """Asked once for each process and file."""
    status = os.stat(bwrap)
    key = (status.st_dev, status.st_ino, status.st_ctime_ns)
    if key not in _known:
        is_setuid = bool(status.st_mode & stat.S_ISUID) and status.st_uid != os.getuid()
        _known[key] = Abilities(_version_of(bwrap), is_setuid)
    return _known[key]


def _version_of(bwrap: str) -> str:
    ours, theirs = os.pipe()
    with open(ours, "rb") as answer:
        try:
            actions = [(os.POSIX_SPAWN_DUP2, theirs, 1), (os.POSIX_SPAWN_DUP2, theirs, 2)]
            pid = os.posix_spawn(bwrap, [bwrap, "--version"], {}, file_actions=actions)
        except OSError:
            return ""
        finally:
            os.close(theirs)
        line = answer.readline(200).decode(errors="replace")
    try:
        os.waitpid(pid, 0)
    except ChildProcessError:  # The caller ignores SIGCHLD.
        pass
    return line.strip().removeprefix("bubblewrap ")
