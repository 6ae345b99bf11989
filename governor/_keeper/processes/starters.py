"""The two ways in which a keeper has a command started: through a spawner, or for a plain one-off run, by itself."""

from __future__ import annotations

import os
import select
from collections.abc import Callable, Sequence

from governor._isolation.base import Isolation
from governor._keeper.processes.loop import Loop
from governor._keeper.processes.peers import Peer
from governor._keeper.processes.spawner import become_spawner, child_for
from governor._limits.base import Enclosure
from governor._linux import children, program
from governor._linux.census import Census
from governor._linux.children import Ending
from governor._linux.namespaces import Namespaces
from governor._linux.process_tree import ProcessTree
from governor._linux.spawn import Rlimits
from governor._linux.user_ids import ONE_ID_FIX
from governor._linux.waiting import Steps, until
from governor._protocol.connection import Connection, Message
from governor._protocol.messages import Crashed, Error, Value
from governor._protocol.spawning import (
    Enter,
    JobStopped,
    ListenToRenames,
    MakeInit,
    OpenInView,
    OpenMount,
    Reaped,
    ReapNow,
    Spawn,
    Spawned,
)
from governor._protocol.specs import BoxSpec
from governor.errors import SandboxGone, SandboxNotAvailable, own_failure

LOST = "a helper process of Governor's died"
_CATCH_UP_WAIT_S = 5


class DirectStarter:
    """`folder_fd` is the folder that the caller chose, or is in."""

    is_lost = False

    def __init__(self, spec: BoxSpec, enclosure: Enclosure, census: Census, folder_fd: int | None) -> None:
        self._spec = spec
        self._enclosure = enclosure
        self._census = census
        self._folder_fd = folder_fd

    def spawn(self, request: Spawn, fds: Sequence[int], tree: ProcessTree) -> Steps[Spawned]:
        yield from ()
        child = child_for(request, list(fds), self._spec.env, self._folder_fd)
        child.umask = self._spec.umask
        child.process_group = self._spec.process_group if request.joins_callers_group else None
        try:
            self._census.plant(tree, self._enclosure.start(child))
        except FileNotFoundError as error:
            raise program.explained(error, child.path, child.cwd_fd) from None
        return Spawned(pid=tree.root, released_at=child.released_at)

    def listen(self) -> None:
        self._census.reap()

    def catch_up(self) -> Steps[None]:
        yield from ()
        self._census.reap()


class SpawnerLink:
    """Making one forks the spawner. `streams` are those of a one-off run. `caller` hears of a helper's bug."""

    def __init__(
        self,
        spec: BoxSpec,
        isolation: Isolation,
        loop: Loop,
        caller: Peer,
        census: Census,
        streams: list[int],
        has_tty: bool,
    ) -> None:
        self.is_lost = False  # The spawner or the init has died.
        self._isolation = isolation
        self._loop = loop
        self._census = census
        self._own_pids: list[int] = []
        self._answers: list[Steps[Message]] = []
        kept_fds = isolation.prepare(streams)
        helper_count = 2 if isolation.has_init else 1
        ours, their_fds = zip(*(Connection.pair() for _ in range(helper_count)), strict=True)
        self._lines = [_Line(connection, loop, caller, self._take_report, self._note_death) for connection in ours]
        try:
            self.pid = os.fork()
            if not self.pid:
                become_spawner(spec, isolation, list(their_fds), kept_fds, has_tty)
        except OSError as error:
            self.close()
            raise SandboxNotAvailable(
                f"Governor's helper could not fork: {error.strerror}. "
                "Raise this user's or service's limit on processes."
            ) from None
        finally:
            for fd in their_fds:
                os.close(fd)
        self._adopt(self.pid)

    @property
    def is_busy(self) -> bool:
        return self._lines[0].is_busy

    def make_init(self, namespaces: Namespaces) -> None:
        """It doesn't wait for the answer, which `enter` does."""

        def adopt(answer: Message) -> None:
            if isinstance(answer, Value):
                self._adopt(answer.value)

        self._answers.append(self._lines[0].expect(MakeInit(list(namespaces)), list(namespaces.values()), adopt))

    def enter(self, rlimits: Rlimits) -> Steps[str | None]:
        """Have the helpers go into the view. Returns the path of a shell there."""
        fds = {kind: fd for kind, fd in self._isolation.namespaces.items() if kind != "owner"}
        request = Enter(namespaces=list(fds), rlimits=dict(rlimits))
        shell = None
        try:
            # The spawner is asked last, so the last answer is the one that has the shell.
            entries = [line.expect(request, list(fds.values())) for line in reversed(self._lines)]
            for answer in (*self._answers, *entries):
                shell = (yield from answer)[0]
        except (OSError, SandboxNotAvailable) as error:
            if ONE_ID_FIX in str(error) or any(line.traceback for line in self._lines):
                raise
            why = "it died" if isinstance(error, SandboxGone) else str(error).rstrip(".")
            raise SandboxNotAvailable(
                f"Governor's helper could not enter the sandbox ({why}). Run `governor doctor`."
            ) from None
        return shell

    def spawn(self, request: Spawn, fds: Sequence[int], tree: ProcessTree) -> Steps[Spawned]:
        def plant(answer: Message) -> None:  # At once, since word of its end may be the very next message.
            if isinstance(answer, Spawned):
                self._census.plant(tree, answer.pid)

        answer = yield from self._lines[0].expect(request, fds, plant)
        assert isinstance(answer, Spawned)
        return answer

    def open_file(self, request: OpenInView | OpenMount | ListenToRenames, fds: Sequence[int]) -> Steps[int]:
        line = self._lines[0]
        opened: list[int] = []

        def take_fd(answer: Message) -> None:
            if isinstance(answer, Value):
                opened.extend(line.connection.take_fds(1))

        yield from line.expect(request, fds, take_fd)
        return opened[0]

    def listen(self) -> None:
        """Read what has been said so far. An init that dies takes every command with it, and says so first."""
        for line in self._lines:
            line.attend()
        self._loop.stir()

    def catch_up(self) -> Steps[None]:
        """Until every process that has ended so far has been reported."""
        for line in self._lines:
            line.expect(ReapNow())
        yield from until(lambda: not any(line.is_busy for line in self._lines), _CATCH_UP_WAIT_S)

    def close(self) -> None:
        """Kill the helpers. Any process that is left falls to the keeper, which also reaps the two in due course."""
        self.listen()
        # The spawner is first in the list, and must be killed before the init has any reason to exit. Otherwise it
        # could reap the init when nobody listens any more, and the keeper would go on waiting for that process.
        for pid in self._own_pids:
            if pid in children.helpers:
                children.kill(pid)
        for line in self._lines:
            line.close()

    def have_gone(self) -> bool:
        return children.helpers.isdisjoint(self._own_pids)

    def _adopt(self, pid: int) -> None:
        self._own_pids.append(pid)
        children.helpers.add(pid)
        self._name_adopters()

    def _take_report(self, line: _Line, report: Reaped | JobStopped) -> None:
        if isinstance(report, JobStopped):
            self._census.note_stop(report.pid)
            return
        ending = Ending(*report.ending)
        # The init knows a process by its number in the sandbox, which means nothing out here.
        self._census.note_end(ending if line is self._lines[0] else ending._replace(pid=0))

    def _note_death(self) -> None:
        self.is_lost = True
        self._name_adopters()

    def _name_adopters(self) -> None:
        """Orphans fall to the helpers, and to the keeper too once a helper has died."""
        self._census.adopters = list(self._own_pids)
        if self.is_lost:
            self._census.adopters.append(os.getpid())


