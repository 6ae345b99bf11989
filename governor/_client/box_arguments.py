"""Checking the arguments that make a box: its policy, its variables and its folders."""

from __future__ import annotations

import errno
import math
import os
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from governor._client import certificates, secrets
from governor._client.arguments import Argv, Env, Path, as_bytes, checked_argv, checked_env
from governor._client.secrets import Masker
from governor._client.settings import backend_name, environment
from governor._client.steps import drive
from governor._network.variables import callers_proxies, without_proxies
from governor._policy.binds import holds
from governor._policy.secrets import stand_in
from governor._protocol.specs import Furnishing, Image
from governor._text.names import MOST_AGENT_CHARACTERS, printable, quoted
from governor.errors import SandboxPolicyError
from governor.policy import SandboxPolicy, isolates, kept_variables, reachable_hosts

if TYPE_CHECKING:
    from governor._client.stored_snapshot import StoredSnapshot

# The libraries of the first row fall back on OMP_NUM_THREADS, so a value given for that speaks for them too.
_OPENMP_POOLS = (b"OMP_NUM_THREADS", b"OPENBLAS_NUM_THREADS", b"MKL_NUM_THREADS", b"NUMEXPR_NUM_THREADS")
_OTHER_POOLS = (
    *(b"GOMAXPROCS", b"RAYON_NUM_THREADS", b"TOKIO_WORKER_THREADS", b"POLARS_MAX_THREADS"),
    *(b"NUMBA_NUM_THREADS", b"VECLIB_MAXIMUM_THREADS", b"PYTHON_CPU_COUNT"),
)


class BoxArguments:
    """The checked arguments that a one-off run and a lasting sandbox have in common."""

    def __init__(
        self,
        policy: SandboxPolicy,
        env: Env | None,
        cwd: Path | None,
        extra_env: Env | None,
        agent: str,
        backend: str | None,
        keep_changes: bool = True,
        snapshot: StoredSnapshot | None = None,
    ) -> None:
        check_policy(policy)
        if not isinstance(keep_changes, bool):
            raise SandboxPolicyError(f"keep_changes must be True or False, not {quoted(keep_changes)}.")
        self.policy = policy
        self.keeps_changes = keep_changes
        self.snapshot = snapshot.folder if snapshot else None
        # A snapshot has its own image, whose name may have come to mean another since. Otherwise this is set once the
        # policy's image is known to be in the store.
        self.image: dict[str, Any] | None = snapshot.manifest().image if snapshot else None
        self.published: tuple[tuple[int, int], ...] = ()  # See `BoxSpec`.
        self.furnishing: Furnishing | None = None

        extra = checked_env("extra_env", extra_env)
        instead_of_inherited = checked_env("env", env)
        of_policy = checked_env("env", dict(policy.env))
        given = of_policy | instead_of_inherited | extra
        self.home_is_given = b"HOME" in given
        if self.home_is_given and policy.home:
            raise SandboxPolicyError(
                f"The variable HOME is given, and so is the lasting home {policy.home}. Drop one (--home none)."
            )
        self.env = given if env is not None else inherited_env(policy) | given
        # Even a network that opens with nothing allowed can be given a way out later, by `update`.
        may_have_gateway = policy.deny_network and policy.use_bubblewrap
        self.callers_proxies = callers_proxies(environment()) if may_have_gateway else None
        # An `env` is often the caller's own. A proxy that was chosen for this agent may be on one of `host_ports`.
        if may_have_gateway and (env is None or reachable_hosts(policy) or policy.host_ports):
            self.env = of_policy | without_proxies(self.env) | extra

        self._certificates: certificates.Bundles | None = None
        self._given_certificates = certificates.named_in(given)
        self.secrets = secrets.values_for(policy)
        self.trusted = b""
        self.authority = secrets.authority() if policy.secrets else None
        if isolates(policy) and (may_have_gateway or not policy.deny_network):
            self._carry_certificates(given, inherits=env is None and policy.keep_env != ())
        self.hidden = list(dict.fromkeys(secrets.all_handed_on() + self.secrets))
        self.masker = Masker(self.hidden)
        if self.masker:
            self._mask_env()
        if policy.cpu_cores is not None:
            self._size_thread_pools(policy.cpu_cores)

        self.cwd = None if cwd is None else os.fsdecode(as_bytes("cwd", cwd))
        self.agent = _checked_agent(agent)
        self.backend = backend_name(backend)
        self._check_folders(has_bases=snapshot is not None)

    def _mask_env(self) -> None:
        """Every variable is searched, since people often keep one key under two names, or in a URL."""
        values = drive(self.masker.words(list(self.env.values())))
        self.env = dict(zip(self.env, values, strict=True))
        for name, value in self.secrets:
            self.env[name.encode()] = stand_in(name, value)

    def _size_thread_pools(self, cpu_cores: float) -> None:
        variables = _OTHER_POOLS if b"OMP_NUM_THREADS" in self.env else _OPENMP_POOLS + _OTHER_POOLS
        self.env = dict.fromkeys(variables, b"%d" % math.ceil(cpu_cores)) | self.env

    def _check_folders(self, has_bases: bool) -> None:
        policy = self.policy
        # A snapshot has its `bind_cow` folders itself, so the host need no longer have them.
        stored = [os.path.realpath(path) for path in policy.bind_cow] if has_bases else []
        is_stored = any(holds(folder, os.path.realpath(self.folder or "/")) for folder in stored)
        check_paths(policy, with_workdir=self.cwd is None and not is_stored, with_cow=not has_bases)
        if self.cwd is not None and not is_stored and not has_own_paths(policy) and not os.path.isdir(self.cwd):
            os.stat(self.cwd)  # This raises the fitting error for a folder that is missing or out of reach.
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), self.cwd)

    def _carry_certificates(self, given: dict[bytes, bytes], inherits: bool) -> None:
        """Give the box the caller's certificates. Behind a company's proxy nothing can be fetched without them."""
        own = certificates.named_in(environment())
        paths = {name: path for name, path in own.items() if inherits and name not in given}
        if self.authority:
            bundles = certificates.bundles_of(paths | self._given_certificates)
            self._certificates = certificates.with_authority(bundles, self.authority[0])
            self.trusted = certificates.all_trusted(certificates.bundles_of(own))
        elif certificates.are_the_systems(paths) and "/usr" in self.policy.bind_ro and not self.policy.image:
            self.env = paths | self.env
            return
        else:
            bundles = certificates.bundles_of(paths)
            self._certificates = {name: bundle for name, bundle in bundles.items() if name not in given}
        self.env = {name: value for name, value in self.env.items() if name not in paths}

    def bundles(self) -> certificates.Bundles | None:
        """The certificates that its clients are to trust. Call this once the image is known."""
        if self._certificates and self.image:
            return certificates.with_images_own(self._certificates, Image(**self.image), self._given_certificates)
        return self._certificates

    @property
    def folder(self) -> str | None:
        return self.policy.workdir if self.cwd is None else self.cwd


