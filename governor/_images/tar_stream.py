"""Reading a layer's tar once, from start to end, whatever it is compressed with."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from io import BufferedReader
from typing import Any, cast

from governor._linux.constants import F_SETPIPE_SZ
from governor.errors import SandboxNotAvailable, SandboxPolicyError

CHUNK_BYTES = 1 << 20
# Another process decompresses while this one writes the files. Each program has a package of its own name, but for xz.
_PROGRAMS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zXZ": "xz", b"BZh91AY": "bzip2"}
_MOST_HEADER_BYTES = 1 << 20
_MOST_TRAILING_BYTES = 16 << 20


class TarStream:
    """As much of a file as `tarfile` needs. It can only go forward. With `hashes`, it works out the digest too."""

    def __init__(self, file: BufferedReader, hashes: bool) -> None:
        self._file = file
        self._hash = hashlib.sha256() if hashes else None
        self._position = 0
        self._last_read = b""
        self._ends_with_data = False

    def members(self) -> Iterator[tuple[tarfile.TarInfo, Iterator[bytes]]]:
        """Each entry, and the chunks of its data. Some tools write nothing after the data of the last one."""
        if not self._file.peek(1):
            return
        tar = tarfile.TarFile(fileobj=cast(Any, self))
        for member in iter(tar.next, None):
            yield member, self._chunks(tar, member)
            cast(Any, tar).members.clear()
            self.seek(tar.offset)
            if self._position < tar.offset:
                self._ends_with_data = self._position == member.offset_data + member.size
                return

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _MOST_HEADER_BYTES:
            raise SandboxPolicyError("One of its layers has a header of over 1 MiB, so it is no ordinary tar.")
        data = self._file.read(size)
        if self._hash:
            self._hash.update(data)
        self._position += len(data)
        self._last_read = data
        return data

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        if position < self._position:
            raise SandboxPolicyError("One of its layers has entries that overlap, so it is no ordinary tar.")
        while position > self._position and self.read(min(position - self._position, CHUNK_BYTES)):
            pass

    def finish(self) -> tuple[str | None, bool]:
        """Read what follows the last entry. Gives the digest, and whether the tar was ended as it should be."""
        end = self._position + _MOST_TRAILING_BYTES
        is_ended = self._ends_with_data or self._last_read == bytes(512)
        while self._position < end and (data := self.read(CHUNK_BYTES)):
            is_ended &= not data.strip(b"\0")
        digest = f"sha256:{self._hash.hexdigest()}" if self._hash else None
        return digest, is_ended

    def _chunks(self, tar: tarfile.TarFile, member: tarfile.TarInfo) -> Iterator[bytes]:
        source = tar.extractfile(member) if member.sparse else self
        left = member.size
        while left > 0:
            chunk = source.read(min(left, CHUNK_BYTES)) if source else b""
            if not chunk:
                raise tarfile.ReadError("it is cut short")
            left -= len(chunk)
            yield chunk


@contextlib.contextmanager
def opened(path: str, hashes: bool = False) -> Iterator[TarStream]:
    try:
        with _decompressed(path) as file:
            yield TarStream(file, hashes)
    except (tarfile.TarError, OverflowError, RecursionError) as error:
        raise SandboxPolicyError(f"It is damaged, or is no tar file ({error}).") from None


@contextlib.contextmanager
def _decompressed(path: str) -> Iterator[BufferedReader]:
    with open(path, "rb", buffering=0) as file:
        head = file.read(8)
        file.seek(0)
        if not (name := next((name for magic, name in _PROGRAMS.items() if head.startswith(magic)), None)):
            with open(file.fileno(), "rb", buffering=CHUNK_BYTES, closefd=False) as buffered:
                yield cast(BufferedReader, buffered)
            return
        if not (program := shutil.which(name)):
            raise SandboxNotAvailable(f"It is compressed with {name}, which is not on PATH. Install that program.")
        pipes = {"stdin": file, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen([program, "-dc"], bufsize=CHUNK_BYTES, **pipes) as process:  # type: ignore[call-overload]
            if sys.platform == "linux":
                with contextlib.suppress(OSError):
                    fcntl.fcntl(process.stdout, F_SETPIPE_SZ, CHUNK_BYTES)
            yield process.stdout
        if process.returncode == 1:
            raise SandboxPolicyError(f"It is damaged: {name} can't read one of its layers. Get a new copy.")
