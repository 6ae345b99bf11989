"""From Docker's several ways of asking for a mount to one list of them, or a refusal."""

from __future__ import annotations

import os
import re
from collections.abc import Container, Iterator
from pathlib import PurePath
from typing import Literal, NamedTuple

from governor._engine import fields
from governor._engine.errors import BadRequest, refusal
from governor._engine.fields import Json, field, objects
from governor._isolation.links import check_path
from governor._policy.binds import holds, home_within
from governor._policy.links import trace
from governor._policy.quantities import parse_size
from governor._state.location import state_dir, store_dir
from governor._text.names import printable, quoted
from governor.errors import SandboxPolicyError
from governor.policy import SandboxPolicy

_USUAL_SHM_BYTES = 64 << 20
_DAEMONS_SOCKETS = ("docker.sock", "podman.sock")
# These are about SELinux, about other systems' caches and about mounts that the host makes later.
_IDLE_BIND_OPTIONS = ("z", "Z", "consistent", "cached", "delegated", "private", "rprivate")
# A tmpfs always lets programs run, and never holds a device or a setuid program.
_IDLE_TMPFS_OPTIONS = (
    "",
    "rw",
    "exec",
    "noexec",
    "nosuid",
    "nodev",
    "noatime",
    "relatime",
    "defaults",
    "uid=0",
    "gid=0",
)


class MountPoint(NamedTuple):
    kind: Literal["bind", "volume", "tmpfs"]
    source: str  # This is a path of the host's, or a volume's name. A volume that is yet to be made has none.
    point: str
    is_writable: bool = True
    options: str = ""  # As they were given, for `inspect`.
    is_anonymous: bool = False
    is_filled: bool = True  # Whether an empty volume gets the image's files.
    makes_source: bool = False  # Whether a bind's missing folder is made.
    size_bytes: int | None = None
    mode: int = 0o1777
    labels: dict[str, str] | None = None  # These are for a volume that is made for it.


def mounts_in(host_config: Json, volumes: list[str], inherited: list[MountPoint]) -> list[MountPoint]:
    """`volumes` are the paths that get a volume of their own, and `inherited` the mounts of `VolumesFrom`.

    Both give way to a mount that is asked for at the same path.
    """
    asked: dict[str, MountPoint] = {}
    for mount in _asked_for(host_config):
        if mount.point in asked:
            raise BadRequest(f"Duplicate mount point: {printable(mount.point)}. Keep one of the two mounts.")
        asked[mount.point] = mount
    own = [MountPoint("volume", "", _point(path), is_anonymous=True) for path in volumes]
    shm = MountPoint("tmpfs", "", "/dev/shm", size_bytes=(field(host_config, "ShmSize", int) or _USUAL_SHM_BYTES))
    by_point = {mount.point: mount for mount in (shm, *own, *inherited)} | asked
    return list(by_point.values())


def check_bind(mount: MountPoint, policy: SandboxPolicy, socket_path: str) -> None:
    """`policy` is the engine's own, whose binds say what its user means to show."""
    source = os.path.realpath(mount.source)
    named = policy.bind_rw if mount.is_writable else (*policy.bind_ro, *policy.bind_rw)
    if source not in map(os.path.realpath, named):
        held = _guarded_part(source, socket_path)
        if held:
            flag = "--rw" if mount.is_writable else "--ro"
            raise BadRequest(
                f"The bind of {printable(mount.source)} is refused, since it would show {held}. "
                f"Bind a project's folder instead, or start `governor docker` with {flag} {printable(source)}."
            )
    if not os.path.exists(source) and not mount.makes_source:
        raise BadRequest(f"The bind source path does not exist: {printable(mount.source)}. Create it first.")


def check_links(mount: MountPoint, writable: Container[str]) -> None:
    """Refuse a bind whose path an agent may have redirected. `writable` has the real paths that agents can write to."""
    links, _ = trace(mount.source)
    holders = [str(folder) for link in links for folder in PurePath(link).parents if str(folder) in writable]
    try:
        check_path("A bind", mount.source, holders)
    except SandboxPolicyError as error:
        raise BadRequest(str(error)) from None


