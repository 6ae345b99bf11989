"""Sending requests to the kernel over netlink, which is how network cards, routes and packet rules are made.

A netlink socket acts on the network namespace that it was made in, whoever holds it later.
"""

from __future__ import annotations

import os
import socket
import struct
from collections.abc import Sequence
from typing import NamedTuple

ROUTING = 0
NETFILTER = 12

ACKNOWLEDGE = 0x4
CREATE = 0x400
APPEND = 0x800

_AF_NETLINK = 16
_REQUEST = 0x1
_NESTED = 0x8000
_HEADER = struct.Struct("=IHHII")  # The length, the type, the flags, a sequence number and the sender.
_ACKNOWLEDGEMENT = 2
_KERNEL = (0, 0)
_MOST_AT_ONCE = 32  # The answers to these fit in a socket's buffer.


class Request(NamedTuple):
    kind: int
    body: bytes
    flags: int = ACKNOWLEDGE | CREATE


def open_socket(protocol: int) -> socket.socket:
    sock = socket.socket(_AF_NETLINK, socket.SOCK_RAW, protocol)
    sock.setblocking(False)
    return sock


def attribute(kind: int, value: bytes) -> bytes:
    padding = bytes(-len(value) % 4)
    return struct.pack("=HH", 4 + len(value), kind) + value + padding


def text(kind: int, value: str) -> bytes:
    return attribute(kind, value.encode() + b"\0")


def nested(kind: int, *attributes: bytes) -> bytes:
    return attribute(kind | _NESTED, b"".join(attributes))


def send(sock: socket.socket, requests: Sequence[Request]) -> None:
    """Have the kernel carry out the requests in order, and raise OSError for the first that it turned down."""
    for start in range(0, len(requests), _MOST_AT_ONCE):
        data = b"".join(map(_packed, requests[start : start + _MOST_AT_ONCE]))
        # With an address, the kernel checks only the sender's rights, and not those of whoever made the socket.
        sock.sendto(data, _KERNEL)
        codes = [code for code in _answers(sock) if code]
        if codes:
            raise OSError(codes[0], os.strerror(codes[0]))


def _packed(request: Request) -> bytes:
    return _HEADER.pack(_HEADER.size + len(request.body), request.kind, _REQUEST | request.flags, 0, 0) + request.body


def _answers(sock: socket.socket) -> list[int]:
    """Return the errno of each answer, or 0. The kernel works inside `sendto`, so all of them are there already."""
    codes: list[int] = []
    while True:
        try:
            answer = os.read(sock.fileno(), 8192)
        except BlockingIOError:
            return codes
        if _HEADER.unpack_from(answer)[1] == _ACKNOWLEDGEMENT:
            codes.append(-struct.unpack_from("=i", answer, _HEADER.size)[0])
