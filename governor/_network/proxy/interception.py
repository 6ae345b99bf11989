"""A connection to one of a secret's hosts. The proxy opens the TLS, so that it can swap stand-ins and values.

The agent's connection and the server's live and end together. One task carries requests up and another carries
replies down, since a server may answer before it has the whole request. No error here repeats what a server sent.
"""

from __future__ import annotations

import asyncio
import contextlib
import ssl
import zlib
from collections.abc import Awaitable, Callable

import h11

from governor._network.proxy import compressed
from governor._network.proxy.heads import Endpoint, Failure, Headers, headers_to_pass_on, upgrade_headers
from governor._network.proxy.peer import HttpSide
from governor._network.proxy.secrets import Scrubber, Secrets
from governor._network.proxy.streams import Stream
from governor._network.proxy.tls import Tls, towards_agent, towards_servers
from governor._network.proxy.websocket import pass_frames
from governor._policy.hosts import canonical_host, split_port

_MOST_GATHERED_BYTES = 256 << 10
_GATHER_S = 1.0
_NOT_ASKED_FOR = (b"accept-encoding", b"sec-websocket-extensions", b"te")  # A compressed reply would hide a value.


async def intercept(
    near: Stream,
    far: Stream,
    early: bytes,
    target: Endpoint,
    secrets: Secrets,
    report: Callable[[Failure], Awaitable[None]],
) -> None:
    """`early` is what has come from the server already."""
    assert secrets.authority
    client = Tls(near, towards_agent(secrets.authority, target.host), b"")
    await client.shake_hands()
    try:
        server = await _checked_server(far, early, target, secrets)
    except Failure as failure:
        await report(failure)
        await client.write(failure.reply())
        await client.say_goodbye()
    else:
        await _Interception(client, server, target, secrets).serve()
    far.close()
    await near.linger()


async def _checked_server(far: Stream, early: bytes, target: Endpoint, secrets: Secrets) -> Tls:
    server = Tls(far, towards_servers(secrets.trusted), early, target.host)
    try:
        await server.shake_hands()
    except ssl.SSLCertVerificationError as error:
        why = f"has a bad certificate ({error.verify_message}). To trust its authority, set SSL_CERT_FILE outside"
        raise Failure(502, f"{target.authority} {why}.") from None
    except OSError:
        raise Failure(502, f"{target.authority} is a secret's host, and did not answer with TLS.") from None
    return server


