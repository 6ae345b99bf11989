"""The `governor` sandbox of Inspect, which finds this module through an entry point."""

from __future__ import annotations

import errno
import os
import shlex
from collections.abc import Callable
from typing import Any, Literal, overload

from governor._client.sandbox_core import lease_of
from governor._policy.quantities import format_size
from governor._text.names import printable
from governor.adapters import _replies
from governor.adapters._containers import Container, Program, from_compose, load_compose
from governor.adapters._extras import needs_extra
from governor.adapters._settings import policy_named, with_agent, within_wall_limit
from governor.errors import NoSuchUser, SandboxPolicyError
from governor.policy import SANDBOX_OFF, SandboxPolicy
from governor.pool import Pool
from governor.sandbox_async import AsyncSandbox

with needs_extra("inspect"):
    import anyio
    from inspect_ai.util import (
        ComposeConfig,
        ExecResult,
        OutputLimitExceededError,
        SandboxConnection,
        SandboxEnvironment,
        SandboxEnvironmentLimits,
        SandboxTimeoutError,
        SandboxUserUnsupportedError,
        is_dockerfile,
        sandboxenv,
    )
    from pydantic import BaseModel, ConfigDict, Field, field_serializer, field_validator

    from governor.adapters._inspect_task import expected_container

__all__ = ["GovernorConfig"]


_NOT_LOGGED = "(not logged)"
_DOCKER_SETTINGS, _ALLOWS_WRITES = "x-inspect_docker_sandbox", "unsafe_allow_writable_host_mounts"


class GovernorConfig(BaseModel):
    """`Sandbox`'s arguments, for `SandboxEnvironmentSpec("governor", config)`.

    Inspect writes them to its log. Of `env` and `extra_env` it gets only the names, each with None for its value.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True, hide_input_in_errors=True)

    policy: Any = Field(default="workspace", validate_default=True)
    env: dict[str, str | None] | None = Field(default=None, repr=False)
    cwd: str | os.PathLike[str] | None = None
    extra_env: dict[str, str | None] | None = Field(default=None, repr=False)
    agent: str | None = None
    pool: Pool | str | None = None
    backend: str | None = None
    on_event: Callable[[Any], object] | None = Field(default=None, exclude=True)
    idle_seconds: float | str | None = None

    @field_validator("policy")
    @classmethod
    def _as_policy(cls, value: Any) -> SandboxPolicy:
        return policy_named("workspace").replace(**value) if isinstance(value, dict) else policy_named(value)

    @field_serializer("policy")
    def _without_values(self, policy: SandboxPolicy) -> SandboxPolicy:
        return policy.replace(env={name: _NOT_LOGGED for name, _ in policy.env})

    @field_serializer("pool")
    def _pool_name(self, pool: Pool | str | None) -> str | None:
        return pool.name if isinstance(pool, Pool) else pool

    @field_serializer("env", "extra_env")
    def _names_only(self, variables: dict[str, str | None] | None) -> dict[str, None] | None:
        return None if variables is None else dict.fromkeys(variables)

    def __hash__(self) -> int:
        """Inspect keeps configs in sets, and pydantic's own hash fails on a dict."""
        return hash(self.policy)


def _config(config: BaseModel | str | None) -> GovernorConfig:
    if config is None:
        return GovernorConfig()
    if isinstance(config, str):
        # Inspect turns the name into a whole path if the task's folder holds something called so, such as `workspace`.
        return GovernorConfig(policy=policy_named(os.path.basename(config) if os.path.isabs(config) else config))
    if not isinstance(config, GovernorConfig):
        raise TypeError(
            f"The governor sandbox takes a profile's name or a GovernorConfig, not {type(config).__name__}."
        )
    # This process's own values are no stand-in: the task may have given a dummy in place of a real key.
    pairs = (*config.policy.env, *(config.env or {}).items(), *(config.extra_env or {}).items())
    if names := [name for name, value in pairs if value in (None, _NOT_LOGGED)]:
        raise SandboxPolicyError(
            f"The sandbox's config has no value for {', '.join(names)}, since a log keeps only the names. "
            "Run the task itself again, as eval_set does, or pass the variables on by name, with the policy's keep_env."
        )
    return config


def _container(config: BaseModel | str | None, metadata: dict[str, str]) -> Container | None:
    """From a Dockerfile, which as in Inspect's own sandbox gets no network, or from a compose file."""
    variables = {**os.environ, **{f"SAMPLE_METADATA_{key.upper()}": str(value) for key, value in metadata.items()}}
    if isinstance(config, ComposeConfig):
        return _composed(config.model_dump(exclude_none=True, by_alias=True), "compose.yaml", variables)
    if isinstance(config, str) and is_dockerfile(config):
        return Container(context=os.path.dirname(os.path.abspath(config)), dockerfile=os.path.abspath(config))
    if isinstance(config, str) and config.endswith((".yaml", ".yml")):
        return _composed(load_compose(config), config, variables)
    return None


