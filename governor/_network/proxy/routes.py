"""Deciding whether a place may be reached, and connecting to it. Every outward connection starts here."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Sequence

import h11

from governor._network.addresses import BOX, BOX_V6, FOR_NAMES
from governor._network.proxy.heads import Endpoint, Failure, HostDown, Refusal
from governor._network.proxy.lookups import Answer, Lookups
from governor._network.proxy.peer import HttpSide
from governor._network.proxy.streams import BoxTurns, Stream, tune
from governor._network.upstream import Upstream, Upstreams
from governor._policy.hosts import AllowList, address_of, forbidden_kind, join_port
from governor._protocol.proxying import Rules

_MADE_UP = (FOR_NAMES, BOX.network, BOX_V6.network)
_CONNECT_S = 30.0
_BEFORE_NEXT_ADDRESS_S = 2.0


class Routes:
    def __init__(self, share: BoxTurns) -> None:
        self.allowed = AllowList(())
        self.upstreams = Upstreams({})
        self.lookups = Lookups()
        self._share = share

    def follow(self, rules: Rules) -> None:
        self.allowed = AllowList(rules.reachable)
        self.upstreams = Upstreams(rules.callers_proxies)

    def check(self, target: Endpoint, answer: Answer | None) -> None:
        """Raise a Refusal unless the place may be reached. Without an answer, only its name is checked."""
        kind = forbidden_kind(target.host)
        if kind:
            raise Refusal(target, f"is {kind} address, which allow_hosts never opens")
        address = address_of(target.host)
        if address and any(address in network for network in _MADE_UP):
            raise Refusal(target, "is an address of the sandbox's gateway that stands for no name")
        match = self.allowed.match(target.host, target.port)
        if not match:
            raise Refusal(target, "is not in this sandbox's allow_hosts")
        verb = "is" if address else "resolves to"
        if answer and answer.forbidden:
            raise Refusal(target, f"{verb} {answer.forbidden} address, which allow_hosts never opens")
        if answer and answer.inner and match == "wildcard":
            raise Refusal(target, f"{verb} {answer.inner} address, so allow_hosts must list it by name")

    def needs_lookup(self, name: str) -> bool:
        """Whether a query for the name has to wait for the host's resolver."""
        return self.allowed.has_name(name) and not self.lookups.recent(name)

    def may_be_known_upstream(self, name: str) -> bool:
        return any(self.upstreams.choose(name, port) for port in (80, 443))

    async def connect(self, target: Endpoint, answer: Answer, upstream: Upstream | None) -> tuple[Stream, bytes]:
        """Return a connection to the place, at an address that was checked, and what has already come from there."""
        if upstream is None:
            return await self._dial(target.authority, answer, target.port, HostDown), b""
        if answer.addresses and answer.addresses[0] != target.host:
            try:
                return await self._tunnel_through(upstream, join_port(answer.addresses[0], target.port))
            except _TurnedDown:
                pass  # Many proxies keep a list of names of their own, and so take no address.
        return await self._tunnel_through(upstream, target.authority)

    async def dial_upstream(self, upstream: Upstream) -> Stream:
        answer = await self.lookups.resolve(upstream.host)
        return await self._dial("The caller's own proxy", answer, upstream.port, Failure)

    async def _dial(self, what: str, answer: Answer, port: int, failure: type[Failure]) -> Stream:
        if not answer.addresses:
            raise failure(502, f"{what} could not be looked up: {answer.error}.")
        try:
            return await dial(self._share, answer.addresses, port)
        except TimeoutError:
            raise failure(504, f"{what} did not answer.") from None
        except OSError as error:
            raise failure(502, f"{what} could not be reached: {error.strerror}.") from None

    async def _tunnel_through(self, upstream: Upstream, authority: str) -> tuple[Stream, bytes]:
        peer = HttpSide(await self.dial_upstream(upstream), h11.CLIENT)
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
