"""Accepting HTTP connections with bounded threads, descriptors and memory, however many clients stay silent."""

from __future__ import annotations

import errno
import logging
import re
import selectors
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from governor._operator.service.address import format_address
from governor.errors import SandboxNotAvailable

# An answerer is called with the connection, the client's address and the request.
Answerer = Callable[[socket.socket, Any, bytes], object]

MOST_WAITING = 256
_MOST_ANSWERED = 16
_MOST_REQUEST_BYTES = 16 << 10
_REQUEST_WAIT_S = 10
_END_OF_REQUEST = re.compile(rb"\n\r?\n")
_log = logging.getLogger("governor")


class PortInUse(SandboxNotAvailable):
    pass


def listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        both = family == socket.AF_INET6 and socket.has_dualstack_ipv6()
        return socket.create_server(address, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both)
    except (OSError, UnicodeError) as error:
        taken = getattr(error, "errno", None) == errno.EADDRINUSE
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise (PortInUse if taken else SandboxNotAvailable)(
            f"Can't listen on {format_address(host, port)}: {cause}. "
            f"{'Each user needs a port of their own: choose' if taken else 'Choose'} another with --listen."
        ) from None


class Acceptor:
    """Reads requests in one thread, and gives a connection a thread of its own only once its request is complete.

    When too many connections are still sending their requests, the oldest is closed to make room for a new one.
    """

    def __init__(self, listener: socket.socket, answer: Answerer) -> None:
        self._listener = listener
        self._answer = answer
        self._selector = selectors.DefaultSelector()
        # Each connection maps to its client's address, its deadline and the request so far.
        self._waiting: dict[socket.socket, tuple[Any, float, bytearray]] = {}
        self._threads = threading.Semaphore(_MOST_ANSWERED)

    def run(self) -> NoReturn:
        self._listener.setblocking(False)
        self._selector.register(self._listener, selectors.EVENT_READ)
        while True:
            for key, _ in self._selector.select(1 if self._waiting else 60):
                if key.fileobj is self._listener:
                    self._accept()
                elif key.data in self._waiting:
                    self._read(key.data)
            while self._waiting:
                oldest = next(iter(self._waiting))
                if len(self._waiting) <= MOST_WAITING and self._waiting[oldest][1] > time.monotonic():
                    break
                self._release(oldest).close()

    def _accept(self) -> None:
        try:
            connection, address = self._listener.accept()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                if self._waiting:
                    self._release(next(iter(self._waiting))).close()
                else:
                    # The listener stays readable until a descriptor is free, so the loop would spin without a pause.
                    time.sleep(0.1)
            return
        connection.setblocking(False)
        self._waiting[connection] = (address, time.monotonic() + _REQUEST_WAIT_S, bytearray())
        self._selector.register(connection, selectors.EVENT_READ, connection)

    def _read(self, connection: socket.socket) -> None:
        address, _, request = self._waiting[connection]
        try:
            piece = connection.recv(_MOST_REQUEST_BYTES)
        except BlockingIOError:
            return
        except OSError:
            piece = b""
        request += piece
        if not piece:
            self._release(connection).close()
        elif len(request) > _MOST_REQUEST_BYTES:
            _refuse(self._release(connection), b"431 Request Header Fields Too Large")
        elif _END_OF_REQUEST.search(request):
            self._release(connection)
            if not self._hand_over(connection, address, bytes(request)):
                _refuse(connection, b"503 Too Many Requests At Once")

    def _hand_over(self, connection: socket.socket, address: Any, request: bytes) -> bool:
        if not self._threads.acquire(blocking=False):
            return False
        try:
            threading.Thread(target=self._serve, args=(connection, address, request), daemon=True).start()
        except RuntimeError:  # The service is at its limit of tasks.
            self._threads.release()
            return False
        return True

    def _release(self, connection: socket.socket) -> socket.socket:
        del self._waiting[connection]
        self._selector.unregister(connection)
        return connection

    def _serve(self, connection: socket.socket, address: Any, request: bytes) -> None:
        try:
            with connection:
                self._answer(connection, address, request)
        except (ConnectionError, TimeoutError):
            pass
        except Exception:
            _log.exception("A request failed.")
        finally:
            self._threads.release()


def _refuse(connection: socket.socket, status: bytes) -> None:
    with connection:
        try:
            connection.send(b"HTTP/1.0 %s\r\nContent-Length: 0\r\n\r\n" % status)
        except OSError:
            pass
