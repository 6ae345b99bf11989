"""A one-off run as its caller sees it: a box with one command, asked for in one message."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from governor._client.box_arguments import Arguments, has_own_paths
from governor._client.keepers import KeeperLink
from governor._client.request import BoxRequest
from governor._client.session import Session
from governor._client.steps import Steps
from governor._client.streams import Streams
from governor._client.updates import checked_update
from governor._linux.constants import O_PATH
from governor._policy.limits import in_force
from governor._protocol.connection import Connection, Message
from governor._protocol.messages import Finished, Run, Started
from governor._protocol.specs import CommandSpec
from governor._state.location import store_dir
from governor.policy import isolates

if TYPE_CHECKING:
    from governor._pool.request import PoolRequest

_FEW_FDS = 32  # A keeper under a run's nofile has room for this many.


class OneOffSession(Session):
    def __init__(self, arguments: Arguments, streams: Streams, pool: PoolRequest | None) -> None:
        self.box = BoxRequest(arguments, pool)
        super().__init__(self.box.id, arguments.argv, streams, arguments.policy.output_bytes, arguments.masker)
        policy = arguments.policy
        # A keeper that has taken on a run's hard limits can start the next such run without a fork.
        may_keep = streams.passed < _FEW_FDS and not isolates(policy)
        self._hard_limits = (policy.fsize_bytes, policy.nofile, policy.core_size) if may_keep else None
        self._exchange = self.box.new_exchange(self._hard_limits)
        self._folder_fd: int | None = None
        self._started_at = 0.0

    def update(self, changes: Mapping[str, Any]) -> Steps[None]:
        return self.box.updated(checked_update(changes), super().update(changes))

    def _request(self) -> Steps[None]:
        return self.box.admitted(self._send())

    def _send(self) -> Steps[None]:
        try:
            replies = yield from self._exchange.begin(self._compose, self._close_theirs)
        except Exception:
            self._channel = None
            raise
        self._take(replies)

    def _compose(self, keeper: KeeperLink) -> tuple[Message, list[int]]:
        self._close_theirs()
        self._channel = None
        streams, fds = self._open_streams()
        self._folder_fd = None if has_own_paths(self.box.policy) else _open_folder(self.box.arguments.folder)
        if self._folder_fd is not None:
            fds.append(self._folder_fd)
        command = CommandSpec(
            run_id=self.run_id, argv=self.argv, streams=streams, wants_events=self.on_event is not None
        )
        box = self.box.spec()
        should_sweep = keeper.template.should_sweep()
        if keeper.template.has_settled_on(self._hard_limits):
            keeper.rlimits = self._hard_limits
        self._started_at = time.time()
        self._channel = keeper.channel
        return Run(
            box=box,
            command=command,
            has_folder_fd=self._folder_fd is not None,
            should_sweep=should_sweep,
            may_keep_rlimits=keeper.rlimits is not None,
        ), fds

    def _note(self, message: Message) -> None:
        if isinstance(message, Started):
            self.box.note_start()
        elif isinstance(message, Finished) and message.keepers_swept is not None and self._exchange.keeper:
            self._exchange.keeper.template.note_sweep(message.keepers_swept)

    def _settle(self) -> dict[str, Any]:
        """The template has cleaned up already, unless it died too."""
        from governor import _sweep as sweep

        keeper = self._exchange.keeper
        arguments = self.box.arguments
        assert keeper
        description = (self.started._asdict() if self.started else {"unit": None, "cgroup": None}) | {
            "run_id": self.run_id,
            "agent": arguments.agent,
            "backend": keeper.backend or arguments.backend,
            "limits": in_force(vars(self.box.policy)),
            "started_at": self._started_at,
            "store": store_dir() if self.box.policy.bind_cow or self.box.policy.image else None,
        }
        sweep.sweep_after(keeper.name)
        sweep.end_run(description, keeper.name)
        return sweep.lost_report(description)

    def _release(self, channel: Connection | None, is_sound: bool) -> None:
        try:
            self._exchange.close(reusable=is_sound)
            self._close_theirs()
        finally:
            self.box.leave()

    def _close_theirs(self) -> None:
        self.streams.close_theirs()
        fd = self._folder_fd
        self._folder_fd = None
        if fd is not None:
            os.close(fd)


def _open_folder(folder: str | None) -> int | None:
    """None if we may not enter our own current folder, as after `sudo -u`: the agent then starts in /."""
    flags = O_PATH | os.O_DIRECTORY
    try:
        return os.open(os.path.join(folder or "", "."), flags)
    except PermissionError as error:
        if folder is None:
            return None
        error.filename = folder
        raise