def _composed(document: Any, path: str, variables: dict[str, str]) -> Container:
    """As in Inspect's Docker sandbox, a sample may write to the host only if the file opts in, with a literal true."""
    container = from_compose(document, path, variables)
    settings = document.get(_DOCKER_SETTINGS)
    if isinstance(settings, dict) and settings.get(_ALLOWS_WRITES) is True:
        return container
    for host, _, is_read_only in container.binds:
        if not is_read_only:
            raise SandboxPolicyError(
                printable(
                    f"{path} lets every sample write to the host's {host}. Add :ro to that volume, or copy the files "
                    f"with Sample.files. Or opt in: add `{_DOCKER_SETTINGS}: {{{_ALLOWS_WRITES}: true}}` to the file."
                )
            )
    return container


@sandboxenv(name="governor")
class GovernorSandboxEnvironment(SandboxEnvironment):
    """One sandbox for each sample. `sandbox` is the open `AsyncSandbox`."""

    def __init__(self, sandbox: AsyncSandbox, policy: SandboxPolicy, user: str | None = None) -> None:
        super().__init__()
        self._user = user
        self._program = Program()
        self.sandbox = sandbox
        self._policy = policy

    @classmethod
    def config_files(cls) -> list[str]:
        return ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return ComposeConfig(**config) if "services" in config else GovernorConfig(**config)

    @classmethod
    async def task_init(cls, task_name: str, config: BaseModel | str | None) -> None:
        if not _container(config, {}):  # A wrong file or name fails the task once, and not each of its samples.
            _config(config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: BaseModel | str | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        container = _container(config, metadata)
        options = with_agent(dict(_config(None if container else config)), task_name)
        if not container and not options["policy"].image:
            container = expected_container(metadata, has_config=config is not None)
        if container:
            container = await container.built(options["policy"])
            options |= {"policy": container.policy_over(options["policy"]), "extra_env": container.env}
        sandbox = await AsyncSandbox(keep_changes=False, **options).open()
        environment = cls(sandbox, options["policy"], container.user if container else None)
        try:
            if container:
                environment._program = await container.start_in(sandbox)
        except BaseException:
            await cls.sample_cleanup(task_name, config, {"default": environment}, True)
            raise
        return {"default": environment}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: BaseModel | str | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        with anyio.CancelScope(shield=True):
            for environment in environments.values():
                await environment.as_type(cls).sandbox.close()

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        user = self._acting(user)
        if any("\0" in word for word in cmd):
            raise ValueError("embedded null byte")  # By these words Inspect knows it for the model's mistake.
        output_bytes = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        if self._policy.output_bytes not in (None, SANDBOX_OFF.output_bytes):  # Only one that was chosen lowers it.
            output_bytes = min(output_bytes, self._policy.output_bytes)
        try:
            result = await self.sandbox.run(
                cmd,
                stdin=input,
                cwd=cwd,
                extra_env=env,
                timeout=within_wall_limit(timeout, self._policy.wall_seconds),
                output_bytes=output_bytes,
                user=user,
            )
        except PermissionError:
            raise
        except NoSuchUser as error:
            return ExecResult(success=False, returncode=126, stdout="", stderr=f"{error}\n")
        except OSError as error:
            status, complaint = _replies.failed_start(error)
            return ExecResult(success=False, returncode=status, stdout="", stderr=complaint)
        # Inspect would show its own SandboxUnavailableError to the model, and go on to score the sample.
        _replies.raise_unless_agents_doing(result)
        await self._program.raise_if_ended()
        # The verdict comes first, as stderr does in Inspect's tools, since they cut a long reply in the middle.
        stdout, stderr = _replies.text(result.stdout), _replies.verdict(result) + _replies.text(result.stderr)
        if result.timed_out:
            raise SandboxTimeoutError(result.message, _replies.followed_by(stderr, stdout), reason="command")
        if result.stdout_dropped or result.stderr_dropped:
            raise OutputLimitExceededError(format_size(output_bytes), _replies.followed_by(stderr, stdout))
        return ExecResult(success=result.ok, returncode=_replies.exit_status(result), stdout=stdout, stderr=stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        try:
            await self.sandbox.write(file, contents, user=self._acting(user))
        except OSError as error:
            if error.errno == errno.EROFS:  # Inspect shows a PermissionError to the model. Any other ends the sample.
                raise PermissionError(errno.EACCES, error.strerror, file) from error
            raise

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        await self._program.raise_if_ended()
        most_bytes = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        try:
            data = await self.sandbox.read(file, max_bytes=most_bytes, user=self._acting(user))
        except OSError as error:
            if error.errno == errno.EFBIG:
                raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None) from error
            raise
        return data.decode() if text else data

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        flags = ["--user", user] if (user := self._acting(user)) else []
        argv = [
            "governor",
            "exec",
            self.sandbox.id,
            *flags,
            "--",
            os.path.basename(lease_of(self.sandbox).opened.shell or "sh"),
            "-l",
        ]
        return SandboxConnection(type="governor", command=shlex.join(argv))

    def _acting(self, user: str | None) -> str | None:
        if user is not None and not self._policy.image:
            raise SandboxUserUnsupportedError(
                f"With no image, a Governor sandbox has one user, and can't act as {user!r}."
            )
        return user or self._user

    def default_polling_interval(self) -> float:
        return 0.2
