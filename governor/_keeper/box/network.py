"""What a box's commands can reach: the openings of its closed network, and the private networks that it is on."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from governor import errors
from governor._keeper.command.roster import Roster
from governor._keeper.processes.peers import Peer
from governor._keeper.processes.site import Site
from governor._linux.namespaces import Namespaces
from governor._linux.waiting import Steps, until
from governor._policy.hosts import OPENINGS
from governor._protocol.messages import Error, Join, Members, OwnNetwork, Value
from governor._protocol.proxying import Rules
from governor._protocol.specs import BoxSpec, Policy

if TYPE_CHECKING:  # It is slow to import and many keepers never need it, so it is imported where it is made.
    from governor._network.proxy_link import ProxyLink


class _Membership(NamedTuple):
    peer: Peer  # The box is on the network for as long as this connection is open.
    subnet: str
    members: dict[str, list[str]]


class BoxNetwork:
    def __init__(self, spec: BoxSpec, site: Site, roster: Roster) -> None:
        self.policy = spec.policy  # This follows live changes to the openings.
        self.link: ProxyLink | None = None  # Only a box that has needed the proxy has one.
        self._spec = spec
        self._site = site
        self._roster = roster
        self._callers_proxies = spec.callers_proxies or {}
        self._namespaces: dict[str, int] = {}
        self._memberships: dict[str, _Membership] = {}  # The key is the network's id.
        self._cards_added = 0
        self._is_changing = False

    @property
    def enforced(self) -> dict[str, str]:
        return {name: "proxy" for name in (*OPENINGS, "secrets") if getattr(self.policy, name)}

    @property
    def is_busy(self) -> bool:
        return self._is_changing

    def status(self) -> dict[str, Any]:
        return {name: list(getattr(self.policy, name)) for name in OPENINGS}

    def prepare(self) -> Steps[None]:
        """Start the proxy, if the policy needs it, so that a failure to do so comes before the box is built."""
        if self.policy.has_openings:
            yield from self._linked().connect()

    def open(self, namespaces: Namespaces) -> Steps[None]:
        """Make the policy's openings in the box's namespace, if it has a network of its own."""
        if "net" in namespaces:
            self._namespaces.update({kind: os.dup(namespaces[kind]) for kind in ("owner", "net") if kind in namespaces})
        if self.policy.has_openings:
            yield from self._linked().change(self._rules(self.policy))

    def catch_up(self) -> Steps[None]:
        """Wait until all that has been refused so far is in the commands' findings."""
        if self.link:
            yield from self.link.catch_up()

    def close(self) -> None:
        if self.link:
            self.link.close()
        while self._namespaces:
            os.close(self._namespaces.popitem()[1])

    def link_for(self, what: str) -> ProxyLink:
        """Return the link to the proxy. Raise, naming `what`, if the box has no network of its own."""
        if not self.policy.deny_network:
            raise errors.SandboxPolicyError(
                f"{what} is an opening in a closed network. Without deny_network, the network is the host's already."
            )
        if not self._namespaces:
            raise errors.SandboxNotAvailable(f"{what} needs bubblewrap, and the isolation here is only Landlock.")
        return self._linked()

    def change(self, openings: Mapping[str, Any], alongside: Steps[None] | None) -> Steps[None]:
        """Change the openings and take the steps `alongside`. If either fails, neither changes anything."""
        link = self.link_for(" or ".join(openings))
        with (yield from self._turn()):
            policy = self.policy._replace(**openings)
            rules = self._rules(policy)
            try:
                yield from link.change(rules, alongside)
            finally:
                if link.rules is rules:
                    self.policy = policy

    def set_secret(self, name: str, value: bytes) -> Steps[None]:
        with (yield from self._turn()):
            yield from self._linked().set_secret(name, value)

    def serve(self, peer: Peer, request: Join | Members | OwnNetwork) -> Steps[None]:
        try:
            with (yield from self._turn()):
                if isinstance(request, Join):
                    yield from self._join(peer, request)
                elif isinstance(request, Members):
                    yield from self._follow_members(request)
                    peer.tell(Value())
                else:
                    yield from self._adopt(peer, request)
        except errors.EXPECTED as error:
            peer.tell(Error.of(error))

    def note_leaving(self, peer: Peer) -> None:
        for network_id, membership in self._memberships.items():
            if membership.peer is peer:
                self._site.loop.add(self.serve(peer, Members(network_id, None)))

    def _turn(self) -> Steps[contextlib.AbstractContextManager[None]]:
        """Wait until no other change is under way. The turn lasts for the block that this is the context of."""

        @contextlib.contextmanager
        def turn() -> Iterator[None]:
            self._is_changing = True
            try:
                yield
            finally:
                self._is_changing = False
                self._site.loop.stir()

        yield from until(lambda: not self._is_changing)
        return turn()

    def _join(self, peer: Peer, request: Join) -> Steps[None]:
        """Hand the peer all that it needs in order to give the box a card. The gateway is for its resolver."""
        from ipaddress import IPv4Network

        from governor._network import bridge, gateway

        link = self.link_for("A Network")
        for membership in self._memberships.values():
            if IPv4Network(membership.subnet).overlaps(IPv4Network(request.subnet)):
                raise errors.SandboxPolicyError(
                    f"The sandbox is on a network with the subnet {membership.subnet}, which overlaps "
                    f"{request.subnet}. Give one of the two networks another subnet."
                )
        yield from link.connect()
        to_box = (yield from link.opened_gateway()).to_box
        with contextlib.ExitStack() as stack:
            fds = [self._namespaces["net"], to_box.fileno()]
            if request.needs_bridge:
                fds.append(stack.enter_context((yield from bridge.make_bridge())).fileno())
            if peer.is_there:
                self._cards_added += 1
                self._memberships[request.network_id] = _Membership(peer, request.subnet, {})
                peer.tell(Value(gateway.CARD_INDEX + self._cards_added), fds)

    def _follow_members(self, request: Members) -> Steps[None]:
        membership = self._memberships.get(request.network_id)
        if not membership:
            return
        if request.members is None:
            del self._memberships[request.network_id]
        else:
            self._memberships[request.network_id] = membership._replace(members=request.members)
        yield from self._linked().change(self._rules(self.policy))

    def _adopt(self, peer: Peer, request: OwnNetwork) -> Steps[None]:
        """Give a gateway to the network namespace that a build, which has no isolation of ours, has made itself."""
        namespaces = dict(zip(("owner", "net"), peer.connection.take_fds(2), strict=True))
        try:
            self.policy = self.policy._replace(
                deny_network=True, allow_hosts=request.allow_hosts, host_ports=request.host_ports
            )
            self._callers_proxies = request.callers_proxies
            yield from self.open(namespaces)
        finally:
            for fd in namespaces.values():
                os.close(fd)
        peer.tell(Value())

    def _rules(self, policy: Policy) -> Rules:
        members: dict[str, list[str]] = {}
        for membership in self._memberships.values():
            members = membership.members | members  # The network that was joined first has the last word.
        callers_proxies = self._callers_proxies if policy.reachable else {}
        return Rules(policy.reachable, policy.host_ports, callers_proxies, members)

    def _linked(self) -> ProxyLink:
        if not self.link:
            from governor._network.proxy_link import ProxyLink

            site = self._site
            self.link = ProxyLink(self._spec, site.loop, site.door, self._namespaces, self._roster.note_report)
        return self.link
