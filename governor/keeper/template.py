"""Tells a program that loaded release 0.1.0, before an upgrade in place, why it can start no more runs."""

from __future__ import annotations

from governor import errors
from governor._protocol.messages import other_version
from governor._protocol.wire import Channel

_CALLER_FD = 3


def main(caller_pid: int, backend_name: str) -> None:
    caller = Channel.adopt(_CALLER_FD)
    while caller.is_open:
        for _ in caller.receive(wait=True):
            keeper = Channel.adopt(caller.take_fds(1)[0])
            try:
                keeper.send(("ready", None, ""))
                while keeper.is_open and not keeper.receive(wait=True):
                    pass
                keeper.send(("error", errors.pack(other_version())))
            except ConnectionError:
                pass
            keeper.close()
