"""A build's network. Its namespace has to belong to the builder's user namespace, so the builder makes it itself."""

from __future__ import annotations

import contextlib
import os

from governor._linux import calls, mounting
from governor._linux.network_options import bring_up_loopback, open_to_every_user
from governor._policy.hosts import RESOLVER_SETTINGS
from governor._protocol.connection import Connection
from governor._protocol.messages import Error, OwnNetwork
from governor._store.disk import write_whole
from governor.errors import SandboxNotAvailable

# buildah gives each step a copy of these two. With the host's, a step would call an allowed name by a bare address.
_NAME_FILES = {"resolv.conf": RESOLVER_SETTINGS, "hosts": b"127.0.0.1 localhost\n::1 localhost\n"}


def enter_own_network(request: OwnNetwork, keeper_fd: int, work: str) -> None:
    """Leave the host's network, and have the keeper give the new one a gateway. This closes `keeper_fd`."""
    calls.unshare(calls.NEW_NETWORK)
    bring_up_loopback()
    open_to_every_user()
    for name, content in _NAME_FILES.items():
        if os.path.exists(f"/etc/{name}"):
            write_whole(f"{work}/{name}", content)
            os.chmod(f"{work}/{name}", 0o644)
            mounting.bind(f"{work}/{name}", f"/etc/{name}")
    with contextlib.closing(Connection.adopt(keeper_fd)) as keeper, contextlib.ExitStack() as stack:
        namespaces = [stack.enter_context(open(f"/proc/self/ns/{kind}", "rb")) for kind in ("user", "net")]
        keeper.tell_whole(request, [file.fileno() for file in namespaces])
        replies = keeper.hear(wait=True)
    if not replies:
        raise SandboxNotAvailable("A helper process of Governor's died as the build started. Try it again.")
    if isinstance(replies[0], Error):
        raise replies[0].exception()
