"""A caller's hold on a lasting sandbox: how it reaches the keeper, and what it knows of the sandbox's end."""

from __future__ import annotations

import os
import threading
from typing import TYPE_CHECKING, Any

from governor._client.interrupts import Deferred, allowing
from governor._client.secrets import Masker
from governor._client.session import warn_of_crash
from governor._client.steps import Call, Steps, drive
from governor._client.talking import explained, replies_on, told
from governor._linux import green
from governor._linux.green import READABLE
from governor._policy.secrets import Values
from governor._protocol import messages
from governor._protocol.connection import Connection, Message, other_version
from governor._protocol.messages import Opened
from governor._text.names import quoted
from governor._text.warnings import warn_of
from governor.errors import SandboxGone, SandboxNotAvailable, SandboxPolicyError

if TYPE_CHECKING:  # Only a sandbox's maker needs these, and `governor exec` shouldn't wait for them to load.
    from governor._client.exchange import Exchange
    from governor._client.request import BoxRequest

_MOST_SPARE_CONNECTIONS = 8


class Lease:
    """Each command and each request takes a connection for itself, so threads and tasks never share one."""

    opened: Opened

    def __init__(self) -> None:
        self.request: BoxRequest | None = None  # Only the maker has it.
        self.why_gone: str | None = None
        self.secrets: Values = []  # Those that this process knows. A keeper gives none back, whoever asks.
        self._exchange: Exchange | None = None
        self._keeper_name = ""
        self._lock = threading.RLock()
        self._spares: list[Connection] = []
        self._pid = os.getpid()

    @property
    def was_opened(self) -> bool:
        return hasattr(self, "opened")

    @property
    def is_makers(self) -> bool:
        return self.request is not None and self._pid == os.getpid()

    @property
    def masker(self) -> Masker:
        def ask_keeper(values: Values, text: bytes) -> Steps[Any]:
            return self.ask(messages.FindSecrets(text, values))

        names = [name for name, _ in self.opened.policy.secrets]
        return Masker(self.secrets, names, ask_keeper if names else None)

    def open(self, request: BoxRequest, idle_seconds: float | None) -> Steps[None]:
        self._exchange = request.new_exchange()
        self.request = request
        try:
            yield from request.admitted(self._open(idle_seconds))
            if request.ticket:
                request.note_start()
                # The sandbox can end while nobody here is using it, and others may be waiting for its place.
                connection = yield from self.connect()
                threading.Thread(target=self._await_end, args=[connection], daemon=True).start()
        except BaseException as error:
            try:
                if not isinstance(error, GeneratorExit):
                    yield from self._abandon()
            finally:
                self._let_go_of_keeper(reusable=False)
            raise

    def attach(self, sandbox_id: object) -> Steps[None]:
        if not isinstance(sandbox_id, str) or not sandbox_id:
            raise SandboxPolicyError(f"attach takes a sandbox's id, not {quoted(sandbox_id)}.")
        connection = yield from self._connect_by_id(sandbox_id)
        self.release(connection, is_sound=True)

    def connect(self) -> Steps[Connection]:
        self._note_fork()
        with self._lock:
            if self.why_gone:
                raise SandboxGone(self.why_gone)
            if self._spares:
                return self._spares.pop()
            if self._exchange and self._exchange.keeper:
                return _connect_through(self._exchange.keeper.channel)
        return (yield from self._connect_by_id(self.opened.id))

    def release(self, connection: Connection, is_sound: bool) -> None:
        with self._lock:
            if is_sound and not self.why_gone and len(self._spares) < _MOST_SPARE_CONNECTIONS:
                self._spares.append(connection)
                return
        connection.close()

    def drop_spares(self) -> None:
        self._note_fork()
        with self._lock:
            while self._spares:
                self._spares.pop().close()

    def ask(self, request: Message) -> Steps[Any]:
        connection = yield from self.connect()
        is_sound = False
        try:
            answer = yield from self.ask_on(connection, request)
            is_sound = True
            return answer.value
        finally:
            self.release(connection, is_sound)

    def ask_on(self, connection: Connection, request: Message) -> Steps[messages.Value]:
        try:
            yield from told(connection, request)
        except ConnectionError:
            pass  # What it last said is still there to read.
        for reply in (yield from replies_on(connection)):
            if isinstance(reply, messages.Value):
                return reply
            if isinstance(reply, messages.Error):
                raise reply.exception()
            self.note(reply)
        raise (yield Call(self.gone))

    def close(self) -> Steps[None]:
        """End the sandbox, and wait until it is gone."""
        try:
            try:
                yield from self.ask(messages.Control("terminate", self.opened.id))
            except (SandboxGone, ProcessLookupError):
                pass
            self.why_gone = self.why_gone or self._ended_by("it was closed")
            keeper = self._exchange.keeper if self._exchange and self.is_makers else None
            if keeper:
                with self._lock:
                    is_told = any(isinstance(reply, messages.Gone) for reply in self._hear(keeper.channel))
                    if is_told:
                        self._let_go_of_keeper(reusable=True)
                if not is_told:
                    yield Call(self.gone)
        finally:
            self.drop()

    def note(self, reply: Message) -> None:
        if isinstance(reply, messages.Gone):
            self.why_gone = reply.why
            warn_of({warning: warning for warning in reply.warnings})

    def gone(self) -> SandboxGone:
        """A connection has ended, so the sandbox has. Wait until nothing of it is left, and say why it ended."""
        with self._lock, Deferred():
            is_told = False
            keeper = self._exchange.keeper if self._exchange and self.is_makers else None
            while keeper and keeper.channel.is_open and not is_told:
                allowing(green.wait_for, keeper.channel.fd, READABLE)
                is_told = any(isinstance(reply, messages.Gone) for reply in self._hear(keeper.channel))
            if not is_told and (keeper or not self.why_gone):
                from governor import _sweep as sweep

                sweep.sweep_after(self._keeper_name, self.opened.id)
            self.why_gone = self.why_gone or self._ended_by("a helper process of Governor's died")
            self.drop_spares()
            if keeper:
                self._let_go_of_keeper(reusable=is_told)
            return SandboxGone(self.why_gone)

    def drop(self) -> None:
        """Let go without waiting. If we are its maker, the keeper takes that for our death."""
        if self.is_makers:
            if self.was_opened:
                self.why_gone = self.why_gone or self._ended_by("it was closed")
            self._let_go_of_keeper(reusable=False)
        self.drop_spares()

    def _note_fork(self) -> None:
        if self._pid != os.getpid():  # Those connections, and perhaps the lock, are our parent's.
            self._lock = threading.RLock()
            self.request = None
            self._exchange = None
            self._pid = os.getpid()
            self.drop_spares()

    def _ended_by(self, cause: str) -> str:
        return f"The sandbox {self.opened.id} has ended: {cause}. Open another."

    def _hear(self, channel: Connection) -> list[Message]:
        replies = channel.hear()
        for reply in replies:
            self.note(reply)
            if isinstance(reply, messages.Crashed):
                warn_of_crash(reply)
        return replies

    def _open(self, idle_seconds: float | None) -> Steps[None]:
        request = self.request
        exchange = self._exchange
        assert request and exchange
        replies = yield from exchange.begin(
            lambda keeper: (messages.Open(request.spec(True, idle_seconds), keeper.template.should_sweep()), ())
        )
        assert exchange.keeper
        self._keeper_name = exchange.keeper.name
        for reply in replies:
            if isinstance(reply, Opened):
                self.opened = reply
                warn_of(reply.unenforced, reply.fallback)
            elif isinstance(reply, messages.Error):
                self._let_go_of_keeper(reusable=True)
                raise reply.exception()
            elif isinstance(reply, messages.Gone):  # It was idle for no time at all.
                self.note(reply)
                self._let_go_of_keeper(reusable=True)
            elif isinstance(reply, messages.Crashed):
                warn_of_crash(reply)
        if not self.was_opened:
            raise SandboxNotAvailable("A helper process of Governor's died while the sandbox opened. Try it again.")

    def _abandon(self) -> Steps[None]:
        keeper = self._exchange.keeper if self._exchange else None
        if keeper and keeper.is_ready:
            try:
                keeper.channel.finish_sending()
            except OSError:
                return
            while (yield from replies_on(keeper.channel)):
                pass

    def _let_go_of_keeper(self, reusable: bool) -> None:
        with self._lock:
            if self._exchange:
                self._exchange.close(reusable)
            if self.request:
                self.request.leave()

    def _await_end(self, connection: Connection) -> None:
        try:
            for reply in drive(replies_on(connection)):
                self.note(reply)
        finally:
            connection.close()
            if self.request:
                self.request.leave()

    def _connect_by_id(self, sandbox_id: str) -> Steps[Connection]:
        from governor._state import live

        stems = (stem for stem in live.stems() if live.attachable_id(live.read_description(stem)) == sandbox_id)
        stem = next(stems, None)
        if stem and live.is_of_another_version(live.read_description(stem)):
            raise other_version()
        connection = live.connect(stem) if stem else None
        try:
            if connection and stem:
                self._keeper_name = live.keeper_name(stem)
                yield from told(connection, messages.Attach(sandbox_id))
                for reply in (yield from replies_on(connection)):
                    if isinstance(reply, Opened):
                        self.opened = reply
                        attached = connection
                        connection = None  # This keeps the clean-up below from closing it.
                        return attached
                    raise reply.exception() if isinstance(reply, messages.Error) else _not_open(sandbox_id)
        except ConnectionError:
            pass
        finally:
            if connection:
                connection.close()
        raise _not_open(sandbox_id)


def _not_open(sandbox_id: str) -> SandboxGone:
    return SandboxGone(
        f"The sandbox {quoted(sandbox_id)} has ended, or was never this user's. `governor ps` lists the open ones."
    )


def _connect_through(keeper: Connection) -> Connection:
    try:
        connection, their_fd = Connection.pair()
    except OSError as error:
        raise explained(error) from None
    try:
        keeper.tell_whole(messages.Connect(), [their_fd])
    except ConnectionError:
        pass  # Whoever uses the connection finds it ended.
    finally:
        os.close(their_fd)
    return connection