def _guarded_part(source: str, socket_path: str) -> str | None:
    if home_within(source):
        return "the home folder"
    if holds(source, os.path.realpath(socket_path)) and not holds(source, os.path.realpath(state_dir())):
        return "the engine's socket"
    for what, path in (("the state folder", state_dir()), ("the store", store_dir())):
        if holds(source, os.path.realpath(path)) or holds(os.path.realpath(path), source):
            return what
    if os.path.basename(source) in _DAEMONS_SOCKETS or any(
        os.path.exists(f"{source}/{name}") for name in _DAEMONS_SOCKETS
    ):
        return "the socket of another engine, whose containers have none of this one's limits"
    return None


def _asked_for(host_config: Json) -> Iterator[MountPoint]:
    yield from map(_from_bind, fields.words(host_config, "Binds"))
    yield from map(_from_mount, objects(host_config, "Mounts"))
    for point, options in fields.labels(host_config, "Tmpfs").items():
        yield _from_tmpfs(point, options)


def _from_bind(text: str) -> MountPoint:
    parts = text.split(":")
    if len(parts) == 1:
        return MountPoint("volume", "", _point(text), is_anonymous=True)
    if len(parts) > 3 or not parts[0] or "\0" in text:
        raise BadRequest(f"{quoted(text)} is an invalid volume specification. Write SOURCE:PATH or SOURCE:PATH:ro.")
    source = parts[0]
    options = parts[2].split(",") if len(parts) == 3 else []
    for option in options:
        if option not in ("ro", "rw", "nocopy", *_IDLE_BIND_OPTIONS):
            raise refusal(f"The mount option {quoted(option)}")
    return MountPoint(
        kind="bind" if source.startswith("/") else "volume",
        source=source,
        point=_point(parts[1]),
        is_writable="ro" not in options,
        options=",".join(options),
        is_filled="nocopy" not in options,
        makes_source=True,
    )


def _from_mount(given: Json) -> MountPoint:
    kind = given.get("Type")
    source = field(given, "Source", str)
    mount = MountPoint("bind", source, _point(field(given, "Target", str)), is_writable=not given.get("ReadOnly"))
    if kind == "bind":
        options = field(given, "BindOptions", dict)
        if not source.startswith("/") or "\0" in source:
            raise BadRequest(f"A bind's source must be an absolute path, not {quoted(source)}.")
        if options.get("Propagation") not in (None, "", "private", "rprivate"):
            raise refusal(f"The propagation {quoted(options['Propagation'])}")
        return mount._replace(makes_source=bool(options.get("CreateMountpoint")))
    if kind == "volume":
        options = field(given, "VolumeOptions", dict)
        driver = field(options, "DriverConfig", dict)
        check_driver(driver.get("Name"), driver.get("Options"))
        if options.get("Subpath"):
            raise refusal("A volume's Subpath")
        is_filled = not options.get("NoCopy")
        return mount._replace(
            kind="volume", is_anonymous=not source, is_filled=is_filled, labels=fields.labels(options)
        )
    if kind == "tmpfs" and mount.is_writable:
        options = field(given, "TmpfsOptions", dict)
        size_bytes = field(options, "SizeBytes", int)
        return mount._replace(
            kind="tmpfs", size_bytes=size_bytes, mode=(field(options, "Mode", int) or 0o1777) & 0o7777
        )
    raise refusal("A read-only tmpfs" if kind == "tmpfs" else f"A mount of the type {quoted(kind)}")


def _from_tmpfs(point: str, options: str) -> MountPoint:
    mount = MountPoint("tmpfs", "", _point(point))
    for option in options.split(","):
        name, _, value = option.partition("=")
        if name == "size":
            mount = mount._replace(size_bytes=parse_size(value))
        elif name == "mode" and re.fullmatch("0?[0-7]{1,4}", value):
            mount = mount._replace(mode=int(value, 8))
        elif option not in _IDLE_TMPFS_OPTIONS:
            raise refusal(f"The tmpfs option {quoted(option)}")
    return mount


def check_driver(name: str | None, options: dict[str, str] | None) -> None:
    if name not in (None, "", "local"):
        raise refusal(f"The volume driver {quoted(name)}")
    if options:
        raise refusal(f"The volume option {quoted(min(options))}")


def _point(path: str) -> str:
    point = os.path.normpath("/" + path.lstrip("/"))
    if not path.startswith("/") or point == "/" or "\0" in path:
        raise BadRequest(f"A mount's path in the container must be absolute, and can't be /. It is {quoted(path)}.")
    return point
