"""A task's container, as its Dockerfile or its compose file describes it, and the sandbox that stands in for it."""

from __future__ import annotations

import asyncio
import dataclasses
import os
import re
import shlex
import signal
from collections.abc import Mapping
from dataclasses import dataclass, field
from subprocess import DEVNULL, PIPE
from typing import Any

from governor._client.request import image_named
from governor._policy.hosts import EVERYWHERE
from governor._policy.images import checked_image
from governor._policy.quantities import parse_size
from governor._text.names import printable, quoted
from governor.adapters import _replies
from governor.build import build_image
from governor.errors import SandboxGone, SandboxPolicyError
from governor.policy import SandboxPolicy
from governor.process_async import AsyncSandboxedProcess
from governor.result import Outcome
from governor.sandbox_async import AsyncSandbox

_READ = (
    *("image", "build", "command", "entrypoint", "working_dir", "environment", "user", "volumes", "network_mode"),
    *("mem_limit", "mem_reservation", "cpus", "pids_limit", "deploy", "tty", "stdin_open"),
)
# These say nothing that matters to one container, which nothing outside connects to.
_MOOT = (
    *("init", "stop_grace_period", "restart", "pull_policy", "platform", "hostname"),
    *("container_name", "labels", "expose", "ports", "shm_size", "memswap_limit"),
)
_IDLE = (["tail", "-f", "/dev/null"], ["sleep", "infinity"], ["sh", "-c", "sleep infinity"])
# Under Docker the program is the first process, so it outlives a command's `pkill`. That must not void a score here.
_SENT_BY_COMMANDS = (signal.SIGHUP, signal.SIGINT, signal.SIGKILL, signal.SIGTERM)
_MOST_SAID_BYTES = 1000
_VARIABLE = re.compile(r"\$(?:(\$)|(\w+)|\{(\w+)(?:(:?[-+?])((?:[^{}]|\{[^{}]*\})*))?\}|(\{))")


@dataclass(frozen=True)
class Container:
    image: str | None = None
    context: str | None = None  # The folder to build, if it has no image.
    dockerfile: str | None = None
    build_args: dict[str, str] = field(default_factory=dict)
    workdir: str | None = None
    user: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    limits: dict[str, Any] = field(default_factory=dict)
    binds: list[tuple[str, str, bool]] = field(default_factory=list)  # The host's path, the place, and if read-only.
    has_network: bool = False
    has_open_stdin: bool = False  # A shell that is the program then waits, and keeps the container open.
    entrypoint: list[str] | None = None
    command: list[str] | None = field(default_factory=lambda: ["sleep", "infinity"])  # None is the image's own.

    async def built(self, policy: SandboxPolicy) -> Container:
        """With an image that is in the store. A build runs under the policy's limits, and not under the task's."""
        if self.context:
            options: dict[str, Any] = {"dockerfile": self.dockerfile, "build_args": self.build_args, "policy": policy}
            name = await asyncio.to_thread(build_image, self.context, **options)
        else:
            name = checked_image(self.image)
        image = await asyncio.to_thread(image_named, name)
        own_command = image.command if self.entrypoint is None else []
        return dataclasses.replace(
            self,
            image=name,
            context=None,
            entrypoint=image.entrypoint if self.entrypoint is None else self.entrypoint,
            command=own_command if self.command is None else self.command,
        )

    def policy_over(self, policy: SandboxPolicy) -> SandboxPolicy:
        """A container has ports of its own, so its network is the proxy's unless the policy opens the host's."""
        policy = policy.replace(image=self.image, workdir=self.workdir or policy.workdir, **self.limits)
        if self.has_network and policy.deny_network:
            policy = policy.replace(allow_hosts=(*policy.allow_hosts, EVERYWHERE))
        ro, rw = ([host for host, _, is_read_only in self.binds if is_read_only == kind] for kind in (True, False))
        places = {host: place for host, place, _ in self.binds}
        if twice := next((host for host, place, _ in self.binds if places[host] != place), None):
            raise SandboxPolicyError(f"The task binds {printable(twice)} at two places, and Governor at only one.")
        return policy.with_binds(ro=ro, rw=rw).replace(bind_at=dict(policy.bind_at) | places)

    async def start_in(self, sandbox: AsyncSandbox) -> Program:
        """Start the container's own program, unless that only keeps it open. Keep what this gives until the end."""
        argv = [*(self.entrypoint or ()), *(self.command or ())]
        if not argv or argv in _IDLE:
            return Program()
        stdin = PIPE if self.has_open_stdin else None
        return Program(await sandbox.start(argv, stdin=stdin, stdout=DEVNULL, user=self.user), shlex.join(argv))


