"""TLS on top of a stream, towards the agent or towards a server."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import ssl

from governor._linux import calls
from governor._network.authority import Authority, issue
from governor._network.proxy.streams import Stream

_HANDSHAKE_S = 30.0
_READ_BYTES = 256 << 10
_RECORD_BYTES = 16 << 10


class Tls:
    """`early` is what has been read from the stream already. `host` is that of a server whose name must be checked."""

    def __init__(self, stream: Stream, context: ssl.SSLContext, early: bytes, host: str | None = None) -> None:
        self.stream, self.share = stream, stream.share
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._incoming.write(early)
        self._session = context.wrap_bio(self._incoming, self._outgoing, host is None, host)
        self._writing = asyncio.Lock()

    async def shake_hands(self) -> None:
        async with asyncio.timeout(_HANDSHAKE_S):
            while True:
                try:
                    return self._session.do_handshake()
                except ssl.SSLWantReadError:
                    pass
                finally:
                    await self._flush()
                if not (data := await self.stream.read()):
                    raise ConnectionResetError
                self._incoming.write(data)

    async def read(self) -> bytes:
        """Many servers end a reply by closing with no notice, so that counts as a clean end here."""
        while True:
            records: list[bytes] = []
            try:
                while self._incoming.pending or self._session.pending():
                    if not (record := self._session.read(_RECORD_BYTES)):
                        return b"".join(records)
                    records.append(record)
            except ssl.SSLWantReadError:
                pass
            except ssl.SSLZeroReturnError:
                return b"".join(records)
            if records:
                return b"".join(records)
            if not (data := await self.stream.read(_READ_BYTES)):
                return b""
            self._incoming.write(data)

    async def write(self, data: bytes) -> None:
        if data:
            self._session.write(data)
            await self._flush()

    async def say_goodbye(self) -> None:
        """Without this, the peer takes the end of the connection for a failure."""
        with contextlib.suppress(ssl.SSLError):
            self._session.unwrap()
        await self._flush()

    async def _flush(self) -> None:
        async with self._writing:
            await self.stream.write(self._outgoing.read())


@functools.lru_cache(256)
def towards_agent(authority: Authority, host: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    with open(calls.memory_file(), "wb") as file:  # The ssl module takes a key only by its path.
        os.write(file.fileno(), issue(authority, host))
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context


@functools.lru_cache(4)
def towards_servers(trusted: bytes) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["http/1.1"])
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # As for curl, a trusted authority need not be a root.
    if trusted:
        context.load_verify_locations(cadata=trusted.decode())
    return context
