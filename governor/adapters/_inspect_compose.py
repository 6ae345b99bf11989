"""An Inspect sample's compose file, under the rules of Inspect's own Docker sandbox."""

from __future__ import annotations

import asyncio
from pathlib import Path
from typing import Any

import anyio
from inspect_ai.util import ComposeConfig

from governor._client.compose_program import find_compose
from governor._policy.hosts import EVERYWHERE
from governor._text.names import printable, quoted
from governor.adapters._compose import ComposeProject
from governor.adapters._containers import Service
from governor.adapters._settings import with_agent
from governor.errors import SandboxPolicyError
from governor.policy import SandboxPolicy

_DOCKER_SETTINGS = "x-inspect_docker_sandbox"
_ALLOWS_WRITES = "unsafe_allow_writable_host_mounts"


def is_compose(config: object) -> bool:
    return isinstance(config, ComposeConfig) or (isinstance(config, str) and config.endswith((".yaml", ".yml")))


async def check_task(config: Any) -> None:
    """The file itself is read for each sample, since its variables may come from the sample's metadata."""
    await asyncio.to_thread(find_compose)
    if isinstance(config, str) and not Path(config).is_file():
        raise SandboxPolicyError(f"There is no compose file {quoted(config)}. Check the task's `sandbox`.")


async def bring_up(config: Any, metadata: dict[str, str], policy: SandboxPolicy, task_name: str) -> dict[str, Service]:
    """Return the services that are running, by name. The default one comes first, which is how Inspect knows it."""
    if policy.deny_network:
        policy = policy.replace(allow_hosts=(*policy.allow_hosts, EVERYWHERE))
    folder = Path(config).resolve().parent if isinstance(config, str) else Path.cwd()
    project = ComposeProject(folder, policy, **with_agent({}, task_name))
    try:
        await project.open()
        for key, value in metadata.items():
            name = f"SAMPLE_METADATA_{key.replace(' ', '_').upper()}"
            if _fits_in_a_variable(name, str(value)):
                project.variables[name] = str(value)
        if isinstance(config, str):
            project.add_file(Path(config).resolve())
        else:
            project.add_document(config.model_dump(mode="json", exclude_none=True, by_alias=True))
        document = await project.config()
        _refuse_writes_to_host(document)
        default = _default_service(document)
        await project.build()
        await project.up()
        services = {name: project.service(name) for name in (default, *project.running())}
        await services[default].check()
    except BaseException:
        with anyio.CancelScope(shield=True):
            await project.close()
        raise
    return dict(services)


def _fits_in_a_variable(name: str, value: str) -> bool:
    """Metadata may hold a whole patch or a log, which would keep Compose from starting at all."""
    entry = f"{name}={value}"
    return "=" not in name and "\0" not in entry and len(entry.encode(errors="replace")) < 128 << 10


def _default_service(document: dict[str, Any]) -> str:
    marked = [name for name, service in document["services"].items() if service.get("x-default")]
    if not marked and "default" not in document["services"]:
        raise SandboxPolicyError(
            "The compose file has no default service. Name one `default`, or add `x-default: true` to one."
        )
    return marked[-1] if marked else "default"


def _refuse_writes_to_host(document: dict[str, Any]) -> None:
    """A sample may write to the host only if the file opts in, with a literal true."""
    settings = document.get(_DOCKER_SETTINGS)
    if isinstance(settings, dict) and settings.get(_ALLOWS_WRITES) is True:
        return
    for service in document["services"].values():
        for mount in service.get("volumes", ()):
            if mount["type"] == "bind" and not mount.get("read_only"):
                raise SandboxPolicyError(
                    f"The compose file lets every sample write to the host's {printable(mount['source'])}. Add :ro to "
                    "that volume, or copy the files with Sample.files. "
                    f"Or opt in: add `{_DOCKER_SETTINGS}: {{{_ALLOWS_WRITES}: true}}` to the file."
                )
