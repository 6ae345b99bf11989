"""A container's streams: attach and logs."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

from aiohttp import web

from governor._engine.calls import begin_stream, container_of, flag, number, terminal_size_of
from governor._engine.errors import BadRequest, Conflict, NotServed
from governor._engine.hijack import framed, hijacked, stream_type
from governor._engine.logs import Piece
from governor._engine.program import STDERR, STDOUT
from governor._engine.record import State
from governor._engine.times import rfc3339, timestamp_ns

routes = web.RouteTableDef()

_MOST_TAIL_LINES = 100_000


def _streams_of(request: web.Request) -> set[int]:
    return {stream for stream, name in ((STDOUT, "stdout"), (STDERR, "stderr")) if flag(request, name)}


@routes.post("/containers/{name}/attach")
async def attach(request: web.Request) -> web.Response:
    await request.read()
    container = container_of(request)
    if container.state is State.PAUSED:
        raise Conflict(f"container {container.name} is paused, unpause the container before attach")
    async with hijacked(request, container.has_terminal, _streams_of(request)) as client:
        if flag(request, "logs"):
            async for piece in container.log.read(goes_on=lambda: False):
                if piece:
                    await client.send(piece.stream, piece.data)
        has_ended = flag(request, "logs") and container.state in (State.EXITED, State.REMOVING)
        if flag(request, "stream") and not has_ended:
            await container.console.attach(client, has_input=flag(request, "stdin"))
    return web.Response()


@routes.post("/containers/{name}/resize")
async def resize(request: web.Request) -> web.Response:
    container = container_of(request)
    container.live_sandbox()
    if container.program:
        container.program.resize(terminal_size_of(request))
    return web.Response()


@routes.get("/containers/{name}/logs")
async def logs(request: web.Request) -> web.StreamResponse:
    container = container_of(request)
    streams = _streams_of(request)
    if not streams:
        raise BadRequest("Bad parameters: you must choose at least one stream")
    if not container.console.keeps_log:
        raise NotServed("configured logging driver does not support reading")
    since_ns = timestamp_ns("since", request.query.get("since", ""))
    until_ns = timestamp_ns("until", request.query.get("until", ""))
    follows = flag(request, "follow")
    has_times = flag(request, "timestamps")
    tail = None if request.query.get("tail") == "all" else number(request, "tail")
    # Until the log's present end has been reached, the last lines wait here.
    last_lines: deque[Piece] | None = None if tail is None or tail < 0 else deque(maxlen=min(tail, _MOST_TAIL_LINES))
    response = await begin_stream(request, stream_type(container.has_terminal))

    async def send(lines: Iterable[Piece]) -> None:
        frames = []
        for line in lines:
            prefix = f"{rfc3339(line.at_ns)} ".encode() if has_times else b""
            frames.append(framed(line.stream, prefix + line.data, container.has_terminal))
        if frames:
            await response.write(b"".join(frames))

    async for piece in container.log.read(goes_on=lambda: follows and container.is_live):
        if piece is None:
            await send(last_lines or ())
            last_lines = None
            if not follows:
                break
        elif until_ns and piece.at_ns > until_ns:
            break
        elif piece.stream in streams and piece.at_ns >= since_ns:
            if last_lines is None:
                await send(piece.lines())
            else:
                last_lines.extend(piece.lines())
    await send(last_lines or ())
    return response
