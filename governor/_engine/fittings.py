"""What a container's sandbox has beyond its limits: its mounts, its networks, its names and its capabilities."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING

from governor._client.files import hold_namespaces
from governor._client.sandbox_core import lease_of
from governor._client.steps import drive_async
from governor._engine import fields, volumes
from governor._engine.errors import BadRequest, Conflict, Forbidden, NotFound, refusal
from governor._engine.fields import Json, field
from governor._engine.jobs import in_own_thread
from governor._engine.mounts import MountPoint, check_bind, check_links, mounts_in
from governor._engine.networks import names_of, shares_network
from governor._engine.record import Record
from governor._images.own_user import with_user_as_owner
from governor._isolation.owner import owner_of
from governor._policy import capabilities
from governor._policy.hosts import EVERYWHERE, GATEWAY_ADDRESS, address_of, canonical_host
from governor._protocol.specs import Furnishing, Image, Mount
from governor._store.all_ids import with_all_ids
from governor._store.named_volumes import NamedVolume, clear_if_half_filled, fill_if_empty
from governor._text.names import printable, quoted
from governor.policy import SandboxPolicy, writable_binds
from governor.sandbox_async import AsyncSandbox

if TYPE_CHECKING:
    from governor._engine.container import Container
    from governor._engine.engine import Engine

_NO_OPENINGS = {"deny_network": True, "allow_hosts": (), "host_ports": (), "secrets": ()}


def fit_out(engine: Engine, record: Record, body: Json) -> list[str]:
    """Check a new container's settings, and give its record its networks and mounts. Returns warnings.

    Its volumes are made last, so that a refusal leaves none behind.
    """
    host_config = record.host_config
    _capabilities(host_config)
    _extra_hosts(host_config)
    warnings = _choose_networks(engine, record, body)
    mounts = mounts_in(host_config, list(record.config["Volumes"] or ()), _inherited_mounts(engine, host_config))
    for mount in mounts:
        if mount.kind == "bind":
            check_bind(mount, engine.policy, engine.socket_path)
        elif mount.kind == "volume" and mount.source:
            volumes.check_name(mount.source)
    for mount in mounts:
        if mount.kind == "volume":
            mount = mount._replace(source=engine.volumes.create(mount.source, mount.labels))
        record.mounts.append(mount._asdict())
    return warnings + _owners_warnings(mounts)


def take_volumes(container: Container) -> None:
    for mount in _mounts_of(container, "volume"):
        with contextlib.suppress(NotFound):  # It was removed while no engine ran, which a start will report.
            container.engine.volumes.take(mount.source, container.id)


async def fill_volumes(container: Container, policy: SandboxPolicy) -> None:
    """Give each empty volume the image's files.

    As under Docker, this is done when a container is created, because one that starts earlier may write to the volume.
    It is done again before a start, in case it was cut short.
    """
    binds = [_nearest_existing(bind.source) for bind in _mounts_of(container, "bind") if bind.is_writable]
    for mount in _mounts_of(container, "volume"):
        volume = container.engine.volumes.named(mount.source)
        if os.path.exists(volume.marker):
            await in_own_thread(with_all_ids, clear_if_half_filled, volume)
        if mount.is_filled and not container.record.snapshot_id and volume.may_need_filling():
            image = container.engine.images.get(f"sha256:{container.image_id}")
            await in_own_thread(_fill, volume, image, mount.point, (*writable_binds(policy), *binds))


async def release_volumes(container: Container, removes_anonymous: bool) -> None:
    for mount in _mounts_of(container, "volume"):
        container.engine.volumes.release(mount.source, container.id)
        if removes_anonymous and mount.is_anonymous:
            with contextlib.suppress(Conflict, NotFound):  # Another container has it too.
                await container.engine.volumes.remove(mount.source)


def shown_mounts(container: Container) -> list[Json]:
    shown = []
    for mount in _mounts_of(container, "bind", "volume"):
        row = {"Type": mount.kind, "Source": mount.source, "Destination": mount.point, "RW": mount.is_writable}
        row |= {"Mode": mount.options, "Propagation": "rprivate" if mount.kind == "bind" else ""}
        if mount.kind == "volume":
            files = container.engine.volumes.named(mount.source).files
            row |= {"Name": mount.source, "Driver": "local", "Source": files}
        shown.append(row)
    return shown


async def for_files(container: Container, policy: SandboxPolicy) -> tuple[SandboxPolicy, Furnishing]:
    """The policy and the furnishing of a sandbox that has the container's files, and no network."""
    host_config = container.record.host_config
    binds = _mounts_of(container, "bind")
    container.engine.writable_paths.update(os.path.realpath(bind.source) for bind in binds if bind.is_writable)
    furnishing = Furnishing(
        mounts=tuple(
            _ready_mount(container.engine, mount) for mount in _mounts_of(container, "bind", "volume", "tmpfs")
        ),
        capabilities=_capabilities(host_config),
        is_root_read_only=field(host_config, "ReadonlyRootfs", bool),
    )
    await fill_volumes(container, policy)
    return policy.replace(**_NO_OPENINGS), furnishing


