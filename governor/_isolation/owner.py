"""`as_owner`: whom a root caller's commands act as."""

from __future__ import annotations

import contextlib
import os
import pwd
import stat
import sys
from collections.abc import Sequence

from governor._linux import calls


def owner_of(writable_binds: Sequence[str]) -> tuple[int, int] | None:
    """The uid and gid of the first writable bind; root's if there is none. None for a caller who isn't root."""
    if os.geteuid() != 0:
        return None
    for path in writable_binds:
        status = os.stat(path)
        if not stat.S_ISCHR(status.st_mode) and not stat.S_ISBLK(status.st_mode):  # A GPU is nobody's checkout.
            return status.st_uid, status.st_gid
    return 0, 0


def name_of(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return "agent"


def hand_over_streams(fds: dict[int, int], terminal_number: int | None, owner: tuple[int, int] | None) -> None:
    """`echo > /dev/stderr` opens the pipe anew, which only its owner may do. Files and FIFOs stay as they are."""
    for number, fd in fds.items():
        if owner and (number == terminal_number or os.readlink(f"/proc/self/fd/{fd}").startswith("pipe:")):
            os.fchown(fd, *owner)


def share_streams(fds: dict[int, int]) -> None:
    """The same for an image, whose commands may become any of its users. Nobody else can reach a pipe to open it."""
    for fd in fds.values():
        if os.readlink(f"/proc/self/fd/{fd}").startswith("pipe:"):
            with contextlib.suppress(PermissionError):
                os.fchmod(fd, 0o666)


def give_up_rights(owner: tuple[int, int] | None) -> None:
    """For a spawner: drop every capability, and act as the owner if there is one.

    Root's uid stays as the saved one, since the cgroups are root's. It brings no capability back, and exec discards it.
    """
    if owner and sys.platform == "linux":
        os.setgroups([])
        os.setresgid(owner[1], owner[1], owner[1])
        os.setresuid(owner[0], 0, 0)
    calls.drop_capabilities()
    if owner:
        os.seteuid(owner[0])
