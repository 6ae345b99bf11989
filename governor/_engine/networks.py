"""An engine's networks, and which of them each container is on.

A network that a client makes is a `Network`. The default one, `bridge`, is only a way out: its containers don't reach
each other. A container's record has its settings for each of its networks, by the network's name.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Iterator
from ipaddress import IPv4Network
from typing import TYPE_CHECKING

from governor._client.sandbox_core import allow_only
from governor._client.steps import drive_async
from governor._engine import fields
from governor._engine.errors import BadRequest, Conflict, Forbidden, NotFound, refusal
from governor._engine.fields import Json, field, objects
from governor._engine.times import rfc3339
from governor._policy.hosts import address_of, canonical_host
from governor._store.disk import write_whole
from governor._text.names import printable, quoted
from governor.errors import EXPECTED
from governor.network import AsyncNetwork
from governor.policy import reachable_hosts
from governor.sandbox_async import AsyncSandbox

if TYPE_CHECKING:
    from governor._engine.container import Container
    from governor._engine.engine import Engine

_BUILT_IN = {"bridge": "bridge", "host": "host", "none": "null"}  # Each name has its driver.
_CLOSING_OPTIONS = ("com.docker.network.bridge.enable_icc", "com.docker.network.bridge.enable_ip_masquerade")


class DockerNetwork:
    """`settings` is what `docker network inspect` shows, without its containers."""

    def __init__(self, settings: Json) -> None:
        self.settings = settings
        self.id: str = settings["Id"]
        self.name: str = settings["Name"]
        self.addresses: dict[str, str] = {}  # These are those of its running containers, by id.
        self._pool: Json = next(iter(settings["IPAM"]["Config"]), {})
        self.private = None if self.name in _BUILT_IN else AsyncNetwork(self._pool.get("Subnet"))

    @property
    def is_way_out(self) -> bool:
        return self.name != "none" and not self.settings["Internal"]

    @property
    def prefix_length(self) -> int:
        return IPv4Network(self.private.subnet).prefixlen if self.private else 0

    def check_address(self, address: str) -> None:
        subnet = self._pool.get("Subnet")
        if not subnet:
            raise BadRequest(f"An address can be chosen only on a network that was given a subnet, unlike {self.name}.")
        if _parsed_range(address).network_address not in IPv4Network(subnet):
            raise BadRequest(f"The address {printable(address)} is not in the subnet of {self.name}, {subnet}.")

    async def join(self, container_id: str, sandbox: AsyncSandbox, names: list[str], address: str) -> None:
        if not self.private:
            self.addresses[container_id] = ""
            return
        self.addresses[container_id] = address or self._free_address(self.private.subnet)
        try:
            await self.private.connect(sandbox, aliases=names, address=self.addresses[container_id])
        except BaseException:
            del self.addresses[container_id]
            raise

    async def leave(self, container_id: str, sandbox: AsyncSandbox) -> None:
        if self.private and container_id in self.addresses:
            with contextlib.suppress(*EXPECTED):  # A sandbox that has ended is off the network already.
                await self.private.disconnect(sandbox)
        self.addresses.pop(container_id, None)

    def _free_address(self, subnet: str) -> str:
        gateway = self._pool.get("Gateway") or str(IPv4Network(subnet)[1])
        taken = {gateway, *self.addresses.values(), *field(self._pool, "AuxiliaryAddresses", dict).values()}
        for address in map(str, IPv4Network(self._pool.get("IPRange") or subnet).hosts()):
            if address not in taken:
                return address
        raise Conflict(f"The network {self.name} has no free address. Give it a larger subnet.")


class Networks:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._by_name: dict[str, DockerNetwork] = {}
        for name, driver in _BUILT_IN.items():
            network_id = hashlib.sha256(name.encode()).hexdigest()
            self._by_name[name] = DockerNetwork(_settings_from({"Name": name}) | {"Id": network_id, "Driver": driver})

    def __iter__(self) -> Iterator[DockerNetwork]:
        return iter(list(self._by_name.values()))

    def get(self, name_or_id: str) -> DockerNetwork:
        name = "bridge" if name_or_id == "default" else name_or_id
        if name in self._by_name:
            return self._by_name[name]
        found = [network for network in self if name and network.id.startswith(name)]
        if len(found) != 1:
            raise NotFound(f"network {printable(name)} not found")
        return found[0]

    def of(self, container: Container) -> list[DockerNetwork]:
        """Raises if one has been removed since the container was put on it."""
        return [self.get(name) for name in container.record.networks]

    def has_way_out(self, container: Container) -> bool:
        return any(network.is_way_out for network in self if network.name in container.record.networks)

    def create(self, body: Json) -> DockerNetwork:
        settings = _settings_from(body)
        name = settings["Name"]
        if name in (*_BUILT_IN, "default"):
            raise Forbidden(f"{name} is a pre-defined network and cannot be created. Choose another name.")
        if name in self._by_name:
            raise Conflict(f"network with name {printable(name)} already exists")
        network = DockerNetwork(settings)
        self._by_name[name] = network
        self._note(network, "create")
        return network

    async def remove(self, network: DockerNetwork) -> None:
        if not network.private:
            raise Forbidden(f"{network.name} is a pre-defined network and cannot be removed")
        if network.addresses:
            raise Forbidden(f"network {network.name} id {network.id} has active endpoints. Stop its containers first.")
        if self._by_name.pop(network.name, None):
            self._note(network, "destroy")
        await network.private.close()

    def checked_endpoint(self, network: DockerNetwork, given: Json) -> Json:
        """Return a container's settings for this network."""
        addresses = field(given, "IPAMConfig", dict)
        for name, value in (("MacAddress", given), ("IPv6Address", addresses), ("LinkLocalIPs", addresses)):
            if value.get(name):
                raise refusal(f"A container's own {name}")
        if field(addresses, "IPv4Address", str):
            network.check_address(addresses["IPv4Address"])
        for name in ("Aliases", "Links"):
            if fields.words(given, name) and not network.private:
                raise BadRequest(f"{name} need a network of your own, unlike {network.name}. Create one.")
        return {
            "IPAMConfig": addresses or None,
            "Links": fields.words(given, "Links") or None,
            "Aliases": fields.words(given, "Aliases") or None,
            "DriverOpts": fields.labels(given, "DriverOpts") or None,
        }

    async def connect(self, container: Container, network: DockerNetwork, given: Json) -> None:
        """Call this and `disconnect` under the container's lock."""
        endpoints = container.record.networks
        if shares_network(container.record.host_config) or {"host", "none"} & {network.name, *endpoints}:
            raise BadRequest("A container can't be on `host`, `none` or another container's network and on one more.")
        if network.name in endpoints and container.sandbox:
            raise Forbidden(f"endpoint with name {container.name} already exists in network {network.name}")
        endpoint = self.checked_endpoint(network, given)
        if container.sandbox and endpoint["Links"]:
            raise refusal("Links for a container that is running")
        had_way_out = self.has_way_out(container)
        if container.sandbox:
            await self.join(container, container.sandbox, network, endpoint)
        endpoints[network.name] = endpoint
        await self._follow_way_out(container, had_way_out)

    async def disconnect(self, container: Container, network: DockerNetwork) -> None:
        if network.name not in container.record.networks:
            raise Forbidden(f"container {container.id} is not connected to network {network.name}")
        if network.name == "host":
            raise Forbidden("A container can't be disconnected from the host's network. Create it on another.")
        had_way_out = self.has_way_out(container)
        del container.record.networks[network.name]
        if container.sandbox:
            await self.leave(container, container.sandbox, network)
        await self._follow_way_out(container, had_way_out)

    async def join(self, container: Container, sandbox: AsyncSandbox, network: DockerNetwork, endpoint: Json) -> None:
        names = [name for name in names_of(container, endpoint) if canonical_host(name) and not address_of(name)]
        await network.join(container.id, sandbox, names, (endpoint["IPAMConfig"] or {}).get("IPv4Address") or "")
        self._announce(network, "connect", container=container.id)

    async def leave(self, container: Container, sandbox: AsyncSandbox, network: DockerNetwork) -> None:
        if container.id in network.addresses:
            await network.leave(container.id, sandbox)
            self._announce(network, "disconnect", container=container.id)

    def description_of(self, network: DockerNetwork) -> Json:
        members = {}
        for container in self._engine.containers:
            if container.id in network.addresses:
                address = network.addresses[container.id]
                shown = f"{address}/{network.prefix_length}" if address else ""
                members[container.id] = {"Name": container.name, "IPv4Address": shown, "IPv6Address": ""}
        ipam = network.settings["IPAM"]
        if network.private and not ipam["Config"]:
            ipam = ipam | {"Config": [{"Subnet": network.private.subnet}]}
        return network.settings | {"IPAM": ipam, "Containers": members}

    def settings_of(self, container: Container) -> Json:
        """Its NetworkSettings, without the ports."""
        shown = {}
        for name, endpoint in container.record.networks.items():
            network = self._by_name.get(name)
            address = network.addresses.get(container.id, "") if network else ""
            shown[name] = endpoint | {
                "NetworkID": network.id if network else "",
                "IPAddress": address,
                "IPPrefixLen": network.prefix_length if network and address else 0,
                "Gateway": "",
                "MacAddress": "",
                "DNSNames": names_of(container, endpoint) if address else None,
            }
        return {"IPAddress": "", "Gateway": "", "Networks": shown}

    def load(self) -> None:
        """Take over the networks of the last engine that had this folder."""
        with contextlib.suppress(FileNotFoundError, ValueError), open(self._file) as file:
            for settings in json.load(file):
                self._by_name[settings["Name"]] = DockerNetwork(settings)

    async def close(self) -> None:
        for network in self:
            if network.private:
                await network.private.close()

    @property
    def _file(self) -> str:
        return f"{self._engine.folder.path}/networks.json"

    async def _follow_way_out(self, container: Container, had_way_out: bool) -> None:
        container.save()
        has_way_out = self.has_way_out(container)
        if container.sandbox and has_way_out != had_way_out:
            policy = self._engine.policy
            await container.sandbox.update(host_ports=policy.host_ports if has_way_out else ())
            await drive_async(allow_only(container.sandbox, reachable_hosts(policy) if has_way_out else ()))

    def _note(self, network: DockerNetwork, action: str) -> None:
        if self._engine.folder.lasts:
            write_whole(self._file, json.dumps([one.settings for one in self if one.private]).encode())
        self._announce(network, action)

    def _announce(self, network: DockerNetwork, action: str, **attributes: str) -> None:
        known_as = {"name": network.name, "type": network.settings["Driver"]}
        self._engine.events.add("network", action, network.id, known_as | attributes)


