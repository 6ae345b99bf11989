"""An image's users, for the spawner. It reads their files anew each time, since a command may have added one."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator

from governor._images.users import MOST_TABLE_BYTES, User, user_named
from governor._keeper.processes.opening import open_regular
from governor._linux.user_ids import ONE_ID_FIX, IdMap
from governor._text.names import quoted
from governor.errors import SandboxNotAvailable, SandboxPolicyError


def find_user(wanted: str, ids: IdMap, own_ids: tuple[int, int] | None = None) -> User:
    """`own_ids` are those of the image's own user, if it stands for the caller. With one id, no user is in a group."""
    user = user_named(wanted, _read)
    highest = ids.others
    if max(user.uid, user.gid) > highest and (user.uid, user.gid) != own_ids:
        if highest:
            raise SandboxPolicyError(f"The user {quoted(wanted)} has an id above {highest}, the highest here.")
        raise SandboxNotAvailable(
            f"Acting as the image's user {quoted(wanted)} needs subordinate ids, and this caller has none. {ONE_ID_FIX}"
        )
    groups = {user.gid, *user.groups} if highest else set()
    return user._replace(groups=sorted(group for group in groups if group <= highest))


@contextlib.contextmanager
def acting_as(user: User) -> Iterator[None]:
    """Root's uid stays as the saved one, to come back to. An exec discards it."""
    if sys.platform != "linux" or not user.groups:  # With one id, there is no other to change to.
        yield
        return
    try:
        os.setgroups(user.groups)
        os.setresgid(user.gid, user.gid, user.gid)
        os.setresuid(user.uid, user.uid, 0)
        yield
    finally:
        os.setresuid(0, 0, 0)
        os.setresgid(0, 0, 0)
        os.setgroups([])


def _read(path: str) -> bytes:
    try:
        with open(open_regular(os.fsencode(path), is_for_writing=False), "rb") as file:
            return file.read(MOST_TABLE_BYTES)
    except OSError:
        return b""
