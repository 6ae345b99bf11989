"""A keeper's side of its spawner."""

from __future__ import annotations

import select

from governor._keeper.spawner import fork_spawner
from governor._kernel.waiting import NEVER
from governor._protocol.messages import Error, Value
from governor._protocol.spawning import Enter, Reaped, Spawned
from governor.errors import SandboxGone, SandboxNotAvailable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from governor._isolation.base import Isolation
    from governor._keeper.loop import Loop
    from governor._kernel.branches import Branch, Census
    from governor._kernel.spawn import Rlimits
    from governor._kernel.waiting import Steps
    from governor._protocol.connection import Message
    from governor._protocol.spawning import OpenInView, Spawn

LOST = "a helper process of Governor's died"


class SpawnerLink:
    def __init__(self, isolation: Isolation, loop: Loop, census: Census) -> None:
        self.pid, self._connection = fork_spawner(isolation)
        self._loop = loop
        self._census = census
        self._takers: list[Callable[[Message], None]] = []  # One for each answer that is due, in order.
        self._is_flushing = False
        self.is_alive = True

    @property
    def is_busy(self) -> bool:
        return self.is_alive and bool(self._takers)

    def enter(self, holder_pid: int | None, rlimits: Rlimits) -> str | None:
        """Have it go into the view, and wait for that. Returns the path of a shell there."""
        answers: list[Message] = []
        try:
            self._connection.tell_whole(Enter(holder_pid, rlimits))
            while self._connection.is_open and not answers:
                answers = self._connection.hear(wait=True)
        except ConnectionError:
            pass
        if answers and isinstance(answers[0], Value):
            self._loop.watch(self._connection.fd, self._attend)
            return answers[0].value  # type: ignore[no-any-return]
        why = answers[0].exception() if answers and isinstance(answers[0], Error) else "it died"
        raise SandboxNotAvailable(f"Governor's helper could not enter the sandbox ({why}). Run `governor doctor`.")

    def spawn(self, request: Spawn, fds: Sequence[int], branch: Branch) -> Steps[Spawned]:
        def plant(answer: Message) -> None:  # At once, since word of its end may be the very next message.
            if isinstance(answer, Spawned):
                branch.plant(answer.pid)

        answer = yield from self._ask(request, fds, plant)
        assert isinstance(answer, Spawned)
        return answer

    def open_file(self, request: OpenInView, fds: Sequence[int]) -> Steps[int]:
        opened: list[int] = []
        yield from self._ask(
            request, fds, lambda answer: opened.extend(self._connection.take_fds(isinstance(answer, Value)))
        )
        return opened[0]

    def close(self) -> None:
        self.is_alive = False
        self._loop.forget(self._connection.fd)
        self._connection.close()

    def _ask(self, request: Message, fds: Sequence[int], on_answer: Callable[[Message], None]) -> Steps[Message]:
        answers: list[Message] = []

        def take(answer: Message) -> None:
            on_answer(answer)
            answers.append(answer)

        try:
            if self.is_alive and not self._connection.tell(request, fds):
                self._watch(is_flushing=True)
        except ConnectionError:
            self._note_death()
        self._takers.append(take)
        while not answers:
            if not self.is_alive:
                raise SandboxGone(f"The sandbox has ended: {LOST}. Open another.")
            yield NEVER
        if isinstance(answers[0], Error):
            raise answers[0].exception()
        return answers[0]

    def _attend(self) -> None:
        connection = self._connection
        try:
            for message in connection.hear():
                if not isinstance(message, Reaped):
                    self._takers.pop(0)(message)
                elif branch := self._census.owner_of(message.pid, message.mark):
                    branch.note_end(
                        message.pid, message.status, message.cpu_s, message.rss_bytes, message.file_limit_bytes
                    )
                    branch.note_writes(message.written_bytes, message.passed_to_write_bytes)
            if self._is_flushing and connection.flush():
                self._watch(is_flushing=False)
        except ConnectionError:
            self._note_death()
        if not connection.is_open:
            self._note_death()

    def _watch(self, is_flushing: bool) -> None:
        self._is_flushing = is_flushing
        self._loop.watch(self._connection.fd, self._attend, select.POLLIN | select.POLLOUT * is_flushing)

    def _note_death(self) -> None:
        self.is_alive = False
        self._loop.forget(self._connection.fd)
        self._loop.stir()