async def for_running(
    container: Container, policy: SandboxPolicy, until_open: contextlib.ExitStack
) -> tuple[SandboxPolicy, Furnishing]:
    """As `for_files`, with its network. `until_open` keeps another container's network in reach."""
    engine = container.engine
    closed_policy, furnishing = await for_files(container, policy)
    shared = shares_network(container.record.host_config)
    if shared:
        holder = engine.containers.get(shared)
        if not holder.sandbox:
            raise Conflict(f"cannot join network of a non running container: {holder.id}. Start that one first.")
        furnishing = furnishing._replace(hosts=_hosts_of(holder))
        if "host" in holder.record.networks:
            return closed_policy.replace(deny_network=False), furnishing
        held = await drive_async(hold_namespaces(lease_of(holder.sandbox)))
        until_open.callback(held.close)
        paths = {kind: f"/proc/{os.getpid()}/fd/{fd}" for kind, fd in held.fds.items()}
        return closed_policy, furnishing._replace(network_of=paths)
    furnishing = furnishing._replace(hosts=_hosts_of(container))
    if "host" in container.record.networks:
        _check_host_network(engine)
        return closed_policy.replace(deny_network=False), furnishing
    return (policy if engine.networks.has_way_out(container) else closed_policy), furnishing


async def join_networks(container: Container, sandbox: AsyncSandbox, undo: contextlib.AsyncExitStack) -> None:
    networks = container.engine.networks

    async def leave_all() -> None:
        for network in networks:
            await networks.leave(container, sandbox, network)

    undo.push_async_callback(leave_all)
    for network in networks.of(container):
        await networks.join(container, sandbox, network, container.record.networks[network.name])


def _mounts_of(container: Container, *kinds: str) -> list[MountPoint]:
    return [MountPoint(**mount) for mount in container.record.mounts if mount["kind"] in kinds]


def _inherited_mounts(engine: Engine, host_config: Json) -> list[MountPoint]:
    inherited = []
    for text in fields.words(host_config, "VolumesFrom"):
        name, _, mode = text.partition(":")
        if mode not in ("", "ro", "rw"):
            raise BadRequest(f"VolumesFrom takes a container, perhaps with :ro or :rw, not {quoted(text)}.")
        for mount in _mounts_of(engine.containers.get(name), "bind", "volume"):
            inherited.append(mount._replace(is_writable=mount.is_writable and mode != "ro", is_filled=False))
    return inherited


def _ready_mount(engine: Engine, mount: MountPoint) -> Mount:
    if mount.kind == "tmpfs":
        return Mount("tmpfs", "", mount.point, mount.size_bytes, mount.mode)
    if mount.kind == "volume":
        files = engine.volumes.get(mount.source)["Mountpoint"]
        return Mount("volume" if mount.is_writable else "ro", files, mount.point)
    check_bind(mount, engine.policy, engine.socket_path)  # A link in its path may have changed since it was created.
    check_links(mount, engine.writable_paths)
    if not os.path.exists(mount.source):
        _make_source(mount.source)
    return Mount("rw" if mount.is_writable else "ro", mount.source, mount.point)


def _make_source(path: str) -> None:
    """A container acts as the owner of its first writable bind, so a folder of root's could shut it out of the rest."""
    parent = os.path.dirname(os.path.normpath(path))
    if not os.path.exists(parent):
        _make_source(parent)
    with contextlib.suppress(FileExistsError):
        os.mkdir(path)
        if os.geteuid() == 0:
            status = os.stat(parent)
            os.chown(path, status.st_uid, status.st_gid)


def _nearest_existing(path: str) -> str:
    """A source that is yet to be made will get the owner of this folder."""
    return path if os.path.exists(path) else _nearest_existing(os.path.dirname(os.path.normpath(path)))


