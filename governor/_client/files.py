"""Reading and writing a sandbox's files. The spawner opens each, so its path resolves as it does for a command."""

from __future__ import annotations

import contextlib
import errno
import io
import os
from collections.abc import Callable

from governor._client.arguments import Path, User, checked_path, checked_user
from governor._client.lease import Lease
from governor._client.pump import checked_input
from governor._client.steps import Call, Steps, T
from governor._policy.limits import checked_number
from governor._policy.quantities import format_size, parse_size
from governor._protocol.connection import Connection
from governor._protocol.messages import FileDone, OpenFile, OpenNamespaces
from governor._text.names import printable
from governor.errors import SandboxPolicyError

_CHUNK_BYTES = 1 << 20
_UNBOUNDED_BYTES = 1 << 62


def read(lease: Lease, path: Path, max_bytes: int | str | None, user: User) -> Steps[bytes]:
    name = checked_path("path", path)
    if max_bytes is None:
        max_bytes = _UNBOUNDED_BYTES
    elif isinstance(max_bytes, str):
        max_bytes = parse_size(max_bytes)
    most_bytes = int(checked_number("max_bytes", max_bytes, 0, _UNBOUNDED_BYTES, whole=True))

    def read_all(fd: int) -> bytes:
        # The size in the status settles it at once, but a file can grow, and one in /proc shows none.
        size_bytes = os.fstat(fd).st_size
        read_bytes = 0
        chunks: list[bytes] = []
        while max(size_bytes, read_bytes) <= most_bytes:
            chunk = os.read(fd, max(size_bytes - read_bytes, _CHUNK_BYTES))
            if not chunk:
                return b"".join(chunks)
            chunks.append(chunk)
            read_bytes += len(chunk)
        raise OSError(errno.EFBIG, f"File too large: max_bytes is {format_size(most_bytes)}")

    return _with_file(lease, OpenFile(name, None, checked_user(user, lease.opened)), read_all)


def write(lease: Lease, path: Path, data: bytes | str, user: User) -> Steps[None]:
    if data is None:
        raise SandboxPolicyError("data must be bytes or text, not None. For an empty file, pass b''.")
    name = checked_path("path", path)
    content = checked_input(data, "data")
    content = yield from lease.masker.data(content, f"The data for {printable(os.fsdecode(name))}")
    most_bytes = lease.opened.policy.fsize_bytes
    if most_bytes and len(content) > most_bytes:
        raise OSError(errno.EFBIG, f"File too large: fsize_bytes is {format_size(most_bytes)}", os.fsdecode(name))

    request = OpenFile(name, len(content), checked_user(user, lease.opened))
    yield from _with_file(lease, request, lambda fd: _replace_content(fd, content))


class HeldNamespaces:
    """Descriptors of a sandbox's namespaces, by kind. Until they are closed, no snapshot swaps the sandbox's mounts."""

    def __init__(self, lease: Lease, connection: Connection, fds: dict[str, int]) -> None:
        self.fds = fds
        self._lease = lease
        self._connection = connection

    def close(self) -> None:
        for fd in self.fds.values():
            os.close(fd)
        is_sound = False
        with contextlib.suppress(ConnectionError):
            is_sound = self._connection.tell(FileDone())
        self._lease.release(self._connection, is_sound)


def hold_namespaces(lease: Lease) -> Steps[HeldNamespaces]:
    connection = yield from lease.connect()
    try:
        kinds = (yield from lease.ask_on(connection, OpenNamespaces())).value
    except BaseException:
        lease.release(connection, False)
        raise
    return HeldNamespaces(lease, connection, dict(zip(kinds, connection.take_fds(len(kinds)), strict=True)))


def _replace_content(fd: int, content: memoryview) -> None:
    """Write into the file itself, so that its mode, owner, links and mounts stay. A failure leaves the old content.

    The part past the old end goes first, since that is what needs room. Overwriting can need room too, in a sparse file
    or where the file system copies on write, so what it replaces is kept until the end.
    """
    old_bytes = os.fstat(fd).st_size
    head = content[:old_bytes]
    tail = content[old_bytes:]
    old_head = b""
    with contextlib.suppress(OSError), open(fd, "rb", closefd=False) as file:  # We may have only the right to write.
        old_head = file.read(len(head))
    has_touched_head = False
    try:
        _write_at(fd, old_bytes, tail)
        has_touched_head = True
        _write_at(fd, 0, head)
    except BaseException:
        reached = os.lseek(fd, 0, os.SEEK_CUR) if has_touched_head else 0
        with contextlib.suppress(OSError):
            os.ftruncate(fd, old_bytes)
            _write_at(fd, 0, memoryview(old_head)[:reached])
        raise
    os.ftruncate(fd, len(content))


def _write_at(fd: int, offset: int, data: memoryview) -> None:
    os.lseek(fd, offset, os.SEEK_SET)
    while data:
        data = data[os.write(fd, data) :]


def _with_file(lease: Lease, request: OpenFile, use: Callable[[int], T]) -> Steps[T]:
    connection = yield from lease.connect()
    is_sound = False
    owned: list[io.FileIO] = []  # Whoever takes the file out closes it. A thread goes on if its task is cancelled.
    try:
        yield from lease.ask_on(connection, request)
        owned.append(io.FileIO(connection.take_fds(1)[0], "r" if request.size_to_write is None else "w"))

        def use_and_close() -> T:
            with owned.pop() as file:
                return use(file.fileno())

        result: T = yield Call(use_and_close)
        try:
            is_sound = connection.tell(FileDone())
        except ConnectionError:
            pass  # The sandbox has ended since.
        return result
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fsdecode(request.path)) from None
    finally:
        with contextlib.suppress(IndexError):
            owned.pop().close()
        lease.release(connection, is_sound)
