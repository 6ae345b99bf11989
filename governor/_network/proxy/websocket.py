"""Passing a server's WebSocket frames on without the secrets that they may repeat."""

from __future__ import annotations

from governor._network.proxy.secrets import Scrubber, Secrets
from governor._network.proxy.tls import Tls

_FINAL, _CONTROL = 0x80, 0x08
_MOST_SHORT_BYTES = 125
_MOST_FRAME_BYTES = 16 << 20


async def pass_frames(server: Tls, client: Tls, unread: bytes, secrets: Secrets) -> None:
    """A stand-in has another length than its value, so each frame gets a new header."""
    buffer, message = bytearray(unread), Scrubber(secrets)
    while True:
        frames = []
        while frame := _take_frame(buffer):
            kind, payload = frame
            if kind & _CONTROL:
                payload = secrets.swaps.of_whole(payload)[:_MOST_SHORT_BYTES]
            else:
                payload = message.feed(payload) + (message.finish() if kind & _FINAL else b"")
            frames += [_header(kind, len(payload)), payload]
        await client.write(b"".join(frames))
        if not (data := await server.read()):
            return
        buffer += data


def _take_frame(buffer: bytearray) -> tuple[int, bytes] | None:
    if len(buffer) < 2:
        return None
    start = {126: 4, 127: 10}.get(buffer[1], 2)
    size = int.from_bytes(buffer[2:start]) if start > 2 else buffer[1]
    if buffer[1] > 127 or size > _MOST_FRAME_BYTES:  # A server may not mask its frames.
        raise ConnectionResetError
    if len(buffer) < start + size:
        return None
    frame = buffer[0], bytes(buffer[start : start + size])
    del buffer[: start + size]
    return frame


def _header(kind: int, size: int) -> bytes:
    if size <= _MOST_SHORT_BYTES:
        return bytes((kind, size))
    return bytes((kind, 126)) + size.to_bytes(2) if size < 1 << 16 else bytes((kind, 127)) + size.to_bytes(8)
