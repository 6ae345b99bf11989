"""Looking for secrets in a reply that a server has compressed, though the proxy asked it not to."""

from __future__ import annotations

import zlib
from collections import deque
from collections.abc import AsyncIterator

from governor._network.proxy.secrets import Scrubber, Secrets
from governor._network.proxy.streams import BoxTurns

# For each coding that can be read, the `wbits` with which zlib writes it.
CODINGS = {b"gzip": zlib.MAX_WBITS | 16, b"x-gzip": zlib.MAX_WBITS | 16, b"deflate": zlib.MAX_WBITS}

_EITHER_HEADER = zlib.MAX_WBITS | 32
_MOST_INFLATED_BYTES = 256 << 10


class HoldsSecret(zlib.error):
    """A compressed body holds a value, and no part of it can be replaced."""


class _Inflater:
    """A gzip file may have several members, and zeros after the last."""

    def __init__(self, share: BoxTurns) -> None:
        self._share = share
        self._member = zlib.decompressobj(_EITHER_HEADER)

    @property
    def is_whole(self) -> bool:
        return self._member.eof

    async def parts(self, data: bytes) -> AsyncIterator[bytes]:
        """Each is bounded and takes a turn, since a few kilobytes can inflate to gigabytes."""
        while True:
            if self._member.eof:
                data = data.lstrip(b"\0")
                if not data:
                    return
                self._member = zlib.decompressobj(_EITHER_HEADER)
            part = self._member.decompress(data, _MOST_INFLATED_BYTES)
            yield part
            data = self._member.unused_data if self._member.eof else self._member.unconsumed_tail
            if not data and len(part) < _MOST_INFLATED_BYTES:
                return
            await self._share.next_turn()


class Watch:
    """It passes the server's own bytes on, each once it is sure that they don't inflate to the start of a value."""

    def __init__(self, secrets: Secrets, share: BoxTurns) -> None:
        self._secrets = secrets
        self._inflater = _Inflater(share)
        self._inflated_bytes = 0
        self._doubt = b""
        self._held: deque[tuple[bytes, int]] = deque()  # Each with the length of all that was inflated up to its end.

    async def feed(self, data: bytes) -> bytes:
        async for part in self._inflater.parts(data):
            swaps = self._secrets.swaps
            if swaps.spans(self._doubt + part):
                raise HoldsSecret
            _, self._doubt = swaps.of_part(self._doubt + part)
            self._inflated_bytes += len(part)
        self._held.append((data, self._inflated_bytes))
        sure = []
        while self._held and self._held[0][1] <= self._inflated_bytes - len(self._doubt):
            sure.append(self._held.popleft()[0])
        return b"".join(sure)

    def finish(self) -> bytes:
        return b"".join(data for data, _ in self._held)


async def cleaned(body: bytes, coding: bytes, secrets: Secrets, share: BoxTurns) -> bytes:
    """A whole body as it came or, if it holds a value, compressed again with the stand-in."""
    try:
        await Watch(secrets, share).feed(body)
    except HoldsSecret:
        return await _repacked(body, coding, secrets, share)
    return body


async def _repacked(body: bytes, coding: bytes, secrets: Secrets, share: BoxTurns) -> bytes:
    inflater = _Inflater(share)
    scrubber = Scrubber(secrets)
    deflater = zlib.compressobj(wbits=CODINGS[coding])
    parts = [deflater.compress(scrubber.feed(part)) async for part in inflater.parts(body)]
    parts.append(deflater.compress(scrubber.finish()))
    # A body that was cut short gets no end, so that the client can tell.
    parts.append(deflater.flush(zlib.Z_FINISH if inflater.is_whole else zlib.Z_SYNC_FLUSH))
    return b"".join(parts)
