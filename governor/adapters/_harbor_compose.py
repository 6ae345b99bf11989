"""The compose files and variables of a Harbor task, in the order that Harbor's own Docker environment gives them."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harbor.constants import MAIN_SERVICE_NAME
from harbor.environments.docker import COMPOSE_BUILD_PATH, COMPOSE_PREBUILT_PATH
from harbor.environments.docker.compose_env import ComposeInfraEnvVars
from harbor.models.trial.paths import EnvironmentPaths

from governor.adapters._compose import ComposeProject, lasting_image_name

_COMPOSE_KEYS = {"cpu_cores": "cpus", "memory_bytes": "mem_limit", "memory_reserved_bytes": "mem_reservation"}
_PATHS = EnvironmentPaths()
_LOGS = {"AGENT_LOGS": _PATHS.agent_dir, "VERIFIER_LOGS": _PATHS.verifier_dir, "ARTIFACTS": _PATHS.artifacts_dir}
# Logs are copied out of a sandbox, so the host has no folders for them. These paths only mark where a task binds one.
_HOST_LOGS = {f"/harbor-logs/{name.lower()}": name for name in _LOGS}


@dataclass(frozen=True)
class ComposeTask:
    folder: Path
    files: list[Path]
    prebuilt_image: str | None
    env: dict[str, str]
    mounts: list[Any]
    limits: dict[str, Any]  # These are fields of a policy.
    cpus: float | None
    memory_mb: int | None

    async def describe_to(self, project: ComposeProject) -> None:
        project.variables |= self.env | self._harbors_variables()
        project.add_document(_for_main({_COMPOSE_KEYS[name]: value for name, value in self.limits.items()}))
        project.add_file(COMPOSE_PREBUILT_PATH if self.prebuilt_image else COMPOSE_BUILD_PATH)
        for path in self.files:
            project.add_file(path)
        # Each value goes through a variable of its own, so that it is neither written to a file nor expanded.
        environment = {}
        for index, (name, value) in enumerate(self.env.items()):
            project.variables[f"GOVERNOR_TASK_VALUE_{index}"] = value
            environment[name] = f"${{GOVERNOR_TASK_VALUE_{index}}}"
        project.add_document(_for_main({"environment": environment, "volumes": self.mounts}))
        project.add_document(_logs_as_volumes(await project.config()))

    def _harbors_variables(self) -> dict[str, str]:
        variables = ComposeInfraEnvVars(
            main_image_name=lasting_image_name(str(self.folder)),
            context_dir=str(self.folder),
            prebuilt_image_name=self.prebuilt_image,
            cpus=self.cpus,
            memory=f"{self.memory_mb}M" if self.memory_mb else None,
        ).to_env_dict()
        for host_path, name in _HOST_LOGS.items():
            variables[f"HOST_{name}_PATH"] = host_path
            variables[f"ENV_{name}_PATH"] = str(_LOGS[name])
        return variables


def _for_main(settings: dict[str, Any]) -> dict[str, Any]:
    return {"services": {MAIN_SERVICE_NAME: settings}}


def _logs_as_volumes(config: dict[str, Any]) -> dict[str, Any]:
    """Return a document that replaces each bind of a log folder by a volume, which the services still share."""
    services: dict[str, Any] = {}
    volumes: dict[str, Any] = {}
    for name, service in config["services"].items():
        for mount in service.get("volumes", ()):
            if mount.get("source") not in _HOST_LOGS:
                continue
            volume = f"harbor_{_HOST_LOGS[mount['source']].lower()}"
            volumes[volume] = {}
            replacement = {"type": "volume", "source": volume, "target": mount["target"]}
            replacement["read_only"] = mount.get("read_only", False)
            services.setdefault(name, {"volumes": []})["volumes"].append(replacement)
            # Harbor fetches the logs from the main service, wherever they were written.
            folder = _LOGS[_HOST_LOGS[mount["source"]]]
            in_main = {"type": "volume", "source": volume, "target": str(folder)}
            services.setdefault(MAIN_SERVICE_NAME, {"volumes": []})["volumes"].append(in_main)
    return {"services": services, "volumes": volumes}
