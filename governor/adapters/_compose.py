"""A task with a compose file. `docker compose` reads the file, and brings it up on an engine of the task's own."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import hashlib
import json
import logging
import os
import secrets
import tempfile
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Any

import yaml

from governor._client.compose_program import find_compose
from governor._client.sandbox_core import allow_only
from governor._client.steps import drive_async
from governor._engine.container import Container
from governor._engine.engine import Engine
from governor._policy.hosts import EVERYWHERE
from governor._text.names import MOST_AGENT_CHARACTERS, printable, quoted
from governor.adapters import _replies
from governor.adapters._containers import last_words, program_ended
from governor.errors import SandboxGone, SandboxKilled, SandboxPolicyError
from governor.policy import SandboxPolicy
from governor.sandbox_async import AsyncSandbox

_PROJECT_NAME_BYTES = 8
_SERVICE_LABEL = "com.docker.compose.service"
_AGENTS_SERVICES = ("main", "default")
_MOST_SAID_BYTES = 4000
_SETTLING_S = 0.01


class ComposeProject:
    """Give it `variables` and files after `open`, and then call `build` and `up`. `close` undoes any part of that."""

    def __init__(
        self,
        folder: Path,
        policy: SandboxPolicy,
        *,
        agent: str,
        pool: Any = None,
        backend: str | None = None,
        public_hosts: tuple[str, ...] = (EVERYWHERE,),
    ) -> None:
        """Relative paths start at `folder`. The policy has each container's defaults and its way out.

        As under Docker, a task whose network is closed still builds, so a build also reaches `public_hosts`.
        """
        # Volumes are named after the project, and other trials share the store.
        self.name = f"task-{secrets.token_hex(_PROJECT_NAME_BYTES)}"
        self.variables: dict[str, str] = {}
        self._folder = folder
        self._agent = agent
        if not policy.deny_network:  # Each container has a network of its own, in which the others can find it.
            policy = policy.replace(use_bubblewrap=True, deny_network=True, allow_hosts=[EVERYWHERE])
        self._engine = Engine(
            # The frameworks give each command its own timeout, and a service's program has none.
            policy.replace(wall_seconds=None),
            pool=pool,
            backend=backend,
            agent_of=self._agent_of,
            on_open=self._set_way_out,
        )
        self._engine.build_hosts = (*policy.allow_hosts, *public_hosts)
        self._program: list[str] = []
        self._files: list[Path] = []
        self._hosts: list[str] | None = None  # These replace the policy's way out, unless this is None.
        self._stopped: set[str] = set()  # These are the services that the framework has stopped.
        self._told_ns: dict[str, int] = {}  # For each container, this is the time of the last end that is no news.
        self._has_made_things = False
        self._undo = contextlib.AsyncExitStack()

    async def open(self) -> None:
        self._program = await asyncio.to_thread(find_compose)
        self._scratch = Path(self._undo.enter_context(tempfile.TemporaryDirectory(prefix="governor-compose-")))
        await self._undo.enter_async_context(self._engine)
        self._undo.push_async_callback(self._down)

    async def close(self) -> None:
        await self._undo.aclose()

    def add_file(self, path: Path) -> None:
        """A later file overrides an earlier one."""
        self._files.append(path)

    def add_document(self, document: dict[str, Any]) -> None:
        path = self._scratch / f"{len(self._files)}.json"
        path.write_text(json.dumps(document, ensure_ascii=False), encoding="utf-8")
        self.add_file(path)

    async def config(self) -> dict[str, Any]:
        """Return the files as Compose has merged them. Its JSON would lack a service's keys that start with `x-`."""
        document: dict[str, Any] = yaml.safe_load(await self._compose("config"))
        return document

    async def build(self) -> None:
        """Build the image of each service that has a `build`."""
        services = (await self.config())["services"]
        builds = {name: service["build"] for name, service in services.items() if "build" in service}
        for name, build in builds.items():
            if "image" not in services[name]:
                self.add_document({"services": {name: {"image": lasting_image_name(build)}}})
            if build.get("dockerfile_inline"):
                self._write_out_dockerfile(name, build["dockerfile_inline"])
        if builds:
            self._has_made_things = True
            await self._compose("build")

    def _write_out_dockerfile(self, service: str, text: str) -> None:
        """Without BuildKit, Compose passes over `dockerfile_inline`, and builds any Dockerfile that the context has."""
        path = self._scratch / f"{len(self._files)}.Dockerfile"
        path.write_text(text.replace("$$", "$"), encoding="utf-8")  # `config` has doubled each dollar.
        self.add_document({"services": {service: {"build": {"dockerfile": str(path), "dockerfile_inline": ""}}}})

    async def up(self) -> None:
        """Return when each service is running and healthy, or has done its work and exited with 0."""
        self._has_made_things = True
        await self._wait_for([])
        self.take_news()

    async def _wait_for(self, services: list[str]) -> None:
        """With no names, this starts every service."""
        only = ["--no-deps", *services] if services else []
        ended_before = len(self._ended())
        try:
            await self._compose("up", "--detach", "--wait", "--no-build", *only)
        except SandboxPolicyError as error:
            await self._raise_if_spoiled()
            failed = [container for container in self._ended() if container.record.exit_code]
            have_all_started = all(container.record.started_ns for container in self._engine.containers)
            if failed or not have_all_started or len(self._ended()) <= ended_before:
                raise SandboxPolicyError(" ".join([str(error), *map(_obituary, failed)])) from None
            # Compose gives up at a service that has exited with 0, unless another one was waiting for just that.
            if self.running():
                await self._wait_for(self.running())

    def _ended(self) -> list[Container]:
        return [container for container in self._engine.containers if container.result]

    async def stop(self, service: str) -> None:
        self._stopped.add(service)
        await self._compose("stop", service)

    def running(self) -> list[str]:
        names = (_service_of(container) for container in self._engine.containers if container.is_live)
        return list(dict.fromkeys(names))

    def service(self, name: str) -> ComposeService:
        """Of a service with several replicas, this is the one that was made first."""
        for container in self._engine.containers:
            if _service_of(container) == name:
                return ComposeService(self, container)
        raise SandboxGone(f"The task has no container for a service {quoted(name)}. Check its compose file.")

    async def allow_only(self, hosts: list[str]) -> None:
        """Replace the way out of each container that has one, now and whenever one starts."""
        self._hosts = hosts
        for container in self._engine.containers:
            if container.sandbox:
                with contextlib.suppress(SandboxGone):  # It has just ended, which the next command reports.
                    await self._set_way_out(container, container.sandbox)

    async def check(self, container: Container) -> None:
        await self._raise_if_spoiled()
        if container.result:
            raise program_ended(container.record.argv, container.result, container.log.last_bytes(_MOST_SAID_BYTES))

    def take_news(self) -> str:
        lines = []
        for container in self._watched():
            if container.record.finished_ns > self._told_ns.get(container.id, 0):
                self._told_ns[container.id] = container.record.finished_ns
                lines.append(f"[governor] {_ending(container)}\n")
        return "".join(lines)

    async def _raise_if_spoiled(self) -> None:
        for container in self._watched():
            # When a program has just ended, the engine either stops the container or starts the program again.
            while container.is_live and (container.program is None or container.program.process.poll()):
                await asyncio.sleep(_SETTLING_S)
            result = container.result
            if result and not _replies.is_agents_doing(result):
                raise SandboxKilled(dataclasses.replace(result, message=_ending(container)))
        if self._engine.report.spoiled.count:  # One may have found no room to start again, and so have no such result.
            spoiled = self._engine.report.spoiled.entries[0]
            raise SandboxGone(f"The host spoiled the container {quoted(spoiled['container'])}. {spoiled['message']}")

    def _watched(self) -> list[Container]:
        return [container for container in self._engine.containers if _service_of(container) not in self._stopped]

    def _agent_of(self, container: Container) -> str:
        service = _service_of(container)
        name = self._agent if service in _AGENTS_SERVICES else f"{self._agent}/{service}"
        return name[:MOST_AGENT_CHARACTERS]

    async def _set_way_out(self, container: Container, sandbox: AsyncSandbox) -> None:
        if self._hosts is not None and self._engine.networks.has_way_out(container):
            await drive_async(allow_only(sandbox, self._hosts))

    async def _down(self) -> None:
        """The engine would remove the containers and networks by itself, but it keeps named volumes."""
        if not self._has_made_things:
            return
        removals = (container.remove(force=True, with_volumes=True) for container in self._engine.containers)
        await asyncio.gather(*removals)
        try:
            await self._compose("down", "--volumes")
        except SandboxPolicyError as error:
            logging.getLogger("governor").warning("A task's volumes may be left in the store. %s", error)

    async def _compose(self, *words: str) -> bytes:
        argv = [*self._program, "--ansi", "never", "--project-name", self.name]
        argv += ["--project-directory", str(self._folder)]
        for path in self._files:
            argv += ["--file", str(path)]
        process = await asyncio.create_subprocess_exec(
            *argv, *words, env=self._environment(), stdin=DEVNULL, stdout=PIPE, stderr=PIPE
        )
        try:
            output, complaints = await process.communicate()
        finally:
            if process.returncode is None:
                process.terminate()  # `docker` passes this on to its plugin, which it can't do with SIGKILL.
        if process.returncode:
            said = [_replies.text(stream[-_MOST_SAID_BYTES:]).strip() for stream in (output, complaints)]
            lines = map(printable, "\n".join(said).strip().splitlines())
            raise SandboxPolicyError("\n".join([f"`docker compose {words[0]}` failed for this task:", *lines]))
        return output

    def _environment(self) -> dict[str, str]:
        """A task's variables don't choose the engine, or where `docker` looks for Compose and for logins."""
        own = self._engine.client_environment()
        own.setdefault("DOCKER_CONFIG", os.path.expanduser("~/.docker"))
        tasks = {name: value for name, value in self.variables.items() if not name.startswith("DOCKER_")}
        return own | tasks