class _Interception:
    def __init__(self, client: Tls, server: Tls, target: Endpoint, secrets: Secrets) -> None:
        self._client, self._server = HttpSide(client, h11.SERVER), HttpSide(server, h11.CLIENT)
        self._target, self._secrets = target, secrets
        self._names = secrets.names_for(target.host, target.port)
        self._has_replied = asyncio.Event()
        self._method = b""

    async def serve(self) -> None:
        client = self._client
        ways = [asyncio.create_task(self._carry_requests()), asyncio.create_task(self._carry_replies())]
        try:
            done, _ = await asyncio.wait(ways, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for way in ways:
                way.cancel()
        error = next(filter(None, [way.exception() for way in done]), None)
        if error and not isinstance(error, (Failure, OSError, h11.ProtocolError, zlib.error)):
            raise error
        if error and client.parser.our_state is h11.SEND_BODY:
            raise ConnectionResetError  # A clean end would let the agent take a part of the reply for all of it.
        if isinstance(error, Failure):
            await client.stream.write(error.reply())
        await client.stream.say_goodbye()

    async def _carry_requests(self) -> None:
        client, server = self._client, self._server
        while True:
            try:
                event = await client.receive()
            except h11.RemoteProtocolError as error:
                raise Failure(error.error_status_hint, f"The request can't be read: {error}.") from None
            events: list[h11.Event] = []
            while isinstance(event, (h11.Request, h11.Data, h11.EndOfMessage)):
                events.append(self._onward(event))
                event = None if isinstance(event, h11.EndOfMessage) else client.parser.next_event()
            if events:
                await self._send_up(events)
            elif client.parser.their_state is h11.SWITCHED_PROTOCOL:
                data = client.unread or await client.stream.read()
                while data:
                    await server.stream.write(data)
                    data = await client.stream.read()
                return
            elif event is h11.PAUSED:
                self._has_replied.clear()
                await self._has_replied.wait()
            else:
                return

    async def _send_up(self, events: list[h11.Event]) -> None:
        try:
            await self._server.send(*events)
        except OSError:
            await asyncio.Event().wait()  # The server may have refused the body, and its reply must still go down.
        self._start_next_cycle()

    def _onward(self, event: h11.Request | h11.Data | h11.EndOfMessage) -> h11.Event:
        if not isinstance(event, h11.Request):
            return event if isinstance(event, h11.Data) else h11.EndOfMessage()
        headers = [pair for pair in headers_to_pass_on(event) if pair[0].lower() not in _NOT_ASKED_FOR]
        host = next((value for name, value in headers if name.lower() == b"host"), b"")
        if not self._is_tunnels(host.decode("latin-1")) or event.target[:1] not in b"/*":
            raise Failure(421, f"This connection is for {self._target.authority}, and the request names another host.")
        if any(value.lower() == b"websocket" for _, value in upgrade_headers(event)):
            headers += [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
        headers = [*self._secrets.filled_in(headers, self._names), (b"Accept-Encoding", b"identity")]
        self._method = event.method
        target = self._secrets.filled_in_query(event.target, self._names)
        return h11.Request(method=event.method, target=target, headers=headers)

    def _is_tunnels(self, host_header: str) -> bool:
        try:
            host, port = split_port(host_header)
        except ValueError:
            return False
        return canonical_host(host) == self._target.host and port in (None, self._target.port)

    async def _carry_replies(self) -> None:
        client, server = self._client, self._server
        while isinstance(head := await self._next_head(), (h11.InformationalResponse, h11.Response)):
            headers = self._clean(headers_to_pass_on(head) + (upgrade_headers(head) if head.status_code == 101 else []))
            if isinstance(head, h11.Response):
                await self._carry_reply(head, headers)
                if h11.MUST_CLOSE in (client.parser.our_state, server.parser.their_state):
                    return None
                self._start_next_cycle()
            elif client.parser.their_http_version != b"1.0":
                await client.send(h11.InformationalResponse(status_code=head.status_code, headers=headers))
                if head.status_code == 101:
                    self._has_replied.set()
                    return await pass_frames(server.stream, client.stream, server.unread, self._secrets)
        return None

    async def _next_head(self) -> object:
        try:
            return await self._server.receive()
        except h11.RemoteProtocolError:
            if self._server.parser.trailing_data[1]:
                return None  # It has hung up. A client knows to try again when that happens on an idle connection.
            raise Failure(502, f"{self._target.authority} gave no HTTP response.") from None

    async def _carry_reply(self, head: h11.Response, headers: Headers) -> None:
        """The body keeps the server's framing and coding.

        A stand-in has another length than its value. So a short body is read whole before its length is sent on, and in
        a long one the stand-in is made to fit.
        """
        has_body = self._method != b"HEAD" and head.status_code not in (204, 304)
        coding = self._coding_of(headers) if has_body else None
        length = _length_in(headers)
        is_fixed = length is not None or head.status_code == 206  # A range's length is in Content-Range too.
        is_short = length is not None and length <= _MOST_GATHERED_BYTES
        body, is_whole = b"", False
        if has_body and head.status_code != 206 and (is_short or coding):
            body, is_whole = await self._gather()
        if is_whole:
            body = await self._clean_body(body, coding)
            headers = _with_length(headers, len(body))
        if has_body:  # h11 chooses chunks for a body with no length.
            headers = [pair for pair in headers if pair[0].lower() not in (b"transfer-encoding", b"trailer")]
        is_last = any(name == b"connection" and b"close" in value.lower() for name, value in head.headers)
        if is_last or head.http_version == b"1.0":
            headers.append((b"Connection", b"close"))
        reason = self._secrets.swaps.of_whole(head.reason)
        onward = h11.Response(status_code=head.status_code, reason=reason, headers=headers)
        if is_whole:
            await self._client.send(onward, *_data(body), h11.EndOfMessage())
        else:
            await self._client.send(onward)
            watch = compressed.Watch(self._secrets, self._client.stream.share) if coding else None
            await self._stream(body, watch, Scrubber(self._secrets, keeps_length=is_fixed or bool(coding)))

    async def _gather(self) -> tuple[bytes, bool]:
        """The start of the body, and whether that is all of it. A slow or a long one must pass as it comes."""
        body = bytearray()
        # The parser raises its error again for `_stream`, when the client has been sent what did come.
        with contextlib.suppress(TimeoutError, h11.RemoteProtocolError):
            async with asyncio.timeout(_GATHER_S):
                while len(body) <= _MOST_GATHERED_BYTES:
                    event = await self._server.receive()
                    if not isinstance(event, h11.Data):
                        return bytes(body), True
                    body += event.data
        return bytes(body), False

    async def _clean_body(self, body: bytes, coding: bytes | None) -> bytes:
        if not coding:
            return self._secrets.swaps.of_whole(body)
        try:
            body = await compressed.cleaned(body, coding, self._secrets, self._client.stream.share)
        except zlib.error:
            raise self._unreadable() from None
        return self._secrets.swaps_in_place.of_whole(body)  # A gzip member's header is not compressed.

    async def _stream(self, data: bytes, watch: compressed.Watch | None, scrubber: Scrubber) -> None:
        """Pass on `data`, and then the rest of the body."""
        client, server = self._client, self._server
        event: object = None
        while True:
            clean = scrubber.feed(await watch.feed(data) if watch else data)
            if isinstance(event, h11.EndOfMessage):
                clean += scrubber.feed(watch.finish() if watch else b"") + scrubber.finish()
                return await client.send(*_data(clean), h11.EndOfMessage())
            await client.send(*_data(clean))
            event = await server.receive()
            parts = []
            while isinstance(event, h11.Data):
                parts.append(event.data)
                event = server.parser.next_event()
            data = b"".join(parts)

    def _coding_of(self, headers: Headers) -> bytes | None:
        codings = [value.lower() for name, value in headers if name.lower() == b"content-encoding"]
        if codings in ([], [b"identity"]):
            return None
        if len(codings) == 1 and codings[0] in compressed.CODINGS:
            return codings[0]
        raise self._unreadable()

    def _unreadable(self) -> Failure:
        why = "compressed its reply unasked, in a way that can't be checked for secrets"
        return Failure(502, f"{self._target.authority} {why}.")

    def _clean(self, headers: Headers) -> Headers:
        clean = self._secrets.swaps.of_whole
        return [(clean(name), clean(value)) for name, value in headers]

    def _start_next_cycle(self) -> None:
        parsers = (self._client.parser, self._server.parser)
        if all(parser.our_state is parser.their_state is h11.DONE for parser in parsers):
            for parser in parsers:
                parser.start_next_cycle()
            self._has_replied.set()


def _length_in(headers: Headers) -> int | None:
    return next((int(value) for name, value in headers if name.lower() == b"content-length"), None)


def _with_length(headers: Headers, length: int) -> Headers:
    return [(name, b"%d" % length if name.lower() == b"content-length" else value) for name, value in headers]


def _data(body: bytes) -> list[h11.Data]:
    """An empty chunk would end the body."""
    return [h11.Data(data=body)] if body else []
