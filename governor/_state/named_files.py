"""Opening a file that the user named, at a path where an agent may have put a link.

Governor has more rights than the agent. So it follows a link in a writable bind only to a place that the agent could
have written by itself.
"""

from __future__ import annotations

import errno
import os
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Protocol

from governor._files.cursor import Cursor
from governor._policy.binds import holds
from governor._text.names import printable
from governor.errors import SandboxPolicyError

_MOST_LINKS = 40


class Grants(Protocol):
    """The fields of a policy that decide what an agent can write."""

    @property
    def bind_rw(self) -> Iterable[str]: ...

    @property
    def bind_ro(self) -> Iterable[str]: ...

    @property
    def hide(self) -> Iterable[str]: ...


def destination_of(path: str, grants: Grants) -> str | None:
    """Return the path with its links resolved, or None if no part of it is in a writable bind.

    Raises SandboxPolicyError if a link in such a bind leads to a place that the agent can't write.
    """
    binds = [os.path.realpath(bind) for bind in grants.bind_rw]
    if sys.platform == "win32" or not binds or "/" in binds:
        return None
    destination, is_exposed, agents_link, links = "/", False, None, 0
    names = (path if os.path.isabs(path) else os.path.join(os.getcwd(), path)).split("/")
    while names:
        is_in_bind = any(holds(bind, destination) for bind in binds)
        is_exposed |= is_in_bind
        step = os.path.normpath(os.path.join(destination, names.pop(0)))
        try:
            target = os.readlink(step)
        except OSError:
            destination = step
            continue
        if (links := links + 1) > _MOST_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
        agents_link = agents_link or (step if is_in_bind else None)
        names[:0] = target.split("/")
        destination = "/" if os.path.isabs(target) else destination
    if agents_link and not _agent_can_write(destination, binds, grants):
        raise SandboxPolicyError(
            f"{printable(agents_link)} is a link in a writable bind, so an agent may have made it, and it leads to "
            f"{printable(destination)}, which the agent can't write. Remove the link, or name that file itself."
        )
    # A path such as /dev/stdout may end at a pipe, which has no place of its own.
    return destination if is_exposed and not destination.startswith("/proc/") else None


def open_named(path: str, flags: int, grants: Grants) -> int:
    """Like `os.open`, for use as the `opener` of a file."""
    destination = destination_of(path, grants)
    return os.open(path, flags, 0o666) if destination is None else open_destination(destination, flags)


def open_destination(destination: str, flags: int, mode: int = 0o666, *, replaces: bool = False) -> int:
    """Open a result of `destination_of`, and fail if a part of it has become a link since.

    With `replaces`, a link or a pipe that stands where the file should be is removed first.
    """
    if sys.platform == "win32":
        return os.open(destination, flags, mode)
    else:  # noqa: RET505 - mypy skips a platform's code only by its branch
        folder, name = os.path.split(destination)
        cursor = Cursor("/")
        try:
            folder_fd = cursor.go_to(folder.lstrip("/"))
            with suppress(FileNotFoundError):
                if replaces and not stat.S_ISREG(os.lstat(name, dir_fd=folder_fd).st_mode):
                    os.unlink(name, dir_fd=folder_fd)
            # Opening a pipe that an agent left would otherwise wait for ever.
            fd = os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, mode, dir_fd=folder_fd)
            os.set_blocking(fd, True)
            return fd
        except OSError as error:
            error.filename = destination
            raise
        finally:
            cursor.close()


def _agent_can_write(destination: str, binds: list[str], grants: Grants) -> bool:
    bind = max((bind for bind in binds if holds(bind, destination)), key=len, default=None)
    if bind is None or ".git" in destination[len(bind) :].split("/"):
        return False
    if any(holds(path, destination) and holds(bind, path) for path in map(os.path.realpath, grants.bind_ro)):
        return False
    # Here a * matches slashes too, which errs towards refusing.
    patterns = [os.path.realpath(pattern).replace("**/", "*") for pattern in grants.hide]
    return not any(
        holds(pattern, destination) or fnmatchcase(destination, pattern) or fnmatchcase(destination, pattern + "/*")
        for pattern in patterns
    )
