"""One box's resolver. It forwards no query: it answers from the box's networks, or with an address that it makes up."""

from __future__ import annotations

import asyncio
import functools
import socket
from collections.abc import Callable
from typing import NamedTuple

import dns.exception
import dns.flags
import dns.message
import dns.opcode
import dns.rdataclass
import dns.rdatatype
import dns.rrset
from dns.rcode import Rcode

from governor._network.addresses import MadeUpAddresses
from governor._network.proxy.routes import Routes
from governor._network.proxy.streams import Stream
from governor._policy.hosts import address_of, canonical_host, forbidden_kind
from governor._protocol.proxying import Named

_ID_BYTES = 2
_MOST_QUERY_BYTES = 512  # One question takes at most 271 bytes. The rest is room for EDNS.
_MOST_ADDRESSES = 12  # This many fit in a reply of 512 bytes, whatever the name.
_MOST_WAITING = 256
_ROOM_FOR_DESTINATION = socket.CMSG_SPACE(12)


class _Finding(NamedTuple):
    code: Rcode
    addresses: tuple[str, ...] = ()


_NO_SUCH_NAME = _Finding(Rcode.NXDOMAIN)
_TRY_AGAIN = _Finding(Rcode.SERVFAIL)


class Resolver:
    """`report` tells the keeper of a new address, and `is_heard` is set whenever the keeper has kept up with those."""

    def __init__(
        self, routes: Routes, addresses: MadeUpAddresses, report: Callable[[Named], None], is_heard: asyncio.Event
    ) -> None:
        self.members: dict[str, list[str]] = {}
        self._routes = routes
        self._addresses = addresses
        self._report = report
        self._is_heard = is_heard

    async def serve_udp(self, stream: Stream) -> None:
        """A query that comes while too many wait for the host's resolver is dropped, and its client asks again."""
        waiting: set[asyncio.Task[None]] = set()
        try:
            while True:
                await stream.readable()
                try:
                    query, destination, _, client = stream.socket.recvmsg(_MOST_QUERY_BYTES, _ROOM_FOR_DESTINATION)
                except OSError:
                    continue
                send = functools.partial(_send_datagram, stream, destination, client)
                if not self._needs_lookup(query):
                    await self._answer(query, send)
                elif len(waiting) < _MOST_WAITING:
                    task = asyncio.create_task(self._answer(query, send))
                    waiting.add(task)
                    task.add_done_callback(waiting.discard)
        finally:
            for task in waiting:
                task.cancel()

    async def serve_tcp(self, stream: Stream) -> None:
        """Each query and each reply comes after its length, in two bytes."""
        unread = b""
        while True:
            end = 2 + int.from_bytes(unread[:2])
            if end > 2 + _MOST_QUERY_BYTES:
                return
            if len(unread) >= end:
                reply = await self.reply_to(unread[2:end])
                if not reply:
                    return
                await stream.write(len(reply).to_bytes(2) + reply)
                await stream.share.next_turn()
                unread = unread[end:]
                continue
            data = await stream.read()
            if not data:
                return
            unread += data

    async def reply_to(self, query: bytes) -> bytes | None:
        """Return None for bytes that are no query."""
        body = query[_ID_BYTES:]
        name = _name_in(body)
        if name is None:
            return None
        finding = await self._find(name)
        return query[:_ID_BYTES] + _reply(body, finding)

    async def _answer(self, query: bytes, send: Callable[[bytes], None]) -> None:
        reply = await self.reply_to(query)
        if reply:
            send(reply)

    def _needs_lookup(self, query: bytes) -> bool:
        name = _name_in(query[_ID_BYTES:])
        return bool(name and self._routes.needs_lookup(name))

    async def _find(self, name: str) -> _Finding:
        if not name or name.endswith((".in-addr.arpa", ".ip6.arpa")):
            return _NO_SUCH_NAME
        if name in self.members:
            return _Finding(Rcode.NOERROR, tuple(self.members[name][:_MOST_ADDRESSES]))
        if forbidden_kind(name):  # It is `localhost`, or a name below that.
            return _Finding(Rcode.NOERROR, ("127.0.0.1",))
        is_allowed = self._routes.allowed.has_name(name)
        if is_allowed:
            answer = await self._routes.lookups.resolve(name)
            # The caller's own proxy may know a name that this host doesn't.
            if not answer.addresses and not self._routes.may_be_known_upstream(name):
                return _NO_SUCH_NAME if answer.is_missing else _TRY_AGAIN
        elif "." not in name:  # It was meant for another sandbox, which is not there, and a client may wait for that.
            return _NO_SUCH_NAME
        address = self._addresses.address_of(name, is_allowed)
        if not address:
            address = self._addresses.next_address(is_allowed)
            if not address:
                return _TRY_AGAIN
            self._addresses.add(name, address)
            self._report(Named(name, address))
            await self._is_heard.wait()
        return _Finding(Rcode.NOERROR, (address,))


def _send_datagram(stream: Stream, destination: list[tuple[int, int, bytes]], client: object, reply: bytes) -> None:
    try:
        stream.socket.sendmsg([reply], destination, 0, client)  # type: ignore[arg-type]
    except OSError:
        pass  # Like any datagram, it may be lost.


# A client asks the same again and again, with only another id. So these two take a query without its id.


@functools.lru_cache(1024)
def _name_in(body: bytes) -> str | None:
    """Return the name that is asked for, or "" if no host can have it, or None if this is no query."""
    try:
        query = _parsed(body)
    except (dns.exception.DNSException, ValueError):
        return None
    if query.flags & dns.flags.QR or query.opcode() != dns.opcode.QUERY or len(query.question) != 1:
        return None
    name = canonical_host(query.question[0].name.to_text())
    return "" if name is None or address_of(name) else name


@functools.lru_cache(1024)
def _reply(body: bytes, finding: _Finding) -> bytes:
    """A name has only IPv4 addresses, and no record of another type."""
    query = _parsed(body)
    question = query.question[0]
    reply = dns.message.make_response(query, recursion_available=True)
    reply.set_rcode(finding.code)
    if finding.addresses and (question.rdclass, question.rdtype) == (dns.rdataclass.IN, dns.rdatatype.A):
        reply.answer.append(dns.rrset.from_text_list(question.name, 0, "IN", "A", finding.addresses))
    return reply.to_wire()[_ID_BYTES:]


def _parsed(body: bytes) -> dns.message.Message:
    return dns.message.from_wire(bytes(_ID_BYTES) + body, question_only=True)
