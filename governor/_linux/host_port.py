"""Listening on a port of the host's loopback that the user has chosen."""

from __future__ import annotations

import errno
import socket

from governor.errors import SandboxNotAvailable

_BACKLOG = 1024
_OBSTACLES = {errno.EADDRINUSE: "is in use", errno.EACCES: "is one that only root may listen on"}


def chosen_listener(port: int) -> socket.socket:
    try:
        # This sets SO_REUSEADDR. Without it, the connections of the last run would keep the port busy for a minute.
        return socket.create_server(("127.0.0.1", port), backlog=_BACKLOG)
    except OSError as error:
        if error.errno not in _OBSTACLES:
            raise
        raise SandboxNotAvailable(
            f"The host's port {port} {_OBSTACLES[error.errno]}. Choose another, or leave it out to get a free one."
        ) from None
