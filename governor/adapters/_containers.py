"""A task's containers, as the adapters use them, and the lone container of a task that has no compose file."""

from __future__ import annotations

import asyncio
import shlex
import signal
from dataclasses import dataclass
from subprocess import DEVNULL
from typing import Any, Protocol

from governor._client.arguments import Command
from governor._client.request import image_named
from governor._policy.hosts import EVERYWHERE
from governor._policy.images import checked_image
from governor._text.names import printable, quoted
from governor.adapters import _replies
from governor.build import BuildExtras, run_build
from governor.errors import SandboxGone, SandboxNotAvailable
from governor.policy import SandboxPolicy
from governor.process_async import AsyncSandboxedProcess
from governor.result import Outcome, SandboxResult
from governor.sandbox_async import AsyncSandbox

# Under Docker the program is the first process, so it outlives a command's `pkill`. That must not void a score here.
_SENT_BY_COMMANDS = (signal.SIGHUP, signal.SIGINT, signal.SIGKILL, signal.SIGTERM)
_MOST_SAID_BYTES = 1000
_KEEP_OPEN = ["sleep", "infinity"]


class Service(Protocol):
    """One of a task's containers. An adapter runs each command on its sandbox, and so gets the verdict."""

    @property
    def sandbox(self) -> AsyncSandbox: ...

    @property
    def user(self) -> str | None:
        """The user that the task chose in place of the image's."""

    async def check(self) -> None:
        """Raise if the task can't go on. What happens afterwards says nothing about the agent, and is not scored."""

    def take_news(self) -> str:
        """Return lines for the model about the task's other containers. Each is given once."""

    async def close(self) -> None:
        """End the whole task. It may be called again."""


@dataclass(frozen=True)
class ImageSource:
    """An image's name, or the folder to build it from."""

    name: str | None = None
    context: str | None = None
    dockerfile: str | None = None

    async def stored(self, policy: SandboxPolicy, public_hosts: tuple[str, ...] = (EVERYWHERE,)) -> str:
        """Return the name of the image, which is now in the store.

        A build runs under the policy's limits. It reaches the policy's hosts and `public_hosts`, as under Compose.
        """
        if self.context:
            extras = BuildExtras((*policy.allow_hosts, *public_hosts))
            name = (await asyncio.to_thread(run_build, self.context, self.dockerfile, None, None, policy, extras)).name
        else:
            name = checked_image(self.name)
        await asyncio.to_thread(image_named, name)
        return name


class LoneService:
    """A task's only sandbox, which needs neither an engine nor Compose."""

    user = None

    def __init__(self, policy: SandboxPolicy, **options: Any) -> None:
        self.sandbox = AsyncSandbox(policy, keep_changes=False, **options)
        self._program: AsyncSandboxedProcess | None = None
        self._argv: list[str] = []

    async def start_entrypoint(self, image_name: str) -> None:
        """Start the image's entrypoint, if it has one, with the command that the frameworks give a container."""
        image = await asyncio.to_thread(image_named, image_name)
        if image.entrypoint:
            self._argv = [*image.entrypoint, *_KEEP_OPEN]
            self._program = await self.sandbox.start(self._argv, stdout=DEVNULL)

    async def check(self) -> None:
        if not self._program or not self._program.poll():
            return
        result = await self._program.communicate()
        _replies.raise_unless_agents_doing(result)
        if result.outcome is not Outcome.SIGNALED or -result.exit_code not in _SENT_BY_COMMANDS:
            raise program_ended(self._argv, result, result.stderr)

    def take_news(self) -> str:
        return ""

    async def close(self) -> None:
        await self.sandbox.close()


async def run_in(service: Service, command: Command, **options: Any) -> SandboxResult:
    """Return only a result that may be scored. If the container stopped meanwhile, the error says why it did."""
    await service.check()
    try:
        result = await service.sandbox.run(command, **options)
    except (SandboxGone, SandboxNotAvailable):
        await service.check()
        raise
    await service.check()
    _replies.raise_unless_agents_doing(result)
    return result


def program_ended(argv: list[str], result: SandboxResult, output: bytes) -> SandboxGone:
    return SandboxGone(
        printable(
            f"The container's own program, {quoted(shlex.join(argv))}, has ended, which stops a container. Mend the "
            f"task's entrypoint or command, so that it keeps running. {result.message} {last_words(output)}".strip()
        )
    )


def last_words(output: bytes) -> str:
    return _replies.text(output[-_MOST_SAID_BYTES:]).strip()
