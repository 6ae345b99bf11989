"""A private network between sandboxes."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Self

from governor._client.lease import Lease
from governor._client.sandbox_core import SandboxCore, lease_of
from governor._text.names import quoted
from governor.errors import SandboxNotAvailable, SandboxPolicyError

if TYPE_CHECKING:
    from governor._client.network_core import NetworkCore


class _AnyNetwork:
    _core: NetworkCore

    def __init__(self, subnet: str | None = None) -> None:
        if sys.platform != "linux":
            raise SandboxNotAvailable("A network needs Linux.")
        from governor._client.network_core import NetworkCore

        self._core = NetworkCore(subnet)

    @property
    def subnet(self) -> str:
        """The range that its members' addresses are in."""
        return str(self._core.subnet)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.subnet}>"


class Network(_AnyNetwork):
    """Its members have addresses of their own, and reach each other by name. It gives none of them a way out.

    It ends on `close()`, on leaving its `with` block, or when the process that made it dies.
    """

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def connect(self, box: SandboxCore, *, aliases: Iterable[str] = (), address: str | None = None) -> str:
        """Make a sandbox a member, and return its address. The others know it by its `hostname`, id and aliases."""
        return self._core.connect(_lease_of(box), aliases, address)

    def disconnect(self, box: SandboxCore) -> None:
        """Take a sandbox's card and its names away. It does nothing for one that is not a member."""
        self._core.disconnect(_lease_of(box))

    def close(self) -> None:
        """Disconnect every member. It may be called again."""
        self._core.close()


class AsyncNetwork(_AnyNetwork):
    """As `Network`, but its methods are coroutines. A call that is cancelled is still carried out."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    async def connect(self, box: SandboxCore, *, aliases: Iterable[str] = (), address: str | None = None) -> str:
        return await asyncio.to_thread(self._core.connect, _lease_of(box), aliases, address)

    async def disconnect(self, box: SandboxCore) -> None:
        await asyncio.to_thread(self._core.disconnect, _lease_of(box))

    async def close(self) -> None:
        await asyncio.to_thread(self._core.close)


def _lease_of(box: object) -> Lease:
    if not isinstance(box, SandboxCore):
        raise SandboxPolicyError(f"A network's member is a Sandbox or an AsyncSandbox, not {quoted(box)}.")
    return lease_of(box)
