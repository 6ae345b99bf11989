"""Typed messages over a channel.

A message is a named tuple. On the wire it is its class's name in lower case, followed by its fields.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

from governor._protocol.wire import Channel
from governor.errors import SandboxNotAvailable

Message = tuple[Any, ...]
_Kind = TypeVar("_Kind", bound=type[Message])

_BY_NAME: dict[str, Any] = {}
_NESTED: dict[type, list[int]] = {}  # For each kind, the positions of the fields that are messages themselves.


def message(kind: _Kind) -> _Kind:
    """A class decorator that lets a named tuple travel, by itself or as a field of a later one."""
    _BY_NAME[kind.__name__.lower()] = kind
    _NESTED[kind] = [at for at, field in enumerate(kind.__annotations__.values()) if field in _NESTED]
    return kind


def other_version() -> SandboxNotAvailable:
    return SandboxNotAvailable(
        "This process and Governor's helper are of different versions, as after an upgrade in place. "
        "Stop or restart whichever program was started before the upgrade. Its runs end with it."
    )


class Connection(Channel):
    def tell(self, message: Message, fds: Sequence[int] = ()) -> bool:
        """Send what fits without waiting. True if nothing is left to `flush`."""
        return self.post(_flattened(message), fds)

    def tell_whole(self, message: Message, fds: Sequence[int] = ()) -> None:
        if not self.tell(message, fds):
            self.flush(wait=True)

    def hear(self, wait: bool = False) -> list[Message]:
        """Read once, and return the messages that are now whole."""
        return list(map(_rebuilt, self.receive(wait)))


def _flattened(message: Message) -> Message:
    fields = list(message)
    for at in _NESTED[type(message)]:
        fields[at] = _flattened(fields[at])
    return (type(message).__name__.lower(), *fields)


def _rebuilt(flat: Message) -> Message:
    name, *fields = flat
    kind = _BY_NAME.get(name)
    if kind is None or len(fields) != len(kind._fields):
        raise other_version()
    for at in _NESTED[kind]:
        fields[at] = _rebuilt(fields[at])
    rebuilt: Message = tuple.__new__(kind, fields)
    return rebuilt
