"""Deciding whether a place may be reached, and connecting to it. Every outward connection starts here."""

from __future__ import annotations

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable, Sequence

import h11

from governor._network.proxy.heads import Failure, Headers, Refusal, RequestTarget
from governor._network.proxy.peer import HttpSide
from governor._network.proxy.resolver import Answer, Resolver
from governor._network.proxy.streams import BoxTurns, Stream, tune
from governor._network.upstream import Upstream, Upstreams
from governor._policy.hosts import AllowList, address_of, forbidden_kind, join_port

Dial = Callable[[Sequence[str], int], Awaitable[Stream]]

_OWN = {"localhost": ["127.0.0.1", "::1"], "0.0.0.0": ["127.0.0.1"], "127.0.0.1": ["127.0.0.1"], "::1": ["::1"]}
_CONNECT_S = 30.0
_BEFORE_NEXT_ADDRESS_S = 2.0


class Routes:
    def __init__(self, share: BoxTurns, allowed: AllowList, upstreams: Upstreams, dial_inside: Dial) -> None:
        self._dial_inside = dial_inside
        self._share = share
        self._allowed = allowed
        self._upstreams = upstreams
        self._resolver = Resolver()

    async def for_request(self, target: RequestTarget) -> tuple[Stream, Headers | None]:
        """A connection to send a plain request on. If it leads to the caller's proxy, also the headers for that."""
        if own := await self._own_server(target):
            return own, None
        answer = await self._check(target)
        if upstream := self._upstreams.choose(target.host, target.port, is_tunnel=False):
            return await self._dial_upstream(upstream), upstream.credentials
        return await self._dial(target.authority, answer, target.port), None

    async def for_tunnel(self, target: RequestTarget) -> tuple[Stream, bytes]:
        """A connection to the place itself, and what has already come from there."""
        if own := await self._own_server(target):
            return own, b""
        answer = await self._check(target)
        upstream = self._upstreams.choose(target.host, target.port, is_tunnel=True)
        if upstream is None:
            return await self._dial(target.authority, answer, target.port), b""
        if answer.addresses and answer.addresses[0] != target.host:
            try:
                return await self._tunnel_through(upstream, join_port(answer.addresses[0], target.port))
            except _TurnedDown:
                pass  # Many proxies keep a list of names of their own, and so take no address.
        return await self._tunnel_through(upstream, target.authority)

    async def _own_server(self, target: RequestTarget) -> Stream | None:
        """Some clients ignore no_proxy, and no spelling of it suits all the others. So these lead back into the box."""
        host, name = target.host, os.uname().nodename.lower()
        is_by_name = host in (name, f"{name}.localdomain") and not self._allowed.match(host, target.port)
        if not is_by_name and host not in _OWN:
            return None
        try:
            return await self._dial_inside(_OWN.get(host, ["127.0.1.1"]), target.port)
        except OSError:
            if is_by_name:
                raise Failure(502, f"Nothing in this sandbox listens on {target.authority}.") from None
            return None  # Then the host's loopback was probably meant, and the refusal says so.

    async def _check(self, target: RequestTarget) -> Answer:
        """Raise a Refusal, or give the only addresses to dial. A name that isn't allowed is never looked up."""
        host, port = target.host, target.port
        if kind := forbidden_kind(host):
            raise Refusal(host, port, f"is {kind} address, which allow_hosts never opens")
        if not (match := self._allowed.match(host, port)):
            raise Refusal(host, port, "is not in this sandbox's allow_hosts")
        answer = await self._resolve(host)
        if answer.forbidden:
            raise Refusal(host, port, f"resolves to {answer.forbidden} address, which allow_hosts never opens")
        if answer.inner and match == "wildcard":
            raise Refusal(host, port, f"resolves to {answer.inner} address, so allow_hosts must list it by name")
        return answer

    async def _resolve(self, host: str) -> Answer:
        return Answer((host,)) if address_of(host) else await self._resolver.resolve(host)

    async def _dial(self, what: str, answer: Answer, port: int) -> Stream:
        if not answer.addresses:
            raise Failure(502, f"{what} could not be looked up: {answer.error}.")
        try:
            return await dial(self._share, answer.addresses, port)
        except TimeoutError:
            raise Failure(504, f"{what} did not answer.") from None
        except OSError as error:
            raise Failure(502, f"{what} could not be reached: {error.strerror}.") from None

    async def _dial_upstream(self, upstream: Upstream) -> Stream:
        return await self._dial("The caller's own proxy", await self._resolve(upstream.host), upstream.port)

    async def _tunnel_through(self, upstream: Upstream, authority: str) -> tuple[Stream, bytes]:
        peer = HttpSide(await self._dial_upstream(upstream), h11.CLIENT)
        try:
            headers = [(b"Host", authority.encode()), *upstream.credentials]
            await peer.send(h11.Request(method="CONNECT", target=authority, headers=headers), h11.EndOfMessage())
            async with asyncio.timeout(_CONNECT_S):
                while not isinstance(reply := await peer.receive(), h11.Response):
                    pass
            if reply.status_code >= 300:
                raise _TurnedDown(502, f"The caller's own proxy answered {reply.status_code} for {authority}.")
        except BaseException as error:
            peer.stream.close()
            if isinstance(error, (OSError, h11.ProtocolError)):
                raise Failure(502, f"The caller's own proxy gave no answer for {authority}.") from None
            raise
        return peer.stream, peer.unread


class _TurnedDown(Failure):
    """The caller's proxy would not open a tunnel."""


async def dial(share: BoxTurns, addresses: Sequence[str], port: int) -> Stream:
    """Connect to the first of these addresses that answers."""
    errors: list[OSError] = []
    for address in addresses:
        try:
            sock = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
            return await connect(share, sock, address, port, is_last=address == addresses[-1])
        except OSError as error:
            errors.append(error)
    raise errors[0]


async def connect(share: BoxTurns, sock: socket.socket, address: str, port: int, is_last: bool = True) -> Stream:
    stream = Stream(share, tune(sock))
    try:
        await stream.connect((address, port), _CONNECT_S if is_last else _BEFORE_NEXT_ADDRESS_S)
    except BaseException:
        stream.close()
        raise
    return stream
