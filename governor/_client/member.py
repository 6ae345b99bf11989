"""A command in a lasting sandbox, as its caller sees it."""

from __future__ import annotations

import os
import time
from typing import Any

from governor._client import scripts
from governor._client.arguments import CommandArguments
from governor._client.lease import Lease
from governor._client.session import Session
from governor._client.settings import own_rlimits
from governor._client.steps import Call, Steps, drive
from governor._client.streams import Streams
from governor._client.talking import explained, told
from governor._protocol.connection import Connection, Message
from governor._protocol.messages import Discard, Gone, Start
from governor._protocol.specs import CommandSpec
from governor.errors import SandboxGone

_MOST_SHOWN_CHARACTERS = 1000


class MemberSession(Session):
    may_leave_background = True
    changes_folder = False  # See `Start`.

    def __init__(
        self, lease: Lease, arguments: CommandArguments, streams: Streams, shown_as: str | None, is_waited_for: bool
    ) -> None:
        output_bytes = arguments.limits.get("output_bytes", lease.opened.policy.output_bytes)
        super().__init__(os.urandom(8).hex(), arguments.argv, streams, output_bytes, lease.masker)
        self._lease = lease
        self._arguments = arguments
        self._shown_as = shown_as
        self._is_waited_for = is_waited_for
        self._started_at = 0.0
        self._was_unread = False

    def let_go_of_output(self, fds: list[int]) -> None:
        """The keeper goes on reading what background processes print, whatever becomes of us."""
        if not self.has_background or not fds:
            return
        try:
            connection = drive(self._lease.connect())  # There is a spare one, so this doesn't wait.
        except (SandboxGone, OSError):
            return
        try:
            connection.tell_whole(Discard(len(fds)), fds)
        except ConnectionError:
            pass  # The sandbox has ended, and those processes with it.
        finally:
            self._lease.release(connection, is_sound=True)

    def _mask(self) -> Steps[dict[bytes, bytes]]:
        """Put stand-ins in the command, and give its variables. A secret's own variable keeps the sandbox's value."""
        kept = {name.encode() for name, _ in self._lease.opened.policy.secrets}
        env = {name: value for name, value in self._arguments.extra_env.items() if name not in kept}
        shown_as, *words = yield from self.masker.words([os.fsencode(self._shown_as or ""), *env.values(), *self.argv])
        self._shown_as = self._shown_as and os.fsdecode(shown_as)
        self.argv = words[len(env) :]
        return dict(zip(env, words[: len(env)], strict=True))

    def _request(self) -> Steps[None]:
        arguments = self._arguments
        shell = self._lease.opened.shell
        script_fd = None
        try:
            extra_env = (yield from self._mask()) if self.masker else arguments.extra_env
            streams, fds = self._open_streams()
            if shell and arguments.text and len(self.argv[-1]) > scripts.MOST_ARGUMENT_BYTES:
                self.argv, script = scripts.for_long_text(shell, self.argv[-1])
                script_fd = scripts.file_with(script)
                fds.append(script_fd)
                streams = streams._replace(numbers=[*streams.numbers, scripts.NUMBER])
            channel = yield from self._lease.connect()
            self._channel = channel
            command = CommandSpec(
                run_id=self.run_id,
                argv=self.argv,
                streams=streams,
                wants_events=self.on_event is not None,
                extra_env=extra_env,
                folder=arguments.cwd,
                limits=arguments.limits,
                rlimits=own_rlimits(),
                is_waited_for=self._is_waited_for,
                shown_as=self._shown_as and self._shown_as[:_MOST_SHOWN_CHARACTERS],
                user=arguments.user,
            )
            self._started_at = time.time()
            yield from told(channel, Start(command, self.changes_folder), fds)
        except ConnectionError:
            self._take(self.channel.hear())
            self._error = yield Call(self._lease.gone)
            self.is_over = True
        except OSError as error:
            self._error = explained(error)
            self.is_over = True
        finally:
            if script_fd is not None:
                os.close(script_fd)
        if self._error:
            raise self._error
        self.streams.close_theirs()

    def _note(self, message: Message) -> None:
        self._lease.note(message)
        if isinstance(message, Gone):  # A command that was running gets its result before this message.
            self._was_unread = True

    def _settle(self) -> dict[str, Any]:
        from governor._sweep import lost_report

        if self._is_abandoned:  # The keeper also hangs up on half a request, and then the sandbox goes on.
            return {}
        gone = self._lease.gone()
        opened = self._lease.opened
        # A reset shows that something was left unread, which is the request only if nothing followed it.
        if self.started is None and (self._was_unread or (self.channel.was_reset and not self._has_said_more)):
            self._error = gone
            raise gone
        place = {"agent": opened.agent, "backend": opened.backend, "sandbox": opened.id, "isolation": opened.isolation}
        return lost_report(place | {"run_id": self.run_id, "limits": {}, "started_at": self._started_at})

    def _release(self, channel: Connection | None, is_sound: bool) -> None:
        if channel:
            self._lease.release(channel, is_sound)