def _owners_warnings(mounts: list[MountPoint]) -> list[str]:
    sources = [one.source for one in mounts if one.kind == "bind" and one.is_writable and os.path.exists(one.source)]
    if len({owner_of([source]) for source in sources}) < 2:
        return []
    return [
        f"The writable binds have different owners. The container acts as that of {printable(sources[0])}, "
        "and can write to the others only where that user can. Give them one owner."
    ]


def _fill(volume: NamedVolume, image: Image, point: str, writable: tuple[str, ...]) -> None:
    """The files get the ids that they have on the host for this container, which depend on its writable binds."""
    if image.user:
        image = with_user_as_owner(image, bool(writable))
    with_all_ids(fill_if_empty, volume, image.layers, point, owner_of(writable))


def _capabilities(host_config: Json) -> int:
    mask = capabilities.mask_for(fields.words(host_config, "CapAdd"), fields.words(host_config, "CapDrop"))
    is_network_its_own = host_config.get("NetworkMode") != "host" and not shares_network(host_config)
    if mask & capabilities.NET_ADMIN and not is_network_its_own:
        raise refusal("NET_ADMIN over the host's network or another container's")
    return mask


def _choose_networks(engine: Engine, record: Record, body: Json) -> list[str]:
    host_config = record.host_config
    has_ports = host_config.get("PortBindings") or host_config.get("PublishAllPorts")
    shared = shares_network(host_config)
    if shared:
        if has_ports:
            raise BadRequest("conflicting options: port publishing and the container type network mode.")
        holder = engine.containers.get(shared)
        host_config["NetworkMode"] = f"container:{holder.id}"
        record.config["Hostname"] = holder.record.config["Hostname"]
        return []
    mode = "none" if record.config.get("NetworkDisabled") else field(host_config, "NetworkMode", str) or "default"
    given = field(field(body, "NetworkingConfig", dict), "EndpointsConfig", dict)
    if record.config.get("NetworkDisabled"):
        given = {}
    names = list(given) if given and mode == "default" else [mode, *given]
    for name in names:
        network = engine.networks.get(name)
        endpoint = field(given, name, dict)
        if not endpoint.get("Links"):
            endpoint = endpoint | {"Links": host_config.get("Links")}
        record.networks[network.name] = engine.networks.checked_endpoint(network, endpoint)
    if len(record.networks) > 1 and record.networks.keys() & {"host", "none"}:
        raise BadRequest("A container can't be on `host` or `none` and on another network. Keep one.")
    if "host" not in record.networks:
        return []
    _check_host_network(engine)
    host_config.update(PortBindings=None, PublishAllPorts=False)
    return ["Published ports are discarded when using host network mode"] if has_ports else []


def _check_host_network(engine: Engine) -> None:
    if engine.policy.allow_hosts != (EVERYWHERE,) or engine.policy.secrets:
        raise Forbidden(
            "The network `host` is refused, since it would get round --allow-host, --no-network or --secret. "
            "Put the container on another network, and open the host's ports to it with --host-port."
        )


def _extra_hosts(host_config: Json) -> list[tuple[str, str]]:
    hosts = []
    for text in fields.words(host_config, "ExtraHosts"):
        name, _, address = text.partition("=" if "=" in text else ":")
        address = address.strip("[]")
        if not canonical_host(name) or not (address == "host-gateway" or address_of(address)):
            raise BadRequest(f"ExtraHosts takes NAME:ADDRESS or NAME:host-gateway, not {quoted(text)}.")
        hosts.append((name, address))
    return hosts


def _hosts_of(container: Container) -> tuple[tuple[str, str], ...]:
    """On a network of the client's, the resolver answers the container's own name with its address there."""
    record = container.record
    networks = container.engine.networks.of(container)
    of_host = "127.0.0.1" if "host" in record.networks else GATEWAY_ADDRESS
    extra = _extra_hosts(record.host_config)
    if "host.docker.internal" not in dict(extra):
        extra.append(("host.docker.internal", "host-gateway"))
    hosts = [(name, of_host if address == "host-gateway" else address) for name, address in extra]
    if not any(network.private for network in networks):
        hosts.append((record.config["Hostname"], "127.0.0.1"))
    for network in networks:
        for link in record.networks[network.name]["Links"] or ():
            name, _, alias = link.partition(":")
            target = container.engine.containers.get(name)
            if network.name not in target.record.networks:  # Compose gives each of a service's networks every link.
                continue
            if target.id not in network.addresses:
                raise Conflict(f"Cannot link to a non running container: {target.name}. Start that one first.")
            if alias and alias not in names_of(target, target.record.networks[network.name]):
                hosts.append((alias, network.addresses[target.id]))
    return tuple(hosts)