@dataclass(frozen=True)
class Program:
    """A container's entrypoint and command. Under Docker, the container stops when that ends."""

    process: AsyncSandboxedProcess | None = None
    command: str = ""

    async def raise_if_ended(self) -> None:
        """What happens afterwards says nothing about the agent, and must not be scored."""
        if not self.process or not self.process.poll():
            return
        result = await self.process.communicate()
        _replies.raise_unless_agents_doing(result)
        if result.outcome is Outcome.SIGNALED and -result.exit_code in _SENT_BY_COMMANDS:
            return
        said = _replies.text(result.stderr[-_MOST_SAID_BYTES:]).strip()
        raise SandboxGone(
            printable(
                f"The container's own program, {quoted(self.command)}, has ended, which stops a container. "
                f"Mend the task's entrypoint or command, so that it keeps running. {result.message} {said}".strip()
            )
        )


def load_compose(path: str) -> Any:
    import yaml

    try:
        with open(path, "rb") as file:
            return yaml.safe_load(file)
    except (yaml.YAMLError, RecursionError) as error:
        raise SandboxPolicyError(printable(f"{path} is not valid YAML: {' '.join(str(error).split())}")) from None


def read_compose(path: str, variables: Mapping[str, str]) -> Container:
    return from_compose(load_compose(path), path, variables)


def from_compose(document: Any, path: str, variables: Mapping[str, str]) -> Container:
    """Relative paths start beside `path`. `variables` fill in `${NAME}`."""
    try:
        if not (services := isinstance(document, dict) and document.get("services")):
            raise SandboxPolicyError("it has no services. Give it one, with an image or a build.")
        if len(services) != 1:
            raise SandboxPolicyError(
                f"it has {len(services)} services ({', '.join(map(quoted, services))}), and a Governor sandbox is "
                "one container. Run this task with Docker."
            )
        (service,) = services.values()
        for key in service or ():
            if key not in (*_READ, *_MOOT) and not key.startswith("x-"):
                raise SandboxPolicyError(f"Governor can't give a container {quoted(key)}. Run this task with Docker.")
        service = _filled_in({key: service[key] for key in _READ if key in (service or ())}, variables, depth=0)
        return _container(service, os.path.dirname(os.path.abspath(path)), variables)
    except SandboxPolicyError as error:
        raise SandboxPolicyError(f"{printable(path)}: {error}") from None
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise SandboxPolicyError(
            printable(f"{path} is not a compose file that Governor can read ({error!r}).")
        ) from None


