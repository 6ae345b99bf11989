"""Telling a copy of git's index about the copies of the files.

An index remembers each file's inode and ctime, and git reads a file again if those differ. In a copy of a checkout
they all do, so without this the first `git status` of every sandbox would read every file.
"""

from __future__ import annotations

import hashlib
import os
import struct
from collections.abc import Callable, Iterator

_HEADER = struct.Struct(">4sII")
_STATUS = struct.Struct(">6I")  # ctime and mtime, each in seconds and nanoseconds; the device; the inode.
_OWNER = struct.Struct(">II")
_OWNER_AT = 28
_STATUS_BYTES = 40
_IS_EXTENDED = 0x40
_SECOND_NS = 10**9
_LOW_BITS = 0xFFFFFFFF

# Given a path, and the inode and the ctime that the index has for it: the status of the copy of that very file.
CopyOf = Callable[[str, int, int], os.stat_result | None]


def restamped(index: bytes, hash_name: str, copy_of: CopyOf, owner: tuple[int, int] | None) -> bytes:
    """`owner` is the one that git will see on the copies, if not their own. An unknown form comes back as it is."""
    hash_bytes = hashlib.new(hash_name).digest_size
    body = bytearray(index[:-hash_bytes])
    try:
        entries = list(_entries(index, hash_bytes))
    except (ValueError, IndexError, struct.error):
        return index
    for offset, path in entries:
        seconds, nanoseconds, mtime_s, mtime_ns, _, inode = _STATUS.unpack_from(body, offset)
        copy = copy_of(os.fsdecode(path), inode, seconds * _SECOND_NS + nanoseconds)
        if copy:
            seconds, nanoseconds = divmod(copy.st_ctime_ns, _SECOND_NS)
            device, inode = copy.st_dev & _LOW_BITS, copy.st_ino & _LOW_BITS
            _STATUS.pack_into(body, offset, seconds & _LOW_BITS, nanoseconds, mtime_s, mtime_ns, device, inode)
            _OWNER.pack_into(body, offset + _OWNER_AT, *(owner or (copy.st_uid, copy.st_gid)))
    return bytes(body) + hashlib.new(hash_name, body).digest()


def _entries(index: bytes, hash_bytes: int) -> Iterator[tuple[int, bytes]]:
    """The offset and the path of each."""
    signature, version, count = _HEADER.unpack_from(index)
    if signature != b"DIRC" or version not in (2, 3, 4):
        raise ValueError("unknown index")
    offset = _HEADER.size
    path = b""
    for _ in range(count):
        flags_at = offset + _STATUS_BYTES + hash_bytes
        path_at = flags_at + (4 if index[flags_at] & _IS_EXTENDED else 2)
        if version == 4:  # A path is what is left of the last one after a cut, with a new end.
            cut, path_at = _number_at(index, path_at)
            end = index.index(b"\0", path_at)
            path = path[: len(path) - cut] + index[path_at:end]
            next_offset = end + 1
        else:  # An entry is padded to a multiple of eight bytes.
            end = index.index(b"\0", path_at)
            path = index[path_at:end]
            next_offset = offset + (end - offset + 8) // 8 * 8
        yield offset, path
        offset = next_offset


def _number_at(index: bytes, offset: int) -> tuple[int, int]:
    """A number in git's encoding of variable length, and the offset after it."""
    number = index[offset] & 0x7F
    while index[offset] & 0x80:
        offset += 1
        number = (number + 1) << 7 | index[offset] & 0x7F
    return number, offset + 1
