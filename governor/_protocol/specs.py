"""What a caller asks for: a box, and the commands to run in it."""

from typing import Any, Literal, NamedTuple

from governor._policy.limits import Limits
from governor._protocol.connection import message


@message
class Policy(NamedTuple):
    """The fields of a `SandboxPolicy`, which has checked them."""

    cpu_seconds: float | None
    memory_bytes: int | None
    fsize_bytes: int | None
    nproc: int | None
    nofile: int | None
    core_size: int
    wall_seconds: float | None
    use_bubblewrap: bool
    bind_ro: tuple[str, ...]
    bind_rw: tuple[str, ...]
    workdir: str | None
    deny_network: bool
    new_session: bool
    cpu_cores: float | None
    swap_bytes: int | None
    address_space_bytes: int | None
    write_bytes: int | None
    tmp_bytes: int | None
    output_bytes: int | None
    grace_seconds: float
    kill_on: tuple[str, ...]
    keep_env: tuple[str, ...] | None
    require_cgroup: bool
    bind_at: tuple[tuple[str, str], ...]
    hide: tuple[str, ...]
    protect_git: bool
    readonly_root: bool
    as_owner: bool
    stack_bytes: int | None
    use_landlock: bool
    allow_hosts: tuple[str, ...]
    host_ports: tuple[int, ...]
    deny_syscalls: tuple[str, ...]
    memory_reserved_bytes: int | None
    priority: str
    read_bytes_per_s: int | None
    write_bytes_per_s: int | None
    bind_cow: tuple[str, ...]
    image: str | None
    home: str | None
    env: tuple[tuple[str, str], ...]
    secrets: tuple[tuple[str, tuple[str, ...]], ...]
    hostname: str | None
    hide_if_bound: tuple[str, ...] = ()  # The patterns in `hide` that may lie outside every bind.

    @property
    def writable(self) -> tuple[str, ...]:
        """The first is where commands start, and whose owner they act as."""
        return (*self.bind_cow, *self.bind_rw)

    @property
    def reachable(self) -> tuple[str, ...]:
        return (*self.allow_hosts, *(host for _, hosts in self.secrets for host in hosts))

    @property
    def has_openings(self) -> bool:
        return bool(self.allow_hosts or self.secrets or self.host_ports)


class Image(NamedTuple):
    """A stored image. It travels, and is stored, as a dict."""

    name: str
    id: str
    layers: list[str]  # The lowest comes first.
    ids: list[int]  # The `IdMap` that its files were unpacked for.
    env: list[str]
    workdir: str
    user: str
    entrypoint: list[str]
    command: list[str]
    size_bytes: int = 0
    stored_at: float = 0.0
    stamp: str = ""  # What its source was like, for a file or a build.
    blobs: list[str] = []  # The digests that its layers came under.  # noqa: RUF012 - it is never changed
    volumes: list[str] = []  # Folders that are made if it lacks them.  # noqa: RUF012
    user_ids: list[int] | None = None  # For one box: those of `user`, if that user and not root stands for the caller.
    shell: list[str] = []  # Its SHELL, for a build on it.  # noqa: RUF012
    on_build: list[str] = []  # Its ONBUILD instructions.  # noqa: RUF012
    details: dict[str, Any] = {}  # What its config says that no sandbox needs, such as its labels.  # noqa: RUF012


class Mount(NamedTuple):
    """`ro` and `rw` bind a path of the host's. A `volume` is like `rw`, but its files keep their owners at the end."""

    kind: Literal["ro", "rw", "volume", "tmpfs"]
    source: str
    point: str
    size_bytes: int | None = None  # This and the mode are for a tmpfs.
    mode: int = 0o1777


