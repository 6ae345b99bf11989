"""An environment for Harbor: `harbor run --env governor.adapters.harbor:GovernorEnvironment`."""

from __future__ import annotations

import asyncio
import functools
import io
import posixpath
import tarfile
import tempfile
from pathlib import Path
from typing import Any

from governor._client.sandbox_core import allow_only, lease_of
from governor._client.secrets import Masker
from governor._client.steps import drive, drive_async
from governor._policy.hosts import EVERYWHERE, checked_hosts
from governor._text.names import printable, quoted
from governor.adapters import _replies
from governor.adapters._containers import ImageSource, LoneService, Service, run_in
from governor.adapters._extras import needs_extra
from governor.adapters._settings import policy_named, with_agent
from governor.errors import SandboxGone, SandboxPolicyError
from governor.policy import SandboxPolicy, reachable_hosts
from governor.result import SandboxResult
from governor.run import run_sandboxed
from governor.sandbox_async import AsyncSandbox

with needs_extra("harbor"):
    from harbor.constants import MAIN_SERVICE_NAME
    from harbor.environments import definition
    from harbor.environments.base import BaseEnvironment, ExecResult, SandboxBuildFailedError, transfer_tar_filter
    from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
    from harbor.environments.options import EnvironmentOptions
    from harbor.models.task.config import NetworkMode, NetworkPolicy
    from harbor.models.trial.config import ResourceMode
    from harbor.models.trial.paths import EnvironmentPaths
    from pydantic import Field

    from governor.adapters._compose import ComposeProject
    from governor.adapters._harbor_compose import ComposeTask

__all__ = ["GovernorEnvironment"]

_UNPACK = 'mkdir -p "$0" && tar -xf - -C "$0"'


class GovernorOptions(EnvironmentOptions):
    policy: Any = Field(default="workspace", description="A profile's name. A task's own resources win over it.")
    pool: Any = Field(default=None, description="The name of a pool in Governor's config file.")
    backend: str | None = Field(default=None, description="auto, systemd, cgroup or portable.")
    public_hosts: list[str] = Field(
        default=[EVERYWHERE], description="What a public network and a build reach, besides the profile's allow_hosts."
    )


