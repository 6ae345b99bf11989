"""The `governor` sandbox of Inspect, which finds this module through an entry point."""

from __future__ import annotations

import errno
import os
import shlex
from collections.abc import Callable
from typing import Any, Literal, overload

from governor._client.sandbox_core import lease_of
from governor._policy.quantities import format_size
from governor.adapters import _replies
from governor.adapters._containers import ImageSource, LoneService, Service, run_in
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

    from governor.adapters import _inspect_compose
    from governor.adapters._inspect_task import expected_image

__all__ = ["GovernorConfig"]


_NOT_LOGGED = "(not logged)"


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


def _dockerfile(config: BaseModel | str | None) -> ImageSource | None:
    """As in Inspect's own sandbox, a container that comes from a Dockerfile gets no network."""
    if isinstance(config, str) and is_dockerfile(config):
        return ImageSource(context=os.path.dirname(os.path.abspath(config)), dockerfile=os.path.abspath(config))
    return None


@sandboxenv(name="governor")
class GovernorSandboxEnvironment(SandboxEnvironment):
    """One sandbox for each sample, or for each service of its compose file."""

    def __init__(self, service: Service, policy: SandboxPolicy, has_image: bool) -> None:
        super().__init__()
        self._service = service
        self._policy = policy
        self._has_image = has_image

    @property
    def sandbox(self) -> AsyncSandbox:
        return self._service.sandbox

    @classmethod
    def config_files(cls) -> list[str]:
        return ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return ComposeConfig(**config) if "services" in config else GovernorConfig(**config)

    @classmethod
    async def task_init(cls, task_name: str, config: BaseModel | str | None) -> None:
        """A wrong name, or a lack of Compose, fails the task once, and not each of its samples."""
        if _inspect_compose.is_compose(config):
            await _inspect_compose.check_task(config)
        elif not _dockerfile(config):
            _config(config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: BaseModel | str | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        if _inspect_compose.is_compose(config):
            policy = GovernorConfig().policy
            services = await _inspect_compose.bring_up(config, metadata, policy, task_name)
            return {name: cls(service, policy, has_image=True) for name, service in services.items()}
        source = _dockerfile(config)
        options = with_agent(dict(_config(None if source else config)), task_name)
        policy = options.pop("policy")
        if not source and not policy.image:
            source = expected_image(metadata, has_config=config is not None)
        if source:
            policy = policy.replace(image=await source.stored(policy))
        service = LoneService(policy, **options)
        await service.sandbox.open()
        try:
            if source:
                await service.start_entrypoint(policy.image)
        except BaseException:
            with anyio.CancelScope(shield=True):
                await service.close()
            raise
        return {"default": cls(service, policy, has_image=bool(policy.image))}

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
                await environment.as_type(cls)._service.close()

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
        # Inspect would show its own SandboxUnavailableError to the model and score the sample, so ours pass through.
        try:
            result = await run_in(
                self._service,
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
        # The verdict comes first, as stderr does in Inspect's tools, since they cut a long reply in the middle.
        stdout = _replies.text(result.stdout)
        stderr = _replies.verdict(result) + self._service.take_news() + _replies.text(result.stderr)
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
        await self._service.check()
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
        if user is not None and not self._has_image:
            raise SandboxUserUnsupportedError(
                f"With no image, a Governor sandbox has one user, and can't act as {user!r}."
            )
        return user or self._service.user

    def default_polling_interval(self) -> float:
        return 0.2
