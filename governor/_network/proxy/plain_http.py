"""Plain HTTP that has to go through the caller's own proxy, which wants each request's whole URL and its password."""

from __future__ import annotations

import asyncio
import sys

import h11

from governor._network.proxy import relay
from governor._network.proxy.heads import (
    Endpoint,
    Failure,
    Headers,
    body_bytes,
    headers_to_pass_on,
    onward_request,
    response_head,
    upgrade_headers,
)
from governor._network.proxy.peer import HttpSide
from governor._network.proxy.routes import Routes
from governor._network.proxy.streams import Stream
from governor._network.upstream import Upstream


async def converse(stream: Stream, target: Endpoint, upstream: Upstream, routes: Routes) -> None:
    """Serve one client's requests. Each gets a connection of its own to the caller's proxy."""
    unread = b""
    while True:
        client = HttpSide(stream, h11.SERVER, unread)
        try:
            request = await client.receive()
        except h11.RemoteProtocolError as error:
            raise Failure(error.error_status_hint, f"The request can't be read: {error}.") from None
        if not isinstance(request, h11.Request):
            return
        onward = onward_request(request, target, upstream.credentials)
        with await routes.dial_upstream(upstream) as far:
            is_reusable = await _forward(client, HttpSide(far, h11.CLIENT), onward, target)
        if not is_reusable:
            await stream.linger()
            return
        unread = client.unread
        if unread:
            await stream.share.next_turn()


async def _forward(client: HttpSide[Stream], server: HttpSide[Stream], request: h11.Request, target: Endpoint) -> bool:
    """Pass a plain request on, and its response back. True if the client may send another."""
    # A server may answer before it has the whole body, or wait to be asked for it, so both ways run at once.
    upload = asyncio.create_task(_upload(client, server, request))
    try:
        response = await _response(client, server, target)
        if isinstance(response, h11.Response):
            return await _download(client, server, response, request.method)
    finally:
        upload.cancel()
    headers = headers_to_pass_on(response) + upgrade_headers(response)
    await client.stream.write(response_head(response, headers) + server.unread)
    await server.stream.write(client.unread)
    await relay.tunnel(client.stream, server.stream)
    return False


async def _upload(client: HttpSide[Stream], server: HttpSide[Stream], request: h11.Request) -> None:
    try:
        await server.send(request)
        while isinstance(event := await client.receive(), h11.Data):
            await server.send(event)
        await server.send(h11.EndOfMessage())
        # A server learns that its client has left only from this, and may be holding an endless response for it.
        await client.stream.peer_finished()
    except (OSError, h11.ProtocolError):
        pass
    server.stream.finish()


async def _response(
    client: HttpSide[Stream], server: HttpSide[Stream], target: Endpoint
) -> h11.Response | h11.InformationalResponse:
    """The head of the final response, or of the one that switches to another protocol."""
    try:
        while isinstance(response := await server.receive(), h11.InformationalResponse):
            if response.status_code == 101:
                return response
            if not _is_old(client):
                await client.stream.write(response_head(response, headers_to_pass_on(response)))
    except (OSError, h11.ProtocolError):
        response = None
    if client.parser.their_state is h11.ERROR:
        raise Failure(400, "The request's body can't be read.")
    if not isinstance(response, h11.Response):
        raise Failure(502, f"{target.authority} gave no HTTP response.")
    if response.status_code == 407:  # The client can do nothing about it, and might ask for a password.
        raise Failure(502, f"The caller's own proxy answered 407 for {target.authority}.")
    return response


async def _download(client: HttpSide[Stream], server: HttpSide[Stream], response: h11.Response, method: bytes) -> bool:
    """The kernel moves the body unparsed. One of unknown length ends with both connections."""
    length = body_bytes(response, method)
    headers = headers_to_pass_on(response)
    if length is None and _is_old(client):
        await _download_unchunked(client, server, response, headers)
        return False
    is_reusable = length is not None and client.parser.their_state is h11.DONE
    if not is_reusable:
        headers.append((b"Connection", b"close"))
    start = server.unread[:length]
    await client.stream.write(response_head(response, headers) + start)
    left = sys.maxsize if length is None else length - len(start)
    return await relay.copy(server.stream, client.stream, left) == left and is_reusable


async def _download_unchunked(
    client: HttpSide[Stream], server: HttpSide[Stream], response: h11.Response, headers: Headers
) -> None:
    try:
        await client.send(h11.Response(status_code=response.status_code, reason=response.reason, headers=headers))
        while isinstance(event := await server.receive(), h11.Data):
            await client.send(event)
    except h11.ProtocolError as error:
        raise ConnectionResetError from error


def _is_old(client: HttpSide[Stream]) -> bool:
    """HTTP/1.0 has neither chunks nor interim responses."""
    return client.parser.their_http_version == b"1.0"
