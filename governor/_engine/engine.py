"""One engine: a socket, and the containers that were made through it. Many can live in one process."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import socket
import stat
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Self, TypeVar

from aiohttp import web

from governor._engine.container import Container
from governor._engine.containers import Containers
from governor._engine.events import Events
from governor._engine.folder import EngineFolder
from governor._engine.images import Images
from governor._engine.networks import Networks
from governor._engine.report import Report
from governor._engine.server import application
from governor._engine.sweeping import remove_stray_snapshots, sweep_engines
from governor._engine.volumes import Volumes
from governor._engine.waiting_room import WaitingRoom
from governor._text.names import MOST_AGENT_CHARACTERS, printable
from governor.config import load_config
from governor.errors import SandboxNotAvailable, SandboxPolicyError
from governor.policy import SandboxPolicy
from governor.pool import Pool
from governor.sandbox_async import AsyncSandbox

_Value = TypeVar("_Value")
_MOST_SOCKET_PATH_BYTES = 107
_MOST_REQUEST_LINE_BYTES = 1 << 20  # A build's arguments and labels are in its URL.
_LAST_ANSWERS_S = 0.05


def agent_by_name(container: Container) -> str:
    """A container's own name, behind that of its compose project if it has one."""
    project = container.labels.get("com.docker.compose.project")
    name = f"{project}/{container.name}" if project else container.name
    return printable(name)[:MOST_AGENT_CHARACTERS]


class Engine:
    """`policy` has the containers' defaults and their way out. A container reads it each time that it starts.

    With `listen`, the socket is at that path, and stopped containers last until the next engine that listens there.
    """

    folder: EngineFolder  # `start` sets these two.
    socket_path: str

    def __init__(
        self,
        policy: SandboxPolicy,
        *,
        pool: Pool | str | None = None,
        backend: str | None = None,
        agent_of: Callable[[Container], str] = agent_by_name,
        listen: str | None = None,
        on_open: Callable[[Container, AsyncSandbox], Awaitable[None]] | None = None,
    ) -> None:
        self.policy = policy
        self.build_hosts: tuple[str, ...] | None = None  # If it is set, builds reach these instead of the policy's.
        self.pool = load_config().pool(pool) if isinstance(pool, str) else pool
        self.backend = backend
        self.agent_of = agent_of
        self.on_open = on_open  # It is awaited each time that a container's program is about to start.
        self.events = Events()
        self.report = Report()
        self.containers = Containers(self)
        self.waiting_room = WaitingRoom()
        self.images = Images(self)
        self.networks = Networks(self)
        self.volumes = Volumes(self.events, is_lasting=listen is not None)
        # Its containers could write to these paths of the host's, so a link below one may be an agent's work.
        self.writable_paths = set(map(os.path.realpath, policy.bind_rw))
        self._listen = listen
        self._tasks: set[asyncio.Task[Any]] = set()
        self._undo = contextlib.AsyncExitStack()

    @property
    def docker_host(self) -> str:
        return f"unix://{self.socket_path}"

    def client_environment(self) -> dict[str, str]:
        """This process's variables, changed so that Docker's clients use this engine and its way to build."""
        of_other_engines = ("DOCKER_CONTEXT", "DOCKER_TLS", "DOCKER_TLS_VERIFY", "DOCKER_CERT_PATH")
        kept = {name: value for name, value in os.environ.items() if name not in of_other_engines}
        return kept | {"DOCKER_HOST": self.docker_host, "DOCKER_BUILDKIT": "0", "COMPOSE_BAKE": "false"}

    async def start(self) -> None:
        await asyncio.to_thread(sweep_engines)
        async with contextlib.AsyncExitStack() as undo:
            self._take_folder(undo)
            await asyncio.to_thread(remove_stray_snapshots, self.folder)
            listener = undo.enter_context(_listener_at(self.socket_path))
            undo.callback(_remove_socket, self.socket_path)
            undo.push_async_callback(asyncio.to_thread, self.volumes.close)
            undo.push_async_callback(self.networks.close)
            self.networks.load()
            self.containers.load()
            undo.push_async_callback(self._end_tasks)
            undo.push_async_callback(self.containers.close)
            runner = web.AppRunner(
                application(self),
                access_log=None,
                handler_cancellation=True,
                shutdown_timeout=_LAST_ANSWERS_S,
                max_line_size=_MOST_REQUEST_LINE_BYTES,
                max_field_size=_MOST_REQUEST_LINE_BYTES,
            )
            await runner.setup()
            undo.push_async_callback(runner.cleanup)
            await web.SockSite(runner, listener, backlog=socket.SOMAXCONN).start()
            self._undo = undo.pop_all()

    async def close(self) -> None:
        """Stop serving, and remove the containers. Those that last are stopped instead."""
        await self._undo.aclose()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    def spawn(self, work: Coroutine[Any, Any, _Value]) -> asyncio.Task[_Value]:
        """Do some work in the background, until the engine closes at the latest."""
        task = self._track(work)
        task.add_done_callback(_log_failure)
        return task

    async def finish(self, work: Coroutine[Any, Any, _Value]) -> _Value:
        """Do some work to its end. A route is cancelled when its client leaves, which must not leave half a change."""
        task = self._track(work)
        await asyncio.wait([task])
        return task.result()

    def _track(self, work: Coroutine[Any, Any, _Value]) -> asyncio.Task[_Value]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.remove(task)
        if not task.cancelled():
            task.exception()  # Otherwise asyncio would log a refusal whose client has left.

    async def _end_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _take_folder(self, undo: contextlib.AsyncExitStack) -> None:
        if self._listen is None:
            self.folder = EngineFolder.temporary()
            self.socket_path = f"{self.folder.path}/docker.sock"
        else:
            self.socket_path = os.path.realpath(self._listen)
            self.folder = EngineFolder.lasting(self.socket_path)
        undo.callback(self.folder.unlock)
        undo.callback(self._remove_folder_if_empty)

    def _remove_folder_if_empty(self) -> None:
        """A container that could not be removed keeps its record, for the next sweep."""
        if not self.folder.records():
            self.folder.remove()


def _log_failure(task: asyncio.Task[Any]) -> None:
    if not task.cancelled() and task.exception():
        logging.getLogger("governor").error("Some of the engine's work failed.", exc_info=task.exception())


def _listener_at(path: str) -> socket.socket:
    if len(os.fsencode(path)) > _MOST_SOCKET_PATH_BYTES:
        raise SandboxPolicyError(
            f"A socket's path can have {_MOST_SOCKET_PATH_BYTES} bytes, and {printable(path)} has more. "
            "Give --listen or GOVERNOR_STATE_DIR a shorter one."
        )
    if os.path.lexists(path):
        _check_stale(path)
        os.unlink(path)
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(path)
        os.chmod(path, 0o600)  # Nobody can connect before `listen`, which comes next.
        listener.listen(socket.SOMAXCONN)  # A client that has seen the file waits for the engine, and is not refused.
    except OSError as error:
        listener.close()
        raise SandboxNotAvailable(f"No socket can be made at {printable(path)}: {error.strerror}.") from None
    return listener


def _check_stale(path: str) -> None:
    """Raise unless the path is a socket that nobody listens on."""
    if stat.S_ISSOCK(os.lstat(path).st_mode):
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            try:
                probe.connect(path)
            except ConnectionRefusedError:
                return
            except OSError:
                pass  # It is busy, or it is another user's.
    raise SandboxPolicyError(f"{printable(path)} exists, and is not an unused socket. Choose another path.")


def _remove_socket(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
