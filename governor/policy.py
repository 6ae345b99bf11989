"""What a run may use and see, and the ready-made profiles."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from governor._policy import limits
from governor._policy.binds import SYSTEM_BINDS, ImportPath, ProfilePattern, refuse_home
from governor._policy.homes import checked_home
from governor._policy.hosts import MOST_HOSTNAME_CHARS, checked_hosts, checked_name, checked_ports
from governor._policy.images import checked_image
from governor._policy.secrets import Secrets, checked_secrets, checked_variables
from governor._text.names import quoted
from governor.errors import SandboxPolicyError

_TERMINALS = ("TERM", "COLORTERM", "NO_COLOR")
_KILL_ON = ("memory", "pids", "output")
_FLAGS = (
    *("use_bubblewrap", "deny_network", "new_session", "require_cgroup"),
    *("protect_git", "readonly_root", "as_owner", "use_landlock"),
)
_NEED_ISOLATION = ("hide", "bind_at", "protect_git", "readonly_root", "image", "hostname", "home")


@dataclass(frozen=True)
class SandboxPolicy:
    """Limits over an agent's whole process tree. None means no limit. docs/limits.md has each field.

    A size or a time may be given as text, such as `1G` or `10m`, and is stored as a number.
    """

    cpu_seconds: float | None = None
    memory_bytes: int | None = None
    fsize_bytes: int | None = None
    nproc: int | None = None
    nofile: int | None = None
    core_size: int = 0
    wall_seconds: float | None = None
    use_bubblewrap: bool = False
    bind_ro: tuple[str, ...] = ()
    bind_rw: tuple[str, ...] = ()
    workdir: str | None = None
    deny_network: bool = False
    new_session: bool = True
    _: KW_ONLY
    cpu_cores: float | None = None
    swap_bytes: int | None = 0
    address_space_bytes: int | None = None
    write_bytes: int | None = None
    tmp_bytes: int | None = None
    output_bytes: int | None = 16 << 20
    grace_seconds: float = 1.0
    kill_on: tuple[str, ...] = ("memory",)
    keep_env: tuple[str, ...] | None = None
    require_cgroup: bool = False
    bind_at: tuple[tuple[str, str], ...] = ()
    hide: tuple[str, ...] = ()
    protect_git: bool = False
    readonly_root: bool = False
    as_owner: bool = False
    stack_bytes: int | None = None
    use_landlock: bool = False
    allow_hosts: tuple[str, ...] = ()
    host_ports: tuple[int, ...] = ()
    deny_syscalls: tuple[str, ...] = limits.USUALLY_DENIED
    memory_reserved_bytes: int | None = None
    priority: str = "normal"
    read_bytes_per_s: int | None = None
    write_bytes_per_s: int | None = None
    bind_cow: tuple[str, ...] = ()
    image: str | None = None
    home: str | None = None
    env: tuple[tuple[str, str], ...] = field(default=(), repr=False)  # Frameworks log a policy's repr.
    secrets: Secrets = ()
    hostname: str | None = None

    def __post_init__(self) -> None:
        stored = vars(self)
        for name in limits.RANGES:
            stored[name] = limits.checked(name, stored[name])
        for name in _FLAGS:
            if not isinstance(stored[name], bool):
                raise SandboxPolicyError(f"{name} must be True or False, not {quoted(stored[name])}.")
        for name in ("bind_ro", "bind_rw", "bind_cow", "hide"):
            stored[name] = tuple(_absolute_path(name, path) for path in _items(name, stored[name]))
        writable = writable_binds(self)
        stored["bind_ro"] = tuple(
            path for path in self.bind_ro if not (isinstance(path, ImportPath) and path.gives_way_to(writable))
        )
        if self.workdir is not None:
            stored["workdir"] = _absolute_path("workdir", self.workdir)
        if self.image is not None:
            stored["image"] = checked_image(self.image)
        if self.home is not None:
            stored["home"] = checked_home(self.home)
        if self.hostname is not None:
            stored["hostname"] = checked_name("hostname", self.hostname, MOST_HOSTNAME_CHARS)
        if self.keep_env is not None:
            stored["keep_env"] = _words("keep_env", self.keep_env)
        for name, choices in (("kill_on", _KILL_ON), ("deny_syscalls", limits.SYSCALL_GROUPS)):
            stored[name] = _words(name, stored[name])
            for word in stored[name]:
                if word not in choices:
                    raise SandboxPolicyError(f"{name} takes {', '.join(choices)}, not {quoted(word)}.")
        if not isinstance(self.priority, str) or self.priority not in limits.PRIORITIES:
            raise SandboxPolicyError(f"priority takes {', '.join(limits.PRIORITIES)}, not {quoted(self.priority)}.")
        stored["priority"] = str.__str__(self.priority)
        stored["bind_at"] = _bind_at(self.bind_at, (*self.bind_ro, *writable))
        stored["allow_hosts"] = checked_hosts(_items("allow_hosts", self.allow_hosts))
        stored["host_ports"] = checked_ports(_items("host_ports", self.host_ports))
        stored["env"], stored["secrets"] = checked_variables(self.env), checked_secrets(self.secrets)
        if both := dict(self.env).keys() & dict(self.secrets).keys():
            raise SandboxPolicyError(
                f"{min(both)} is in both env and secrets. A secret's value is your own variable's."
            )
        for name in ("deny_network", *_NEED_ISOLATION):
            if stored[name] and not isolates(self):
                raise SandboxPolicyError(f"{name} needs isolation. Set use_bubblewrap=True as well.")
        for name in ("allow_hosts", "host_ports", "secrets"):
            if stored[name] and not self.deny_network:
                raise SandboxPolicyError(f"{name} is an opening in a closed network. Set deny_network=True as well.")

    def replace(self, **changes: Any) -> SandboxPolicy:
        """A copy with these fields changed, validated like a new policy."""
        for name in changes:
            if name not in vars(self):
                from difflib import get_close_matches

                near = get_close_matches(name, vars(self), n=1, cutoff=0.5)
                hint = f"Did you mean {near[0]}?" if near else f"The fields are {', '.join(vars(self))}."
                raise SandboxPolicyError(f"A policy has no field {quoted(name)}. {hint}")
        return dataclasses.replace(self, **changes)

    def with_binds(
        self,
        *,
        ro: Iterable[str | os.PathLike[str]] = (),
        rw: Iterable[str | os.PathLike[str]] = (),
        cow: Iterable[str | os.PathLike[str]] = (),
        with_home: bool = False,
    ) -> SandboxPolicy:
        """A copy that also binds these paths, which may be relative or start with `~`.

        Commands can write to a folder in `cow`, while the host's stays as it is. A path that was bound in another way
        is now bound in this one. A path that is or holds the caller's home folder is refused without `with_home`.
        """
        if not isinstance(with_home, bool):
            raise SandboxPolicyError(f"with_home must be True or False, not {quoted(with_home)}.")
        readable = [_whole_path("ro", path) for path in _items("ro", ro)]
        writable = [_whole_path("rw", path) for path in _items("rw", rw)]
        copied = [_whole_path("cow", path) for path in _items("cow", cow)]
        for name, paths in () if with_home else (("ro", readable), ("rw", writable), ("cow", copied)):
            for path in paths:
                refuse_home(name, path, "with_home=True")
        demoted = _among(writable_binds(self), readable)
        kept = [path for path in self.bind_ro if not (isinstance(path, ImportPath) and path in readable)]
        now_copied, now_direct = _among(self.bind_rw, copied), _among(self.bind_cow, writable)
        direct = [path for path in self.bind_rw if path not in (*demoted, *now_copied)]
        still_copied = [path for path in self.bind_cow if path not in (*demoted, *now_direct)]
        return self.replace(
            bind_ro=tuple(dict.fromkeys((*kept, *demoted, *readable))),
            bind_rw=tuple(dict.fromkeys((*direct, *now_direct, *writable))),
            bind_cow=tuple(dict.fromkeys((*still_copied, *now_copied, *copied))),
        )

    def with_python(self, executable: str | os.PathLike[str] = sys.executable) -> SandboxPolicy:
        """A copy that binds this interpreter, its standard library and its packages, read-only."""
        from governor._policy.interpreter import paths_needed_by

        needed = paths_needed_by(os.fspath(executable), writable_binds(self))
        return self.replace(bind_ro=tuple(dict.fromkeys((*self.bind_ro, *needed))))


def isolates(policy: SandboxPolicy) -> bool:
    return policy.use_bubblewrap or policy.use_landlock


def writable_binds(policy: SandboxPolicy) -> tuple[str, ...]:
    return (*policy.bind_cow, *policy.bind_rw)


def reachable_hosts(policy: SandboxPolicy) -> tuple[str, ...]:
    """A secret's hosts count as allowed."""
    return (*policy.allow_hosts, *(host for _, hosts in policy.secrets for host in hosts))


