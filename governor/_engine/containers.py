"""An engine's containers and their execs, by id and by name."""

from __future__ import annotations

import asyncio
import os
import re
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from governor._engine import fittings, images
from governor._engine.config import config_from, variables_in
from governor._engine.container import Container
from governor._engine.errors import BadRequest, Conflict, NotFound
from governor._engine.execs import Exec
from governor._engine.fields import Json, field, words
from governor._engine.ports import bindings_in
from governor._engine.program import checked_size
from governor._engine.record import Record, State
from governor._engine.settings import Translation, translate
from governor._text.names import printable, quoted

if TYPE_CHECKING:
    from governor._engine.engine import Engine

_NAME = re.compile(r"[a-zA-Z0-9][a-zA-Z0-9_.-]{1,254}")
_MOST_IDLE_EXECS = 10_000


class Containers:
    def __init__(self, engine: Engine) -> None:
        self.is_closing = False
        self._engine = engine
        self._by_id: dict[str, Container] = {}
        self._by_name: dict[str, Container] = {}
        self._execs: dict[str, Exec] = {}

    def __iter__(self) -> Iterator[Container]:
        """The oldest comes first."""
        return iter(list(self._by_id.values()))

    def get(self, name_or_id: str) -> Container:
        """An id may be cut to any start that no other has."""
        container = self._by_id.get(name_or_id) or self._by_name.get(name_or_id.removeprefix("/"))
        if container:
            return container
        found = [one for one in self if name_or_id and one.id.startswith(name_or_id)]
        if len(found) > 1:
            raise BadRequest(f"multiple IDs found with provided prefix: {name_or_id}. Give more of the id.")
        if not found:
            raise NotFound(f"No such container: {printable(name_or_id)}")
        return found[0]

    async def create(self, name: str, body: Json) -> tuple[Container, list[str]]:
        """Return the container, and the warnings about its settings."""
        engine = self._engine
        container_id = _new_id()
        if not field(body, "Image", str):
            raise BadRequest("A container needs an Image.")
        image = engine.images.get(body["Image"])
        config = config_from(body, images.config_of(image), container_id)
        host_config = field(body, "HostConfig", dict)
        translation = self.translate(config, host_config)
        bindings_in(config, host_config)
        checked_size(field(host_config, "ConsoleSize", list))
        name = self._checked_name(name or f"container-{container_id[:12]}")
        record = Record(container_id, name, image.id, config, host_config, created_ns=time.time_ns())
        warnings = translation.warnings + fittings.fit_out(engine, record, body)
        record.variables = variables_in(words(body, "Env"))
        engine.folder.save(record)
        container = self._add(record)
        engine.report.containers_made += 1
        container.announce("create")
        try:
            await fittings.fill_volumes(container, translation.policy)
        except BaseException:
            await container.remove(force=True, with_volumes=True)
            raise
        return container, warnings

    def translate(self, config: Json, host_config: Json) -> Translation:
        pool = self._engine.pool
        return translate(config, host_config, self._engine.policy, pool.memory_bytes if pool else None)

    def rename(self, container: Container, name: str) -> None:
        old_name = container.name
        container.record.name = self._checked_name(name)
        self._by_name[container.name] = self._by_name.pop(old_name)
        container.save()
        container.announce("rename", oldName=f"/{old_name}")

    def forget(self, container: Container) -> None:
        del self._by_id[container.id]
        del self._by_name[container.name]
        for command in self.execs_of(container):
            del self._execs[command.id]
        self._engine.folder.forget(container.id)

    def add_exec(self, command: Exec) -> None:
        self._execs[command.id] = command
        if len(self._execs) > _MOST_IDLE_EXECS:
            oldest = next(one for one in self._execs.values() if not one.is_running)
            del self._execs[oldest.id]

    def get_exec(self, exec_id: str) -> Exec:
        if exec_id not in self._execs:
            raise NotFound(f"No such exec instance: {printable(exec_id)}")
        return self._execs[exec_id]

    def execs_of(self, container: Container) -> list[Exec]:
        return [command for command in self._execs.values() if command.container is container]

    def load(self) -> None:
        """Take over the containers of the last engine that had this folder."""
        for record in self._engine.folder.records():
            if record.state not in (State.CREATED, State.EXITED):
                record.state = State.EXITED
                record.exit_code = 255
                record.error = "The engine died while this container ran. Its files are as they were when it started."
            self._add(record)

    async def close(self) -> None:
        self.is_closing = True
        self._engine.report.containers_left = len(self._by_id)
        endings = [self._engine.spawn(self._end(container)) for container in self]
        if endings:
            await asyncio.wait(endings)

    async def _end(self, container: Container) -> None:
        if self._engine.folder.lasts:
            await container.stop()
        else:
            await container.remove(force=True, with_volumes=True)

    def _add(self, record: Record) -> Container:
        container = Container(self._engine, record)
        self._by_id[record.id] = container
        self._by_name[record.name] = container
        fittings.take_volumes(container)
        return container

    def _checked_name(self, name: str) -> str:
        name = name.removeprefix("/")
        if not _NAME.fullmatch(name):
            raise BadRequest(f"Invalid container name ({quoted(name)}), only [a-zA-Z0-9][a-zA-Z0-9_.-] are allowed.")
        if name in self._by_name:
            raise Conflict(
                f'Conflict. The container name "/{name}" is already in use by container "{self._by_name[name].id}". '
                "Remove or rename that one, or choose another name."
            )
        return name


def _new_id() -> str:
    """An id's first twelve characters are the usual host name, which would be read as an address if all were digits."""
    while True:
        container_id = os.urandom(32).hex()
        if not container_id[:12].isdigit():
            return container_id