def _container(service: dict[str, Any], folder: str, variables: Mapping[str, str]) -> Container:
    build = {"context": service["build"]} if isinstance(service.get("build"), str) else service.get("build")
    resources = service.get("deploy", {}).get("resources", {})
    most, least = resources.get("limits", {}), resources.get("reservations", {})
    if least.get("devices") or (build or {}).get("target"):
        raise SandboxPolicyError("Governor gives a container no devices, and builds only a Dockerfile's last stage.")
    if (network_mode := service.get("network_mode", "bridge")) not in ("none", "bridge"):
        raise SandboxPolicyError(f"Governor has no network_mode {quoted(network_mode)}. Write none, or leave it out.")
    limits = {
        "memory_bytes": _size(service.get("mem_limit") or most.get("memory")),
        "memory_reserved_bytes": _size(service.get("mem_reservation") or least.get("memory")),
        "cpu_cores": float(service.get("cpus") or most.get("cpus") or 0),
        "nproc": max(0, int(service.get("pids_limit") or most.get("pids") or 0)),
    }
    return Container(
        image=service.get("image"),
        context=None if build is None else os.path.join(folder, build.get("context", ".")),
        dockerfile=(build or {}).get("dockerfile"),
        build_args=_pairs((build or {}).get("args"), variables),
        workdir=service.get("working_dir"),
        user=str(service["user"]) if "user" in service else None,
        env=_pairs(service.get("environment"), variables),
        limits={name: value for name, value in limits.items() if value},
        binds=[_bind(volume, folder) for volume in service.get("volumes", ())],
        has_network=network_mode != "none",
        has_open_stdin=bool(service.get("tty") or service.get("stdin_open")),
        entrypoint=_words(service.get("entrypoint")),
        command=_words(service.get("command")),
    )


def _filled_in(value: Any, variables: Mapping[str, str], depth: int) -> Any:
    if depth > 5 or (isinstance(value, (dict, list)) and len(value) > (1000 if depth < 3 else 20)):
        raise SandboxPolicyError("it is nested too deeply, or has a list that is too long, for a service.")
    if isinstance(value, dict):
        return {key: _filled_in(item, variables, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_filled_in(item, variables, depth + 1) for item in value]
    if not isinstance(value, str):
        return value
    return _expanded(value, variables)


def _expanded(text: str, variables: Mapping[str, str]) -> str:
    def value_of(found: re.Match[str]) -> str:
        dollar, bare, name, operator, word, is_unreadable = found.groups("")
        if is_unreadable:
            raise SandboxPolicyError(f"Governor can't read the variable in {quoted(text)}. For a dollar, write $$.")
        value = variables.get(bare or name)
        is_set = bool(value) if operator.startswith(":") else value is not None
        if operator.endswith("?") and not is_set:
            raise SandboxPolicyError(f"it needs the variable {name} ({quoted(word)}). Set that.")
        if operator.endswith("+" if is_set else "-"):
            return _expanded(word, variables)
        return dollar or value or ""

    return _VARIABLE.sub(value_of, text)


def _pairs(given: Any, variables: Mapping[str, str]) -> dict[str, str]:
    """A name with no value takes the caller's."""
    items = given.items() if isinstance(given, dict) else (re.split("=", one, maxsplit=1) for one in given or ())
    pairs = {name: rest[0] if rest and rest[0] is not None else variables.get(name) for name, *rest in items}
    texts = {name: str(value).lower() if isinstance(value, bool) else value for name, value in pairs.items()}
    return {name: str(value) for name, value in texts.items() if value is not None}


def _bind(volume: Any, folder: str) -> tuple[str, str, bool]:
    if isinstance(volume, str):
        source, target, *options = volume.split(":")
        volume = {"source": source, "target": target, "read_only": "ro" in ",".join(options).split(",")}
    if volume.get("type", "bind") != "bind" or not volume["source"].startswith(("/", ".", "~")):
        raise SandboxPolicyError(f"Governor binds the host's paths, and has no volume such as {quoted(volume)}.")
    host = os.path.normpath(os.path.join(folder, os.path.expanduser(volume["source"])))
    return host, volume["target"], bool(volume.get("read_only"))


def _size(value: object) -> int | None:
    """To Docker, `1gb` and `1g` are both a GiB."""
    return None if not value else parse_size(re.sub(r"(?i)(?<=[kmgt])i?b$", "", str(value)).upper())


def _words(value: Any) -> list[str] | None:
    return None if value is None else shlex.split(value) if isinstance(value, str) else list(map(str, value))
