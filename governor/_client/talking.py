"""Sending a message to a keeper and waiting for its replies, as steps."""

from __future__ import annotations

import errno
from collections.abc import Sequence

from governor._client.steps import Steps
from governor._linux.green import READABLE, WRITABLE
from governor._protocol.connection import Connection, Message


def told(channel: Connection, message: Message, fds: Sequence[int] = ()) -> Steps[None]:
    is_sent = channel.tell(message, fds)
    while not is_sent:
        yield {channel.fd: WRITABLE}
        is_sent = channel.flush()


def replies_on(channel: Connection) -> Steps[list[Message]]:
    """The next messages; none at the end of the stream."""
    while channel.is_open:
        yield {channel.fd: READABLE}
        replies = channel.hear()
        if replies:
            return replies
    return []


def explained(error: OSError) -> OSError:
    if error.errno not in (errno.EMFILE, errno.ETOOMANYREFS):
        return error
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return OSError(
        errno.EMFILE,
        f"Too many open files: each live run holds up to 4, and RLIMIT_NOFILE is {limit}. "
        "Raise it (`ulimit -n`), or queue runs in a Pool with max_running",
    )