def _among(paths: Iterable[str], others: Iterable[str]) -> list[str]:
    real = set(map(os.path.realpath, others))
    return [path for path in paths if os.path.realpath(path) in real]


def kept_variables(policy: SandboxPolicy) -> tuple[str, ...] | None:
    """The names and globs that a run inherits, or None for all."""
    if policy.image:
        return _TERMINALS
    return SANDBOX_STRICT.keep_env if policy.keep_env is None and isolates(policy) else policy.keep_env


def _items(name: str, value: Any) -> tuple[Any, ...]:
    if isinstance(value, (str, bytes, dict, os.PathLike)) or not hasattr(value, "__iter__"):
        given = quoted(value)
        raise SandboxPolicyError(f"{name} must be a list or a tuple, not {given}. For one item, write [{given}].")
    return tuple(sorted(value, key=str) if isinstance(value, (set, frozenset)) else value)


def _words(name: str, value: object) -> tuple[str, ...]:
    words = _items(name, value)
    for word in words:
        if not isinstance(word, str) or not word or "\0" in word:
            raise SandboxPolicyError(f"{name} must hold names, not {quoted(word)}.")
    return tuple(map(str.__str__, words))


def _bind_at(value: Any, binds: tuple[str, ...]) -> tuple[tuple[str, str], ...]:
    pairs = value.items() if hasattr(value, "items") else _items("bind_at", value)
    bound = set(map(os.path.normpath, binds)) if pairs else set()
    places: dict[str, str] = {}
    for pair in pairs:
        if not isinstance(pair, (tuple, list)) or len(pair) != 2:
            raise SandboxPolicyError(f"bind_at must map a host path to a path inside, and holds {quoted(pair)}.")
        source, inside = (_absolute_path("bind_at", path) for path in pair)
        if os.path.normpath(source) not in bound:
            raise SandboxPolicyError(f"bind_at: {quoted(source)} is not bound. Add it to bind_ro, bind_rw or bind_cow.")
        if places.setdefault(source, inside) != inside:
            raise SandboxPolicyError(f"bind_at: {quoted(source)} is given two places inside. Keep one.")
    return tuple(places.items())