class GovernorEnvironment(BaseEnvironment):
    """One sandbox for each trial, or for each service of its compose file. `sandbox` is the agent's."""

    options_model = GovernorOptions
    _lone: LoneService | None = None
    _project: ComposeProject | None = None
    _could_not_start = False

    @staticmethod
    def type() -> str:
        return "governor"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        entries = ("hostnames", "wildcard_hostnames", "ipv4_addresses", "ipv6_addresses")
        kinds = {f"network_allowlist_{kind}": True for kind in entries}
        return EnvironmentCapabilities(
            disable_internet=True, network_allowlist=True, dynamic_network_policy=True, docker_compose=True, **kinds
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        has_cgroup = _has_cgroup()
        return EnvironmentResourceCapabilities(
            memory_limit=True, memory_request=has_cgroup, cpu_limit=has_cgroup, fractional_cpus=True
        )

    @property
    def sandbox(self) -> AsyncSandbox:
        return self._service(None).sandbox

    @property
    def _uses_compose(self) -> bool:
        return bool(self._compose_files())

    async def start(self, force_build: bool) -> None:
        profile = policy_named(self.options.policy)
        self._public_hosts = checked_hosts(tuple(self.options.public_hosts))
        self._profiles_hosts = reachable_hosts(profile)
        options = with_agent({"pool": self.options.pool, "backend": self.options.backend}, self.environment_name)
        is_prebuilt = definition.should_use_prebuilt_docker_image(
            self.environment_dir, docker_image=self.task_env_config.docker_image, force_build=force_build
        )
        self._could_not_start = True
        if self._uses_compose:
            await self._start_project(profile, options, is_prebuilt)
        else:
            await self._start_alone(profile, options, is_prebuilt)
        self._could_not_start = False
        paths = EnvironmentPaths()
        await self._upload({}, self.task_env_config.workdir or ".")
        await self.ensure_dirs([paths.agent_dir, paths.verifier_dir, paths.artifacts_dir])
        await self._upload_environment_dir_after_start()

    async def _start_alone(self, profile: SandboxPolicy, options: dict[str, Any], is_prebuilt: bool) -> None:
        source = ImageSource(self.task_env_config.docker_image, None if is_prebuilt else str(self.environment_dir))
        try:
            image = await source.stored(profile, self._public_hosts)
        except SandboxPolicyError as error:
            raise SandboxBuildFailedError(str(error)) from error
        policy = self._with_mounts(self._policy(profile)).replace(image=image, **self._limits())
        self._lone = LoneService(policy, extra_env=self._startup_env(), **options)
        await self._lone.sandbox.open()
        if policy.deny_network:
            await self._apply_network_policy(self.network_policy)
        await self._lone.start_entrypoint(image)

    async def _start_project(self, profile: SandboxPolicy, options: dict[str, Any], is_prebuilt: bool) -> None:
        task = ComposeTask(
            folder=self.environment_dir.resolve(),
            files=self._compose_files(),
            prebuilt_image=self.task_env_config.docker_image if is_prebuilt else None,
            env=self._startup_env(),
            mounts=list(self._host_mounts),
            limits=self._limits(),
            cpus=self._effective_cpus,
            memory_mb=self._effective_memory_mb,
        )
        policy = self._policy(profile)
        self._project = ComposeProject(task.folder, policy, public_hosts=self._public_hosts, **options)
        await self._project.open()
        await task.describe_to(self._project)
        try:
            await self._project.build()
        except SandboxPolicyError as error:
            raise SandboxBuildFailedError(str(error)) from error
        if policy.deny_network:
            await self._apply_network_policy(self.network_policy)
        await self._project.up()

    async def stop(self, delete: bool) -> None:
        task = self._project or self._lone
        self._project = None
        self._lone = None
        if task:
            await asyncio.shield(task.close())

    async def stop_service(self, service: str) -> None:
        if self._project:
            await self._project.stop(service)
        else:
            await super().stop_service(service)

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        cwd = cwd or self.task_env_config.workdir
        return await self._run(None, command, cwd, self._merge_env(env), timeout_sec, self._resolve_user(user))

    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        """The task's user, working folder and variables are the agent's, and don't apply to a sidecar."""
        if self.is_main_service(service):
            return await self.exec(command, cwd, env, timeout_sec, user)
        return await self._run(service, command, cwd, env, timeout_sec, user)

    async def _run(
        self,
        service_name: str | None,
        command: str,
        cwd: str | None,
        env: dict[str, str] | None,
        timeout_sec: int | None,
        user: str | int | None,
    ) -> ExecResult:
        service = self._service(service_name)
        callback = self._output_callback()
        try:
            result = await run_in(
                service,
                command,
                cwd=cwd,
                extra_env=env,
                timeout=timeout_sec or None,
                user=service.user if user is None else user,
                on_output=callback and (lambda stream, chunk: callback(_replies.text(chunk), stream)),
            )
        except OSError as error:
            status, complaint = _replies.failed_start(error)
            return ExecResult(stdout="", stderr=complaint, return_code=status)
        news = service.take_news()
        # An agent may drop a command's output, and the trial's log must still say what was ended and why.
        if result.killed or result.hits:
            self.logger.debug(result.message)
        if news:
            self.logger.debug(news)
        if result.timed_out:
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")  # As its other environments do.
        verdict = _replies.verdict(result) + news
        stdout = _replies.text(result.stdout)
        if stdout and not result.ok:  # Some of Harbor's agents show the model stderr only when stdout is empty.
            stdout = _replies.followed_by(stdout, verdict)
        stderr = _replies.followed_by(_replies.text(result.stderr), verdict)
        return ExecResult(stdout=stdout, stderr=stderr, return_code=_replies.exit_status(result))

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        target = _from_root(target_path)
        is_folder = await run_in(self._service(None), ["sh", "-c", 'test -d "$0"', target], user="root")
        folder, name = (target, "") if is_folder.ok else posixpath.split(target)
        await self._upload({name or Path(source_path).name: Path(source_path).resolve()}, folder)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self._upload({path.name: path for path in Path(source_dir).iterdir()}, _from_root(target_dir))

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.service_download_file(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.service_download_dir(source_dir, target_dir)

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        data = await self._service(service).sandbox.read(_from_root(source_path), max_bytes=None, user="root")
        target = Path(target_path)
        if target.is_dir():
            target /= posixpath.basename(source_path)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(data)

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        if self._could_not_start:  # Harbor still asks for the logs, and an error here would bury the real one.
            return
        with tempfile.TemporaryFile() as file:
            argv = ["tar", "-cf", "-", "-C", _from_root(source_dir), "."]
            result = await self._service(service).sandbox.run(argv, stdout=file, user="root")
            if b"changed as we read it" not in result.stderr or result.exit_code != 1:
                _check(result, f"Downloading {source_dir}")
            file.seek(0)
            Path(target_dir).mkdir(parents=True, exist_ok=True)
            with tarfile.open(fileobj=file) as tar:
                await asyncio.to_thread(tar.extractall, target_dir, filter=transfer_tar_filter)

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        """Neither the profile nor one of its secrets opens a host that the task has closed."""
        if network_policy.network_mode == NetworkMode.PUBLIC:
            hosts = [*self._profiles_hosts, *self._public_hosts]
        else:
            hosts = [f"[{host}]" if ":" in host else host for host in network_policy.allowed_hosts]
        if self._project:
            await self._project.allow_only(hosts)
        else:
            await drive_async(allow_only(self.sandbox, hosts))

    def _validate_definition(self) -> None:
        """What Governor can't run is refused by `start`, since an error from here would end the other trials too."""
        definition.require_agent_environment_definition(
            self.environment_dir,
            docker_image=self.task_env_config.docker_image,
            extra_docker_compose_paths=self.extra_docker_compose_paths,
        )

    def _service(self, name: str | None) -> Service:
        if self._project:
            return self._project.service(name or MAIN_SERVICE_NAME)
        if not self._lone:
            raise SandboxGone("This trial's sandbox has not been started, or has been stopped.")
        if not self.is_main_service(name):
            raise SandboxPolicyError(f"The task has no compose file, so it has no service {quoted(name)}.")
        return self._lone

    def _compose_files(self) -> list[Path]:
        own = self.environment_dir / definition.COMPOSE_FILE_NAME
        return [path.resolve() for path in (own, *self.extra_docker_compose_paths) if path.exists()]

    def _policy(self, profile: SandboxPolicy) -> SandboxPolicy:
        """Harbor has its own timeouts, and an agent's whole work may be one command.

        At the memory limit one process is killed, as under Docker, so that a test script lives to write its reward.
        """
        policy = profile.replace(wall_seconds=None, kill_on=[limit for limit in profile.kill_on if limit != "memory"])
        phases = (self.network_policy, *self._phase_network_policies)
        if EVERYWHERE not in self._public_hosts or any(phase.network_mode != NetworkMode.PUBLIC for phase in phases):
            policy = policy.replace(deny_network=True)
        return policy

    def _limits(self) -> dict[str, Any]:
        """Return the task's own resources, as fields of a policy."""
        limit_mb = self._resource_limit_value("memory", auto_mode=ResourceMode.LIMIT)
        request_mb = self._resource_request_value("memory", auto_mode=ResourceMode.LIMIT)
        limits = {
            "cpu_cores": self._resource_limit_value("cpu", auto_mode=ResourceMode.LIMIT),
            "memory_bytes": limit_mb and limit_mb << 20,
            "memory_reserved_bytes": request_mb and request_mb << 20,
        }
        return {name: value for name, value in limits.items() if value}

    def _with_mounts(self, policy: SandboxPolicy) -> SandboxPolicy:
        places: dict[str, str] = {}
        for mount in self._host_mounts:
            source = mount["source"]
            if places.setdefault(source, mount["target"]) != mount["target"]:
                raise SandboxPolicyError(f"The task binds {printable(source)} at two places. Use a compose file.")
            policy = policy.with_binds(ro=[source]) if mount.get("read_only") else policy.with_binds(rw=[source])
        return policy.replace(bind_at=dict(policy.bind_at) | places)

    async def _upload(self, paths: dict[str, Path], folder: str) -> None:
        service = self._service(None)
        await service.check()
        masker = lease_of(service.sandbox).masker

        def as_roots(member: tarfile.TarInfo) -> tarfile.TarInfo:
            member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
            return member

        def pack() -> bytes:
            with _MaskingTar(masker, data := io.BytesIO()) as tar:
                for name, path in paths.items():
                    tar.add(path, name, filter=as_roots)
            return data.getvalue()

        archive = await asyncio.to_thread(pack)
        result = await run_in(service, ["sh", "-c", _UNPACK, folder], stdin=archive, user="root")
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
