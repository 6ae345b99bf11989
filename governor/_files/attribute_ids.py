"""The user and group ids that some extended attributes hold."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping

from governor._files.attributes import CAPABILITIES

_ACL_ENTRY = struct.Struct("<HHI")  # A tag, the rights and an id. The entries follow four bytes of version.
_NAMED_USER, _NAMED_GROUP = 2, 8
_WITH_ROOT_ID = b"\x03"  # The version of capabilities that count only where a given uid is root.

NewIds = Callable[[int, int], tuple[int, int]]  # From a uid and a gid to others.


def with_new_ids(values: Mapping[str, bytes], new_ids: NewIds) -> dict[str, bytes]:
    """ACLs and capabilities hold ids, which have to be mapped like those of the file's owner."""
    mapped = dict(values)
    for name, value in values.items():
        if name.startswith("system.posix_acl_") and len(value) % _ACL_ENTRY.size == 4:
            mapped[name] = value[:4] + b"".join(_acl_entry(one, new_ids) for one in _ACL_ENTRY.iter_unpack(value[4:]))
        elif name == CAPABILITIES and len(value) in (20, 24):
            root, _ = new_ids(int.from_bytes(value[20:], "little"), 0)
            if root:
                mapped[name] = value[:3] + _WITH_ROOT_ID + value[4:20] + root.to_bytes(4, "little")
    return mapped


def _acl_entry(entry: tuple[int, ...], new_ids: NewIds) -> bytes:
    tag, rights, number = entry
    uid, gid = new_ids(number, number)
    return _ACL_ENTRY.pack(tag, rights, {_NAMED_USER: uid, _NAMED_GROUP: gid}.get(tag, number))