class _Line:
    """The connection to one helper, which answers each request in order and also sends reports unasked."""

    def __init__(
        self,
        connection: Connection,
        loop: Loop,
        caller: Peer,
        on_report: Callable[[_Line, Reaped | JobStopped], None],
        on_death: Callable[[], None],
    ) -> None:
        self.connection = connection
        self._loop = loop
        self.traceback: str | None = None  # It is set if a bug has ended the helper.
        self._caller = caller
        self._on_report = on_report
        self._on_death = on_death
        self._takers: list[Callable[[Message], None]] = []  # One for each answer that is due.
        self._is_flushing = False
        loop.watch(connection.fd, self.attend)

    @property
    def is_busy(self) -> bool:
        return self.connection.is_open and bool(self._takers)

    def expect(
        self,
        request: Message,
        fds: Sequence[int] = (),
        on_answer: Callable[[Message], None] = lambda _: None,
    ) -> Steps[Message]:
        """Send the request now, and give the steps that wait for its answer."""
        answers: list[Message] = []

        def take(answer: Message) -> None:
            on_answer(answer)
            answers.append(answer)

        self._takers.append(take)
        try:
            if self.connection.is_open and not self.connection.tell(request, fds):
                self._watch(is_flushing=True)
        except ConnectionError:
            self.attend()  # The helper's last words may say why it has gone.
            self._die()
        return self._answer_in(answers)

    def attend(self) -> None:
        connection = self.connection
        if not connection.is_open:
            return
        try:
            for message in connection.hear():
                if isinstance(message, (Reaped, JobStopped)):
                    self._on_report(self, message)
                elif isinstance(message, Crashed):
                    self._note_crash(message)
                else:
                    self._takers.pop(0)(message)
            if self._is_flushing and connection.flush():
                self._watch(is_flushing=False)
        except ConnectionError:
            connection.is_open = False
        if not connection.is_open:
            self._die()

    def close(self) -> None:
        if self.connection.socket.fileno() >= 0:
            self._loop.forget(self.connection.fd)
            self.connection.close()

    def _note_crash(self, crash: Crashed) -> None:
        self.traceback = crash.trace
        if not self._takers:  # No request is left to fail with the traceback, so the caller gets it as a warning.
            self._caller.tell(crash)

    def _answer_in(self, answers: list[Message]) -> Steps[Message]:
        yield from until(lambda: answers or not self.connection.is_open)
        if not answers and self.traceback:
            raise own_failure(self.traceback)
        if not answers:
            raise SandboxGone(f"The sandbox has ended: {LOST}. Open another.")
        if isinstance(answers[0], Error):
            raise answers[0].exception()
        return answers[0]

    def _watch(self, is_flushing: bool) -> None:
        self._is_flushing = is_flushing
        self._loop.watch(
            self.connection.fd, self.attend, select.POLLIN | select.POLLOUT if is_flushing else select.POLLIN
        )

    def _die(self) -> None:
        self.close()
        self._on_death()
        self._loop.stir()
