"""Moving bytes from one socket to another without looking at them."""

from __future__ import annotations

import asyncio
import fcntl
import functools
import os
import sys

from governor._linux.constants import F_SETPIPE_SZ
from governor._network.proxy.streams import READ_BYTES, Stream

_SPLICE_BYTES = 256 << 10
_SPLICES_PER_TURN = 4
_MOST_HELD_BYTES = 4 << 20  # Past this, a box's connections move only READ_BYTES at a time.


class PeerGone(ConnectionError):
    """The socket that was written to is broken. What it had sent can still be read."""


async def copy(source: Stream, sink: Stream, most_bytes: int = sys.maxsize) -> int:
    """Copy until the source ends or `most_bytes` have passed, and return how many did."""
    left, splices = most_bytes, 0
    while left:
        if not splices:
            await source.readable()
        splices = (splices + 1) % _SPLICES_PER_TURN
        step = _SPLICE_BYTES if source.share.held_bytes < _MOST_HELD_BYTES else READ_BYTES
        try:
            count = os.splice(source.fd, _pipe()[1], min(step, left), flags=os.SPLICE_F_NONBLOCK)
        except BlockingIOError:
            splices = 0
            continue
        if not count:
            break
        left -= count
        if rest := _empty_pipe_into(sink, count):
            try:
                await sink.write(rest)
            except OSError as error:
                raise PeerGone from error
            # If the sink had no room, the next piece could not be spliced and would have to be copied too.
            await sink.writable()
    return most_bytes - left


async def tunnel(near: Stream, far: Stream) -> None:
    """Relay both ways, until both have finished or one is broken."""
    ways = [asyncio.create_task(_one_way(near, far)), asyncio.create_task(_one_way(far, near))]
    try:
        await asyncio.wait(ways, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for way in ways:
            way.cancel()


async def _one_way(source: Stream, sink: Stream) -> None:
    try:
        await copy(source, sink)
        sink.finish()
    except PeerGone:
        pass  # The other direction still has to deliver what that peer sent, and it then ends the tunnel.
    except OSError:
        sink.reset_on_close()
        return
    await source.ended()


@functools.cache
def _pipe() -> tuple[int, int]:
    """Return the one pipe that all connections splice through.

    Pipe buffers count against an allowance that is shared with the user's other programs.
    """
    ends = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    try:
        fcntl.fcntl(ends[1], F_SETPIPE_SZ, _SPLICE_BYTES)
    except OSError:
        pass
    return ends


def _empty_pipe_into(sink: Stream, count: int) -> bytes:
    """Splice the pipe's contents into the sink, and return the bytes that it won't take now.

    Nothing may stay in the shared pipe, or another connection would get it.
    """
    try:
        count -= os.splice(_pipe()[0], sink.fd, count, flags=os.SPLICE_F_NONBLOCK)
    except OSError:
        pass  # Writing the rest meets the same error, or waits for room.
    return os.read(_pipe()[0], count) if count else b""