class Arguments(BoxArguments):
    """The checked arguments of a one-off run."""

    def __init__(
        self,
        argv: Argv,
        policy: SandboxPolicy,
        env: Env | None,
        cwd: Path | None,
        extra_env: Env | None,
        agent: str | None,
        backend: str | None,
        timeout: float | str | None = None,
        keep_changes: bool = True,
        snapshot: StoredSnapshot | None = None,
    ) -> None:
        self.argv = checked_argv(argv)
        if agent is None:
            agent = os.path.basename(self.argv[0]).decode(errors="replace")[:MOST_AGENT_CHARACTERS] or "agent"
        super().__init__(policy, env, cwd, extra_env, agent, backend, keep_changes, snapshot)
        if self.masker:
            self.argv = drive(self.masker.words(self.argv))
        if timeout is not None:
            self.policy = policy.replace(wall_seconds=timeout)


def _checked_agent(agent: object) -> str:
    if not isinstance(agent, str) or not 0 < len(agent) <= MOST_AGENT_CHARACTERS or "\0" in agent:
        raise SandboxPolicyError(
            f"agent must be a name of 1 to {MOST_AGENT_CHARACTERS} characters, with no NUL, not {quoted(agent)}."
        )
    return agent.encode(errors="backslashreplace").decode()


def check_policy(policy: object) -> None:
    if not isinstance(policy, SandboxPolicy):
        raise SandboxPolicyError(f"policy must be a SandboxPolicy, such as SANDBOX_DEFAULT, not {policy!r}.")


def has_own_paths(policy: SandboxPolicy) -> bool:
    """Whether a folder may exist only in the sandbox, where the keeper checks it."""
    return bool(policy.bind_at or policy.image)


def check_paths(policy: SandboxPolicy, with_workdir: bool = True, with_cow: bool = True) -> None:
    for name, paths in (("bind_ro", policy.bind_ro), ("bind_rw", policy.bind_rw), ("bind_cow", policy.bind_cow)):
        must_exist = with_cow or name != "bind_cow"
        for path in paths:
            if must_exist and not os.path.exists(path):
                raise SandboxPolicyError(
                    f"{name}: {printable(path)} does not exist or can't be reached. Create it, or leave it out."
                )
        if paths and not isolates(policy):
            raise SandboxPolicyError(
                f"{name} needs isolation: without it, all of your files stay in reach. "
                "Start from SANDBOX_WORKSPACE (the workspace profile), or set use_bubblewrap=True."
            )
    for path in policy.bind_cow:
        if (with_cow and not os.path.isdir(path)) or os.path.realpath(path) == "/":
            raise SandboxPolicyError(
                f"bind_cow takes folders other than /, not {printable(path)}. Bind a project's folder."
            )
        if os.path.realpath(path) in map(os.path.realpath, policy.bind_rw):
            raise SandboxPolicyError(f"{printable(path)} is in both bind_cow and bind_rw (--cow and --rw). Keep one.")
    if with_workdir and policy.workdir is not None and not has_own_paths(policy) and not os.path.isdir(policy.workdir):
        hint = (
            " Binds appear at the same path as on the host, unless bind_at moves them." if policy.use_bubblewrap else ""
        )
        raise SandboxPolicyError(
            f"workdir: {printable(policy.workdir)} is not an existing folder. Create it, or name another.{hint}"
        )


def inherited_env(policy: SandboxPolicy) -> dict[bytes, bytes]:
    inherited = environment().copy()
    keep_env = kept_variables(policy)
    if keep_env is None:
        return inherited
    patterns = list(map(os.fsencode, keep_env))
    kept = {name: inherited[name] for name in patterns if name in inherited}
    for pattern in patterns:
        if b"*" in pattern or b"?" in pattern or b"[" in pattern:
            kept.update({name: value for name, value in inherited.items() if fnmatchcase(name, pattern)})
    return kept
