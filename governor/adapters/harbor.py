"""An environment for Harbor: `harbor run --env governor.adapters.harbor:GovernorEnvironment`."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import io
import os
import posixpath
import tarfile
import tempfile
from pathlib import Path
from typing import Any

from governor._client.sandbox_core import allow_only, lease_of
from governor._client.secrets import Masker
from governor._client.steps import drive, drive_async
from governor._policy.hosts import EVERYWHERE
from governor._text.names import printable
from governor.adapters import _replies
from governor.adapters._containers import Container, read_compose
from governor.adapters._extras import needs_extra
from governor.adapters._settings import policy_named, with_agent
from governor.errors import SandboxGone, SandboxPolicyError
from governor.policy import SandboxPolicy, reachable_hosts
from governor.result import SandboxResult
from governor.run import run_sandboxed
from governor.sandbox_async import AsyncSandbox

with needs_extra("harbor"):
    from harbor.environments import definition
    from harbor.environments.base import BaseEnvironment, ExecResult, SandboxBuildFailedError, transfer_tar_filter
    from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
    from harbor.environments.options import EnvironmentOptions
    from harbor.models.task.config import NetworkMode, NetworkPolicy
    from harbor.models.trial.config import ResourceMode
    from harbor.models.trial.paths import EnvironmentPaths
    from pydantic import Field

__all__ = ["GovernorEnvironment"]

_UNPACK = 'mkdir -p "$0" && tar -xf - -C "$0"'


class GovernorOptions(EnvironmentOptions):
    policy: Any = Field(default="workspace", description="A profile's name. A task's own resources win over it.")
    pool: Any = Field(default=None, description="The name of a pool in Governor's config file.")
    backend: str | None = Field(default=None, description="auto, systemd, cgroup or portable.")


class GovernorEnvironment(BaseEnvironment):
    """One sandbox on the task's image, for each trial. `sandbox` is the open `AsyncSandbox`."""

    options_model = GovernorOptions
    _sandbox: AsyncSandbox | None = None

    @staticmethod
    def type() -> str:
        return "governor"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        entries = ("hostnames", "wildcard_hostnames", "ipv4_addresses", "ipv6_addresses")
        kinds = {f"network_allowlist_{kind}": True for kind in entries}
        return EnvironmentCapabilities(
            disable_internet=True, network_allowlist=True, dynamic_network_policy=True, **kinds
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        has_cgroup = _has_cgroup()
        return EnvironmentResourceCapabilities(
            memory_limit=True, memory_request=has_cgroup, cpu_limit=has_cgroup, fractional_cpus=True
        )

    @property
    def sandbox(self) -> AsyncSandbox:
        if not self._sandbox:
            raise SandboxGone("This trial's sandbox has not been started, or has been stopped.")
        return self._sandbox

    async def start(self, force_build: bool) -> None:
        profile = policy_named(self.options.policy)
        try:
            container = await self._container(force_build).built(profile)
        except SandboxPolicyError as error:
            raise SandboxBuildFailedError(str(error)) from error
        options = with_agent({"pool": self.options.pool, "backend": self.options.backend}, self.environment_name)
        env = container.env | self._startup_env()
        policy = self._policy(container, profile)
        self._public_hosts = (
            (*reachable_hosts(profile), EVERYWHERE) if container.has_network else reachable_hosts(profile)
        )
        self._sandbox = AsyncSandbox(policy, extra_env=env, keep_changes=False, **options)
        await self._sandbox.open()
        if policy.deny_network:
            await self._apply_network_policy(self.network_policy)
        self._user, self._program = container.user, await container.start_in(self._sandbox)
        paths = EnvironmentPaths()
        await self._upload({}, self.task_env_config.workdir or ".")
        await self.ensure_dirs([paths.agent_dir, paths.verifier_dir, paths.artifacts_dir])
        await self._upload_environment_dir_after_start()

    async def stop(self, delete: bool) -> None:
        sandbox, self._sandbox = self._sandbox, None
        if sandbox:
            await asyncio.shield(sandbox.close())

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        user, callback = self._resolve_user(user), self._output_callback()
        try:
            result = await self.sandbox.run(
                command,
                cwd=cwd or self.task_env_config.workdir,
                extra_env=self._merge_env(env),
                timeout=timeout_sec or None,
                user=self._user if user is None else user,
                on_output=callback and (lambda stream, chunk: callback(_replies.text(chunk), stream)),
            )
        except OSError as error:
            status, complaint = _replies.failed_start(error)
            return ExecResult(stdout="", stderr=complaint, return_code=status)
        _replies.raise_unless_agents_doing(result)
        await self._program.raise_if_ended()
        if result.killed:  # An agent may drop a command's output, and the trial's log must still say why it ended.
            self.logger.debug(result.message)
        if result.timed_out:
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")  # As its other environments do.
        # Some of Harbor's agents show the model stderr only when stdout is empty.
        stdout, stderr, verdict = _replies.text(result.stdout), _replies.text(result.stderr), _replies.verdict(result)
        stdout = _replies.followed_by(stdout, verdict) if stdout and not result.ok else stdout
        return ExecResult(
            stdout=stdout, stderr=_replies.followed_by(stderr, verdict), return_code=_replies.exit_status(result)
        )

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        target = _from_root(target_path)
        is_folder = await self.sandbox.run(["sh", "-c", 'test -d "$0"', target], user="root")
        _replies.raise_unless_agents_doing(is_folder)
        folder, name = (target, "") if is_folder.ok else posixpath.split(target)
        await self._upload({name or Path(source_path).name: Path(source_path).resolve()}, folder)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self._upload({path.name: path for path in Path(source_dir).iterdir()}, _from_root(target_dir))

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        data = await self.sandbox.read(_from_root(source_path), max_bytes=None, user="root")
        target = Path(target_path)
        if target.is_dir():
            target /= posixpath.basename(source_path)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(data)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        with tempfile.TemporaryFile() as file:
            argv = ["tar", "-cf", "-", "-C", _from_root(source_dir), "."]
            result = await self.sandbox.run(argv, stdout=file, user="root")
            if b"changed as we read it" not in result.stderr or result.exit_code != 1:
                _check(result, f"Downloading {source_dir}")
            file.seek(0)
            Path(target_dir).mkdir(parents=True, exist_ok=True)
            with tarfile.open(fileobj=file) as tar:
                await asyncio.to_thread(tar.extractall, target_dir, filter=transfer_tar_filter)

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        """Neither the profile nor one of its secrets opens a host that the task has closed."""
        if network_policy.network_mode == NetworkMode.PUBLIC:
            hosts = list(self._public_hosts)
        else:
            hosts = [f"[{host}]" if ":" in host else host for host in network_policy.allowed_hosts]
        await drive_async(allow_only(self.sandbox, hosts))

    def _validate_definition(self) -> None:
        """What Governor can't run is refused by `start`, since an error from here would end the other trials too."""
        image = self.task_env_config.docker_image
        definition.require_agent_environment_definition(self.environment_dir, docker_image=image)

    def _container(self, force_build: bool) -> Container:
        """As in Harbor, a compose file only adds to the task's own image or Dockerfile."""
        folder, image = self.environment_dir, self.task_env_config.docker_image
        container = self._compose() or Container(has_network=True)
        is_prebuilt = definition.should_use_prebuilt_docker_image(folder, docker_image=image, force_build=force_build)
        if not (container.image or container.context):
            container = dataclasses.replace(container, image=image, context=None if is_prebuilt else str(folder))
        mounts = [(one["source"], one["target"], bool(one.get("read_only"))) for one in self._host_mounts]
        command = container.command or Container().command
        return dataclasses.replace(container, binds=container.binds + mounts, command=command)

    def _compose(self) -> Container | None:
        """Harbor's own variables are filled in too. Logs are copied out of a sandbox, so their volumes are dropped."""
        if not (path := self.environment_dir / definition.COMPOSE_FILE_NAME).exists():
            return None
        paths, memory_mb = EnvironmentPaths(), self._effective_memory_mb
        logs = {"AGENT_LOGS": paths.agent_dir, "VERIFIER_LOGS": paths.verifier_dir, "ARTIFACTS": paths.artifacts_dir}
        own = {f"{side}_{name}_PATH": str(folder) for name, folder in logs.items() for side in ("HOST", "ENV")} | {
            "CONTEXT_DIR": str(self.environment_dir.resolve()),
            "MAIN_IMAGE_NAME": "",  # That is the task's own image.
            "PREBUILT_IMAGE_NAME": self.task_env_config.docker_image or "",
            "CPUS": str(self._effective_cpus or ""),
            "MEMORY": f"{memory_mb}M" if memory_mb else "",
        }
        container = read_compose(str(path), {**os.environ, **self._startup_env(), **own})
        binds = [bind for bind in container.binds if bind[0] not in map(str, logs.values())]
        return dataclasses.replace(container, binds=binds)

    def _policy(self, container: Container, profile: SandboxPolicy) -> SandboxPolicy:
        """Harbor has its own timeouts, and an agent's whole work may be one command."""
        policy = profile.replace(wall_seconds=None)
        phases = (self.network_policy, *self._phase_network_policies)
        if any(phase.network_mode != NetworkMode.PUBLIC for phase in phases):
            policy = policy.replace(deny_network=True)
        limit_mb = self._resource_limit_value("memory", auto_mode=ResourceMode.LIMIT)
        request_mb = self._resource_request_value("memory", auto_mode=ResourceMode.LIMIT)
        limits = {
            "cpu_cores": self._resource_limit_value("cpu", auto_mode=ResourceMode.LIMIT),
            "memory_bytes": limit_mb and limit_mb << 20,
            "memory_reserved_bytes": request_mb and request_mb << 20,
        }
        return dataclasses.replace(
            container,
            has_network=False,  # `_apply_network_policy` opens it.
            limits=container.limits | {name: value for name, value in limits.items() if value},
        ).policy_over(policy)

    async def _upload(self, paths: dict[str, Path], folder: str) -> None:
        def as_roots(member: tarfile.TarInfo) -> tarfile.TarInfo:
            member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
            return member

        def pack() -> bytes:
            with _MaskingTar(lease_of(self.sandbox).masker, data := io.BytesIO()) as tar:
                for name, path in paths.items():
                    tar.add(path, name, filter=as_roots)
            return data.getvalue()

        result = await self.sandbox.run(["sh", "-c", _UNPACK, folder], stdin=await asyncio.to_thread(pack), user="root")
        _check(result, f"Uploading to {folder}")


class _MaskingTar(tarfile.TarFile):
    """An archive is binary, so each of its files gets its stand-ins before it is packed."""

    def __init__(self, masker: Masker, file: io.BytesIO) -> None:
        super().__init__(fileobj=file, mode="w")
        self._masker = masker

    def addfile(self, tarinfo: tarfile.TarInfo, fileobj: Any = None) -> None:
        if fileobj and self._masker:
            content = drive(self._masker.data(memoryview(fileobj.read()), f"The file {printable(tarinfo.name)}"))
            tarinfo.size = len(content)
            fileobj = io.BytesIO(content)
        super().addfile(tarinfo, fileobj)


def _from_root(path: str) -> str:
    """To `docker cp`, a relative path starts at the container's root, and not at its working folder."""
    return posixpath.join("/", path)


def _check(result: SandboxResult, what: str) -> None:
    _replies.raise_unless_agents_doing(result)
    if not result.ok:
        raise RuntimeError(f"{what} failed: {_replies.text(result.stderr).strip() or result.message}")


@functools.cache
def _has_cgroup() -> bool:
    result = run_sandboxed(["true"], SandboxPolicy(cpu_cores=1), agent="harbor preflight")
    return result.enforced["cpu_cores"] != "none"
