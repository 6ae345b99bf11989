"""Storing many files as git's blobs, in one pack that is not compressed.

`git fast-import` does the same, but hashes every byte three times with a slow SHA-1, which was most of a large diff.
The format is in gitformat-pack(5).
"""

from __future__ import annotations

import bisect
import hashlib
import os
import struct
import zlib
from collections.abc import Iterable
from typing import Self

_BLOB = 3
_LARGE_OFFSET = 1 << 31
_HEADER = struct.Struct(">4sII")


class PackWriter:
    """git sees the blobs once the `with` block is left without an error."""

    def __init__(self, objects_folder: str, hash_name: str) -> None:
        self._stem = f"{objects_folder}/pack/pack-{os.urandom(20).hex()}"
        self._hash_name = hash_name
        self._file = open(f"{self._stem}.pack", "x+b", buffering=1 << 20)  # noqa: SIM115 - `__exit__` closes it
        self._file.write(bytes(_HEADER.size))
        self._end = _HEADER.size
        self._entries: dict[bytes, tuple[int, int]] = {}  # The checksum and the offset of each blob, by its id.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_kind: type[BaseException] | None, *details: object) -> None:
        with self._file:
            if error_kind is None:
                self._finish()

    def add(self, size_bytes: int, chunks: Iterable[bytes]) -> str:
        """Give the blob's id."""
        start = self._end
        digest = hashlib.new(self._hash_name, b"blob %d\0" % size_bytes)
        deflater = zlib.compressobj(0, memLevel=1)
        checksum = self._write(_entry_header(size_bytes), 0)
        for chunk in chunks:
            digest.update(chunk)
            checksum = self._write(deflater.compress(chunk), checksum)
        checksum = self._write(deflater.flush(), checksum)
        blob_id = digest.digest()
        if blob_id in self._entries:  # The next blob overwrites this copy.
            self._end = self._file.seek(start)
        else:
            self._entries[blob_id] = (checksum, start)
        return blob_id.hex()

    def _write(self, data: bytes, checksum: int) -> int:
        self._end += self._file.write(data)
        return zlib.crc32(data, checksum)

    def _finish(self) -> None:
        self._file.truncate(self._end)
        self._file.seek(0)
        self._file.write(_HEADER.pack(b"PACK", 2, len(self._entries)))
        self._file.seek(0)
        digest = hashlib.new(self._hash_name)
        for chunk in iter(lambda: self._file.read(1 << 20), b""):
            digest.update(chunk)
        pack_id = digest.digest()
        self._file.write(pack_id)
        self._file.flush()
        index = self._index() + pack_id
        with open(f"{self._stem}.idx", "xb") as file:
            file.write(index + hashlib.new(self._hash_name, index).digest())

    def _index(self) -> bytes:
        ids = sorted(self._entries)
        first_bytes = [blob_id[0] for blob_id in ids]
        counts = [bisect.bisect_right(first_bytes, byte) for byte in range(256)]
        checksums = [self._entries[blob_id][0] for blob_id in ids]
        offsets = []
        large_offsets: list[int] = []
        for blob_id in ids:
            offset = self._entries[blob_id][1]
            if offset < _LARGE_OFFSET:
                offsets.append(offset)
            else:
                offsets.append(_LARGE_OFFSET + len(large_offsets))
                large_offsets.append(offset)
        parts = [b"\xfftOc", _packed("I", [2, *counts]), *ids, _packed("I", checksums + offsets)]
        return b"".join(parts) + _packed("Q", large_offsets)


def _packed(kind: str, numbers: list[int]) -> bytes:
    return struct.pack(f">{len(numbers)}{kind}", *numbers)


def _entry_header(size_bytes: int) -> bytes:
    """The kind and the size's lowest four bits, and then seven more bits to a byte. A top bit says that one follows."""
    header = bytearray([_BLOB << 4 | size_bytes & 0x0F])
    rest = size_bytes >> 4
    while rest:
        header[-1] |= 0x80
        header.append(rest & 0x7F)
        rest >>= 7
    return bytes(header)