class ComposeService:
    """One container of a project, as a `Service`."""

    def __init__(self, project: ComposeProject, container: Container) -> None:
        self._project = project
        self._container = container

    @property
    def sandbox(self) -> AsyncSandbox:
        if not self._container.sandbox:
            raise SandboxGone(_obituary(self._container))
        return self._container.sandbox

    @property
    def user(self) -> str | None:
        return self._container.user

    async def check(self) -> None:
        await self._project.check(self._container)

    def take_news(self) -> str:
        return self._project.take_news()

    async def close(self) -> None:
        await self._project.close()


def lasting_image_name(source: object) -> str:
    """Return a name that is the same in every trial, so that an unchanged image is built once and stored once."""
    digest = hashlib.sha256(json.dumps(source, sort_keys=True).encode()).hexdigest()
    return f"task-image-{digest[:16]}"


def _service_of(container: Container) -> str:
    return container.labels.get(_SERVICE_LABEL, container.name)


def _ending(container: Container) -> str:
    service = f"The service {quoted(_service_of(container))}"
    if container.is_live and container.record.finished_ns:
        return f"{service} ended, and has been started again."
    why = container.record.error or (container.result.message if container.result else "")
    return f"{service} has stopped. {why}".strip()


def _obituary(container: Container) -> str:
    return printable(f"{_ending(container)} {last_words(container.log.last_bytes(_MOST_SAID_BYTES))}")
