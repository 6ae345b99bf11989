"""Who an image's user is, by that image's /etc/passwd and /etc/group, as Docker reads them."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import NamedTuple

from governor._text.names import quoted
from governor.errors import NoSuchUser

MOST_TABLE_BYTES = 4 << 20


class User(NamedTuple):
    uid: int
    gid: int
    groups: list[int]
    home: bytes


def user_named(wanted: str, read: Callable[[str], bytes]) -> User:
    """`wanted` is a name or a number, perhaps with a colon and a group. With none, it is root.

    `read` gives the content of one of the image's files, which is empty if there is no such file.
    """
    name, _, group = os.fsencode(wanted).partition(b":")
    name = b"0" if name in (b"", b"root") else name
    rows = (row for row in _rows(read("/etc/passwd"), 6) if _is_id(row[3]))
    row = next((row for row in rows if name in (row[0], row[2])), None)
    if row is None and not name.isdigit():
        raise NoSuchUser(f"The image has no user {quoted(wanted)}. Name one in its /etc/passwd, or a number.")
    login, _, uid, gid, _, home, *_ = row or (b"", b"", name, b"0", b"", b"/root" if name == b"0" else b"/")
    groups = _rows(read("/etc/group"), 4)
    if not group:
        others = [int(one[2]) for one in groups if login and login in one[3].strip().split(b",")]
        return User(int(uid), int(gid), others, home or b"/")
    gid = group if group.isdigit() else next((one[2] for one in groups if one[0] == group), b"")
    if not gid:
        raise NoSuchUser(f"The image has no group for {quoted(wanted)}. Name one in its /etc/group.")
    return User(int(uid), int(gid), [], home or b"/")


def _rows(table: bytes, least_fields: int) -> list[list[bytes]]:
    rows = (line.split(b":") for line in table.splitlines())
    return [row for row in rows if len(row) >= least_fields and _is_id(row[2])]


def _is_id(field: bytes) -> bool:
    return field.isdigit() and len(field) <= 10