def shares_network(host_config: Json) -> str:
    """The name or the id of the container whose network it has, or nothing."""
    kind, _, name = field(host_config, "NetworkMode", str).partition(":")
    return name if kind == "container" else ""


def names_of(container: Container, endpoint: Json) -> list[str]:
    config = container.record.config
    names = [container.name, *(endpoint["Aliases"] or ()), container.id[:12], config["Hostname"]]
    if config["Domainname"]:
        names.append(f"{config['Hostname']}.{config['Domainname']}")
    return list(dict.fromkeys(names))


def _settings_from(body: Json) -> Json:
    ipam = field(body, "IPAM", dict)
    pools = [{key: value for key, value in pool.items() if value} for pool in objects(ipam, "Config")]
    options = fields.labels(body, "Options")
    if not field(body, "Name", str).strip():
        raise BadRequest("A network needs a Name.")
    for what, given, served in (("driver", body, "bridge"), ("IPAM driver", ipam, "default")):
        if field(given, "Driver", str) not in ("", served):
            raise refusal(f"The network {what} {quoted(given['Driver'])}")
    for name in ("EnableIPv6", "Ingress", "ConfigOnly", "ConfigFrom"):
        if body.get(name) and body[name] != {"Network": ""}:
            raise refusal(f"A network with {name}")
    for name in _CLOSING_OPTIONS:
        if options.get(name, "true").lower() not in ("true", "1"):
            raise refusal(f"The network option {name}")
    if len(pools) > 1:
        raise refusal("A network with several subnets")
    for pool in pools:
        subnet = _parsed_range(field(pool, "Subnet", str))
        if pool.get("IPRange") and not _parsed_range(field(pool, "IPRange", str)).subnet_of(subnet):
            raise BadRequest(f"The IPRange {pool['IPRange']} is not in the subnet {subnet}.")
    return {
        "Name": body["Name"],
        "Id": os.urandom(32).hex(),
        "Created": rfc3339(time.time_ns()),
        "Scope": "local",
        "Driver": "bridge",
        "EnableIPv6": False,
        "IPAM": {"Driver": "default", "Options": None, "Config": pools},
        "Internal": field(body, "Internal", bool),
        "Attachable": field(body, "Attachable", bool),
        "Ingress": False,
        "Options": options,
        "Labels": fields.labels(body),
    }


def _parsed_range(text: str) -> IPv4Network:
    try:
        return IPv4Network(text)
    except ValueError:
        raise BadRequest(f"{quoted(text)} is no IPv4 address or range. Write one such as 172.20.0.0/24.") from None
