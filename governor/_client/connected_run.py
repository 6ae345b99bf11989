"""A one-off run of a program of Governor's own, which can send requests to its own keeper."""

from __future__ import annotations

import socket
from typing import Self

from governor._client.arguments import Argv, Env
from governor._client.box_arguments import Arguments
from governor._client.one_off import OneOffSession
from governor._client.steps import Steps
from governor._client.streams import PIPE, STDOUT, Streams
from governor._protocol.messages import Connect
from governor.policy import SandboxPolicy


class ConnectedRun(OneOffSession):
    """The program inherits its connection as `fd`. Its errors go where its output does."""

    def __init__(self, argv: Argv, policy: SandboxPolicy, env: Env, agent: str) -> None:
        arguments = Arguments(argv, policy, env, None, None, agent, None)
        self._programs_end, self._keepers_end = socket.socketpair()
        self.fd = self._programs_end.fileno()
        super().__init__(arguments, Streams(PIPE, PIPE, STDOUT, [self.fd]), None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._programs_end.close()
        self._keepers_end.close()

    def _send(self) -> Steps[None]:
        yield from super()._send()
        self._tell(Connect(), [self._keepers_end.fileno()])
        self._keepers_end.close()