class Furnishing(NamedTuple):
    """What a sandbox on an image may have beyond its policy. It travels as a dict.

    Such a sandbox keeps its loopback and its host name to itself. It finds `host_ports` at its gateway's address, and
    its /etc/hosts has no name but `localhost` and those in `hosts`.
    """

    mounts: tuple[Mount, ...] = ()
    hosts: tuple[tuple[str, str], ...] = ()  # Each is a name and its address.
    capabilities: int | None = None  # This mask takes the place of the usual one.
    is_root_read_only: bool = False
    # The paths at which to open another sandbox's `net` namespace, and its `owner` if it has one, to share its network.
    network_of: dict[str, str] | None = None

    @property
    def bind_rw(self) -> tuple[str, ...]:
        return tuple(mount.source for mount in self.mounts if mount.kind == "rw")

    def as_fields(self) -> dict[str, Any]:
        return self._replace(mounts=())._asdict() | {"mounts": [tuple(mount) for mount in self.mounts]}

    @classmethod
    def of(cls, fields: dict[str, Any] | None) -> "Furnishing":
        if fields is None:
            return cls()
        return cls(**fields)._replace(mounts=tuple(Mount(*mount) for mount in fields["mounts"]))


@message
class BoxSpec(NamedTuple):
    """A place for commands. A one-off run's box has the run's own id."""

    policy: Policy
    env: dict[bytes, bytes]
    id: str = ""
    agent: str = ""
    backend: str = "auto"  # The one that was asked for.
    pool: dict[str, Any] | None = None  # Its name and ceilings.
    overcommit: float = 1.0  # This and the next are its caller's `Pool`'s. Other callers may have other values.
    max_hold_seconds: float | None = None  # None for a run inside another of that pool, which has the account for both.
    home_is_given: bool = False
    folder: str | None = None  # Where commands start, if the caller chose.
    callers_folder: str | None = None
    umask: int = 0o022
    rlimits: tuple[tuple[int, int], ...] = ()  # The caller's own, in the order of `RLIMIT_NAMES`.
    caller_pid: int = 0
    process_group: int = 0
    bwrap: str | None = None  # As found on the caller's PATH.
    is_lasting: bool = False
    idle_seconds: float | None = None
    callers_proxies: dict[str, str] | None = None  # Its own variables, which `env` must not hold.
    waited_s: float | None = None  # In its pool's queue.
    store: str | None = None  # For a box that may come to need it.
    store_bytes: int = 0
    base_bytes: int = 0  # The most that one folder in `bind_cow` may hold.
    snapshot: str | None = None  # The folder in the store of the one to start from.
    keeps_changes: bool = True
    published: tuple[tuple[int, int], ...] = ()  # Each is a port inside and the host's port for it, or 0 for any.
    image: dict[str, Any] | None = None  # The fields of an `Image`.
    certificates: dict[bytes, bytes] | None = None  # For each variable, the content of the file that it is to name.
    secrets: list[tuple[str, bytes]] | None = None  # Their values, which are for the proxy alone.
    authority: tuple[bytes, bytes] | None = None  # With secrets: the proxy's certificate and key.
    trusted: bytes = b""  # With secrets: the certificates that the proxy checks servers against.
    furnishing: dict[str, Any] | None = None  # The fields of a `Furnishing`.


@message
class StreamSpec(NamedTuple):
    """The descriptors that come with a command, and what its caller does with the output."""

    numbers: list[int]  # The command's number for each descriptor, in the order that they are sent.
    file_numbers: list[int]  # Those that are regular files.
    terminal_number: int | None  # The one that becomes its controlling terminal.
    has_output_pipe: bool
    captures: bool  # The caller reads the output from the first byte to the last.
    is_near_limit: bool  # output_bytes is so low that a full pipe could pass it, so the verdict awaits the count.
    has_job_control: bool = False  # The command can stop itself on its terminal, and its caller then gets `Suspended`.


@message
class CommandSpec(NamedTuple):
    """One process tree. The fields from `extra_env` on are for a command in a lasting box."""

    run_id: str
    argv: list[bytes]
    streams: StreamSpec
    wants_events: bool = False
    extra_env: dict[bytes, bytes] | None = None
    folder: str | None = None  # As the command sees it.
    limits: Limits | None = None  # Those that differ from the box's.
    rlimits: tuple[tuple[int, int], ...] | None = None
    is_waited_for: bool = True  # False for one with a handle, which is likely to be a server.
    shown_as: str | None = None  # What history shows in place of argv.
    user: str | None = None  # One of the image's.
