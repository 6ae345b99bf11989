"""An environment for mini-swe-agent."""

from __future__ import annotations

import dataclasses
import os
import platform
import weakref
from collections.abc import Sequence
from subprocess import STDOUT
from typing import Any, Self

from governor._client.sandbox_core import lease_of
from governor._text.names import quoted
from governor.adapters import _replies
from governor.adapters._extras import needs_extra
from governor.adapters._settings import check_options, policy_named, with_agent, within_wall_limit
from governor.errors import SandboxPolicyError
from governor.policy import SandboxPolicy, isolates, writable_binds
from governor.sandbox import Sandbox

with needs_extra("mini-swe-agent"):
    from minisweagent.environments.local import LocalEnvironment

__all__ = ["GovernorEnvironment"]

_NO_STATUS = -1  # what mini-swe-agent's environments give for a timeout, or a command that never started


class GovernorEnvironment(LocalEnvironment):
    """One sandbox, in which each action is a new shell. It ends on `cleanup()`, after its block, or when it is dropped.

    `image`, `env`, `forward_env` and `interpreter` are as in mini-swe-agent's Docker environment. `timeout` lowers the
    policy's wall time. A profile that names no image and no writable folder gets the project, which is `cwd` or ours.
    """

    def __init__(
        self,
        policy: SandboxPolicy | str = "workspace",
        *,
        image: str | None = None,
        cwd: str | os.PathLike[str] | None = None,
        env: dict[str, str] | None = None,
        forward_env: Sequence[str] = (),
        interpreter: Sequence[str] | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> None:
        check_options(options)
        self._policy = policy_named(policy).replace(**{"image": image} if image else {})
        if (
            isinstance(policy, str)
            and isolates(self._policy)
            and not (self._policy.image or writable_binds(self._policy))
        ):
            if not os.path.isdir(cwd or "."):
                raise SandboxPolicyError(
                    f"cwd: {quoted(cwd)} is no folder here. If it is one in an image, name that image."
                )
            self._policy = self._policy.with_binds(rw=[cwd or "."])
        self._interpreter = interpreter
        self._timeout_s = within_wall_limit(timeout, self._policy.wall_seconds)
        super().__init__(env=env or {})
        forwarded = {name: os.environ[name] for name in forward_env if name in os.environ}
        options["extra_env"] = {**forwarded, **self.config.env, **(options.get("extra_env") or {})}
        self.sandbox = Sandbox(self._policy, cwd=cwd or None, **with_agent(options, "mini-swe-agent"))
        self.config.cwd = self.sandbox.workdir
        # Its runners never call `cleanup`. Letting go of the keeper ends the sandbox, and is safe in any thread.
        weakref.finalize(self, lease_of(self.sandbox).drop)

    def execute(self, action: dict[str, Any], cwd: str = "", *, timeout: float | None = None) -> dict[str, Any]:
        timeout_s = within_wall_limit(timeout or self._timeout_s, self._policy.wall_seconds)
        text = action.get("command", "")
        command = [*self._interpreter, text] if self._interpreter else text
        try:
            result = self.sandbox.run(command, cwd=cwd or None, stderr=STDOUT, timeout=timeout_s)
        except OSError as error:
            return {"output": "", "returncode": _NO_STATUS, "exception_info": _replies.failed_start(error)[1].strip()}
        except SandboxPolicyError as error:  # The model wrote what no shell can be given, such as a NUL.
            return {"output": "", "returncode": _NO_STATUS, "exception_info": str(error)}
        _replies.raise_unless_agents_doing(result)
        output = {
            "output": _replies.text(result.stdout),
            "returncode": _NO_STATUS if result.timed_out else _replies.exit_status(result),
            "exception_info": _replies.verdict(result).strip(),
            "extra": {"outcome": result.outcome.value, "run_id": result.run_id},
        }
        self._check_finished(output)
        return output

    def get_template_vars(self, **kwargs: Any) -> dict[str, Any]:
        """The caller's own variables are left out, since the sandbox may keep them from the agent."""
        return self._settings() | platform.uname()._asdict() | kwargs

    def serialize(self) -> dict[str, Any]:
        kind = f"{type(self).__module__}.{type(self).__name__}"
        settings = self._settings() | {"env": sorted(self.config.env)}  # The values may be secrets.
        return {"info": {"config": {"environment": settings, "environment_type": kind}}}

    def cleanup(self) -> None:
        self.sandbox.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cleanup()

    def _settings(self) -> dict[str, Any]:
        policy = dataclasses.asdict(self._policy) | {"env": [name for name, _ in self._policy.env]}
        return {**self.config.model_dump(), "timeout": self._timeout_s, "policy": policy}
