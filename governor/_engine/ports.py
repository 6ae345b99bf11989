"""Published ports. A sandbox publishes each port once, on the loopback. Any other binding is relayed to that."""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import os
import re
from functools import partial
from typing import NamedTuple

from governor._engine.errors import ApiError, BadRequest
from governor._engine.fields import Json, field, objects
from governor._text.names import quoted
from governor.errors import SandboxNotAvailable, SandboxPolicyError
from governor.sandbox_async import AsyncSandbox

_LOOPBACK = "127.0.0.1"
_PORT = re.compile(r"(\d{1,5})(?:/(tcp|udp|sctp))?")
_HOST_PORTS = re.compile(r"(\d{1,5})(?:-(\d{1,5}))?")
_LAST_PORT = 65535


class Binding(NamedTuple):
    port: int
    host_address: str
    host_ports: range  # The first that is free is taken. Port 0 stands for any.


def bindings_in(config: Json, host_config: Json) -> list[Binding]:
    """A binding that names no address is on the loopback, so that a task is not served to the host's whole network."""
    bindings = []
    given = field(host_config, "PortBindings", dict)
    for name in given:
        match = _PORT.fullmatch(name)
        if not match or not 0 < int(match[1]) <= _LAST_PORT:
            raise BadRequest(f"invalid port specification: {quoted(name)}. Write one such as 8000/tcp.")
        if match[2] not in (None, "tcp"):
            raise BadRequest(f"Governor publishes only TCP ports, not {name} (PortBindings). Leave that one out.")
        bindings += [_binding(int(match[1]), place) for place in objects(given, name) or [{}]]
    if field(host_config, "PublishAllPorts", bool):
        bound = {binding.port for binding in bindings}
        bindings += [_binding(port, {}) for port in _exposed_tcp_ports(config) if port not in bound]
    return bindings


async def publish(sandbox: AsyncSandbox, bindings: list[Binding], undo: contextlib.AsyncExitStack) -> Json:
    """Return the ports as `docker inspect` shows them."""
    shown: Json = {}
    for binding in bindings:
        places = shown.setdefault(f"{binding.port}/tcp", [])
        if binding.host_address == _LOOPBACK and len(binding.host_ports) == 1 and not places:
            host_port = await _publish_directly(sandbox, binding)
        else:
            server = await _listen(binding, await sandbox.publish(binding.port))
            undo.callback(server.close)
            host_port = server.sockets[0].getsockname()[1]
        places.append({"HostIp": binding.host_address, "HostPort": str(host_port)})
    return shown


async def _publish_directly(sandbox: AsyncSandbox, binding: Binding) -> int:
    try:
        return await sandbox.publish(binding.port, host_port=binding.host_ports[0] or None)
    except (SandboxPolicyError, SandboxNotAvailable) as error:
        raise ApiError(f"Bind for {_LOOPBACK}:{binding.host_ports[0]} failed: {error}") from None


def _exposed_tcp_ports(config: Json) -> list[int]:
    matches = map(_PORT.fullmatch, config["ExposedPorts"] or ())
    return [int(match[1]) for match in matches if match and match[2] in (None, "tcp")]


def _binding(port: int, place: Json) -> Binding:
    address = field(place, "HostIp", str) or _LOOPBACK
    try:
        ipaddress.ip_address(address)
    except ValueError:
        raise BadRequest(f"HostIp takes an address of this host, not {quoted(address)}.") from None
    match = _HOST_PORTS.fullmatch(field(place, "HostPort", str) or "0")
    host_ports = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
    if not host_ports or host_ports[-1] > _LAST_PORT:
        raise BadRequest(f"invalid port specification: {quoted(place['HostPort'])}. Give a port, or a range of them.")
    return Binding(port, address, host_ports)


async def _listen(binding: Binding, published_port: int) -> asyncio.Server:
    for host_port in binding.host_ports:
        try:
            return await asyncio.start_server(partial(_relay, published_port), binding.host_address, host_port)
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno else str(error)
    raise ApiError(f"Bind for {binding.host_address}:{host_port} failed: {reason}. Choose another port.")


async def _relay(published_port: int, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
    with contextlib.closing(to_client), contextlib.suppress(OSError, asyncio.CancelledError):
        from_sandbox, to_sandbox = await asyncio.open_connection(_LOOPBACK, published_port)
        with contextlib.closing(to_sandbox):
            await asyncio.gather(_carry(from_client, to_sandbox), _carry(from_sandbox, to_client))


async def _carry(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    try:
        while not source.at_eof():
            sink.write(await source.read(1 << 16))
            await sink.drain()
        sink.write_eof()
    except OSError:
        sink.transport.abort()
