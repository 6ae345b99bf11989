"""Typed messages over a channel."""

from __future__ import annotations

from governor._protocol.wire import Channel
from governor._values.record import Record
from governor.errors import SandboxNotAvailable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

_BY_KIND: dict[str, type[Message]] = {}
_KINDS: dict[type[Message], tuple[str]] = {}


class Message(Record):
    """On the wire, a message is its class's name in lower case, followed by its fields."""

    def __init_subclass__(cls) -> None:
        _BY_KIND[cls.__name__.lower()], _KINDS[cls] = cls, (cls.__name__.lower(),)


def other_version() -> SandboxNotAvailable:
    return SandboxNotAvailable(
        "This process and Governor's helper are of different versions, as after an upgrade in place. "
        "Stop or restart whichever program was started before the upgrade. Its runs end with it."
    )


class Connection(Channel):
    def tell(self, message: Message, fds: Sequence[int] = ()) -> bool:
        """Send what fits without waiting. True if nothing is left to `flush`."""
        return self.post(_KINDS[type(message)] + message._plain(), fds)

    def tell_whole(self, message: Message, fds: Sequence[int] = ()) -> None:
        if not self.tell(message, fds):
            self.flush(wait=True)

    def hear(self, wait: bool = False) -> list[Message]:
        """Read once, and return the messages that are now whole."""
        messages = []
        for plain in self.receive(wait):
            kind = _BY_KIND.get(plain[0])
            if kind is None or len(plain) - 1 != len(kind._fields):
                raise other_version()
            messages.append(kind._from_plain(plain[1:]))
        return messages
