"""Messages between Governor's processes: a length, then a marshalled tuple, with descriptors beside it.

Both ends are the same user's, on a socket pair or in a private folder, so marshal is safe here.
"""

from __future__ import annotations

import _socket  # gevent and eventlet replace the classes of `socket` with ones whose calls ignore MSG_DONTWAIT.
import errno
import marshal
import os
import sys
from collections.abc import Sequence
from typing import Any, Self

Message = tuple[Any, ...]

MOST_FDS = 253  # the kernel's bound on one message
_MARSHAL_VERSION = 4  # fixed, so that the commands of one Python can talk to the keepers of another
_NO_SIGPIPE = getattr(_socket, "MSG_NOSIGNAL", 0)
_CLOSE_ON_EXEC = getattr(_socket, "MSG_CMSG_CLOEXEC", 0)


def encode(message: Any) -> bytes:
    body = marshal.dumps(message, _MARSHAL_VERSION)
    return len(body).to_bytes(4, "little") + body


def decode(data: bytes) -> tuple[Any, bytes]:
    """The first message and what follows it; None and all of `data` while that message is incomplete."""
    end = 4 + int.from_bytes(data[:4], "little")
    if len(data) < end:
        return None, data
    return marshal.loads(data[4:end]), data[end:]


class Channel:
    """One end of a Unix stream socket."""

    def __init__(self, sock: _socket.socket) -> None:
        self.socket = sock
        self.fd = sock.fileno()
        self.fds: list[int] = []  # received, and not yet taken
        self.is_open = True
        self.was_reset = False  # the other end closed without having read all that was sent
        self._incoming = b""
        self._outgoing: list[tuple[bytes, list[int]]] = []  # Each with our own copies of its descriptors.
        self.backlog_bytes = 0

    @classmethod
    def adopt(cls, fd: int) -> Self:
        sock = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, fd)
        sock.setblocking(True)  # whatever setdefaulttimeout says
        return cls(sock)

    @classmethod
    def pair(cls) -> tuple[Self, int]:
        """A channel, and the descriptor of its other end."""
        ours, theirs = _socket.socketpair()
        ours.setblocking(True)
        return cls(ours), theirs.detach()

    def post(self, message: Message, fds: Sequence[int] = ()) -> bool:
        """Send what fits without waiting, and queue the rest. True if nothing is left to `flush`.

        Either way the caller may close its descriptors at once.
        """
        data = encode(message)
        if not self._outgoing and (sent := self._send(data, fds, wait=False)):
            if sent == len(data):
                return True
            data, fds = data[sent:], ()
        copies: list[int] = []
        self._outgoing.append((data, copies))
        self.backlog_bytes += len(data)
        copies.extend(map(os.dup, fds))
        return False

    def send(self, message: Message, fds: Sequence[int] = ()) -> None:
        if not self.post(message, fds):
            self.flush(wait=True)

    def flush(self, wait: bool = False) -> bool:
        while self._outgoing:
            data, fds = self._outgoing[0]
            if not (sent := self._send(data, fds, wait)):
                return False
            self.backlog_bytes -= sent
            self._outgoing[:1] = [(data[sent:], [])] if sent < len(data) else []
            for fd in fds:
                os.close(fd)
        return True

    def _send(self, data: bytes, fds: Sequence[int], wait: bool) -> int:
        flags = _NO_SIGPIPE if wait else _NO_SIGPIPE | _socket.MSG_DONTWAIT
        try:
            if not fds:
                return self.socket.send(data, flags)
            packed = b"".join([fd.to_bytes(4, sys.byteorder) for fd in fds])
            return self.socket.sendmsg([data], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, packed)], flags)
        except BlockingIOError:
            return 0
        except OSError:
            self._drop_backlog()
            raise

    def _drop_backlog(self) -> None:
        self.backlog_bytes = 0
        while self._outgoing:
            for fd in self._outgoing.pop()[1]:
                os.close(fd)

    def receive(self, wait: bool = False) -> list[Message]:
        """Read once, and return the messages that are now whole. `is_open` turns false at the end of the stream."""
        flags = _CLOSE_ON_EXEC if wait else _CLOSE_ON_EXEC | _socket.MSG_DONTWAIT
        try:
            data, extras, state, _ = self.socket.recvmsg(65536, 4 * MOST_FDS + 32, flags)
        except BlockingIOError:
            return []
        except ConnectionResetError:
            self.is_open, self.was_reset = False, True
            return []
        for _, _, packed in extras:
            for fd in memoryview(packed).cast("i"):
                if not _CLOSE_ON_EXEC:
                    os.set_inheritable(fd, False)
                self.fds.append(fd)
        if state & _socket.MSG_CTRUNC:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        if not data:
            self.is_open = False
        self._incoming += data
        messages = []
        while self._incoming:
            message, self._incoming = decode(self._incoming)
            if message is None:
                break
            messages.append(message)
        return messages

    def finish_sending(self) -> None:
        """The other end reads the end of the stream, but can answer. A keeper takes that for its caller's death."""
        self.socket.shutdown(_socket.SHUT_WR)

    def take_fds(self, count: int) -> list[int]:
        taken, self.fds = self.fds[:count], self.fds[count:]
        return taken

    def close(self) -> None:
        self.is_open = False
        self.socket.close()
        self._drop_backlog()
        for fd in self.take_fds(len(self.fds)):
            os.close(fd)
