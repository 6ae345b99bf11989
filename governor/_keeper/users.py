"""An image's users, for the spawner. It reads their files anew each time, since a command may have added one."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import NamedTuple

from governor._keeper.opening import open_regular
from governor._kernel.user_ids import ONE_ID_FIX, IdMap
from governor._values.names import quoted
from governor.errors import NoSuchUser, SandboxNotAvailable, SandboxPolicyError

_MOST_BYTES = 4 << 20


class User(NamedTuple):
    uid: int
    gid: int
    groups: list[int]
    home: bytes


def find_user(wanted: str, ids: IdMap) -> User:
    """`wanted` is a name or a number, perhaps with a colon and a group. With none, it is root."""
    name, _, group = os.fsencode(wanted).partition(b":")
    name = b"0" if name in (b"", b"root") else name
    rows = (row for row in _rows(b"/etc/passwd", 6) if row[3].isdigit() and len(row[3]) <= 10)
    row = next((row for row in rows if name in (row[0], row[2])), None)
    if row is None and not name.isdigit():
        raise NoSuchUser(f"The image has no user {quoted(wanted)}. Name one in its /etc/passwd, or a number.")
    login, _, uid, gid, _, home, *_ = row or (b"", b"", name, b"0", b"", b"/root" if name == b"0" else b"/")
    groups = _rows(b"/etc/group", 4) if group or int(uid) else []
    if group and not (gid := group if group.isdigit() else next((one[2] for one in groups if one[0] == group), b"")):
        raise NoSuchUser(f"The image has no group for {quoted(wanted)}. Name one in its /etc/group.")
    if max(int(uid), int(gid)) > ids.others:
        if ids.others:
            raise SandboxPolicyError(f"The user {quoted(wanted)} has an id above {ids.others}, the highest here.")
        raise SandboxNotAvailable(
            f"Acting as the image's user {quoted(wanted)} needs subordinate ids, and this caller has none. {ONE_ID_FIX}"
        )
    others = [int(one[2]) for one in groups if login and login in one[3].split(b",") and int(one[2]) <= ids.others]
    return User(int(uid), int(gid), [] if group else others, home or b"/")


@contextlib.contextmanager
def acting_as(user: User) -> Iterator[None]:
    """Root's uid stays as the saved one, to come back to. An exec discards it."""
    if sys.platform != "linux" or not (user.uid or user.gid):
        yield
        return
    try:
        os.setgroups([user.gid, *user.groups])
        os.setresgid(user.gid, user.gid, user.gid)
        os.setresuid(user.uid, user.uid, 0)
        yield
    finally:
        os.setresuid(0, 0, 0)
        os.setresgid(0, 0, 0)
        os.setgroups([])


def _rows(path: bytes, least_fields: int) -> list[list[bytes]]:
    try:
        with open(open_regular(path, is_for_writing=False), "rb") as file:
            rows = [line.split(b":") for line in file.read(_MOST_BYTES).splitlines()]
    except OSError:
        return []
    return [row for row in rows if len(row) >= least_fields and row[2].isdigit() and len(row[2]) <= 10]