def _path(name: str, value: object) -> str:
    if not isinstance(value, (str, bytes, os.PathLike)):
        raise SandboxPolicyError(f"{name} takes paths, not {quoted(value)}.")
    path = str.__str__(os.fsdecode(value))
    if "\0" in path:
        raise SandboxPolicyError(f"{name}: {quoted(path)} holds a NUL byte, which no path can.")
    return path


def _whole_path(name: str, value: object) -> str:
    if not (path := _path(name, value)):  # An unset variable must not come to mean the current folder.
        raise SandboxPolicyError(f"{name} holds an empty path. For the current folder, write '.'.")
    return os.path.abspath(os.path.expanduser(path))


def _absolute_path(name: str, value: object) -> str:
    if name == "bind_ro" and isinstance(value, ImportPath):
        return value
    if name == "hide" and isinstance(value, ProfilePattern):
        return value
    path = _path(name, value)
    if not os.path.isabs(path):
        whole = os.path.abspath(os.path.expanduser(path))
        raise SandboxPolicyError(f"{name} takes absolute paths, not {quoted(path)}. Did you mean {quoted(whole)}?")
    return path


SANDBOX_OFF = SandboxPolicy()

SANDBOX_DEFAULT = SandboxPolicy(
    cpu_seconds=300,
    memory_bytes=2 << 30,
    fsize_bytes=1 << 30,
    nproc=64,
    nofile=1024,
    wall_seconds=900,
    cpu_cores=2,
    write_bytes=10 << 30,
)

SANDBOX_STRICT = SandboxPolicy(
    cpu_seconds=120,
    memory_bytes=512 << 20,
    fsize_bytes=64 << 20,
    nproc=16,
    nofile=256,
    wall_seconds=300,
    use_bubblewrap=True,
    bind_ro=tuple(path for path in SYSTEM_BINDS if sys.platform != "win32" and os.path.exists(path)),
    deny_network=True,
    readonly_root=True,
    cpu_cores=1,
    write_bytes=1 << 30,
    # No LC_* glob: ssh forwards those, so people carry tokens in them.
    keep_env=(
        *("PATH", "HOME", "USER", "LOGNAME", "TERM", "COLORTERM", "NO_COLOR", "TZ", "LANG", "LANGUAGE"),
        *("LC_ALL", "LC_COLLATE", "LC_CTYPE", "LC_MESSAGES", "LC_MONETARY", "LC_NUMERIC", "LC_TIME"),
    ),
)

SANDBOX_WORKSPACE = SANDBOX_STRICT.replace(
    use_landlock=True,
    protect_git=True,
    as_owner=True,
    memory_bytes=4 << 30,
    memory_reserved_bytes=256 << 20,
    nproc=1024,
    cpu_cores=4,
    nofile=limits.PLENTY_OF_FILES,
    write_bytes=20 << 30,
    wall_seconds=1800,
    cpu_seconds=None,
    fsize_bytes=None,
)

PROFILES = {"default": SANDBOX_DEFAULT, "strict": SANDBOX_STRICT, "off": SANDBOX_OFF, "workspace": SANDBOX_WORKSPACE}
