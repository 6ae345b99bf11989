"""Choosing a box's kind of isolation."""

from __future__ import annotations

from governor._isolation.bubblewrap.sandbox import Bubblewrap
from governor._isolation.unisolated import Unisolated
from governor.errors import SandboxNotAvailable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from governor._isolation.base import Isolation
    from governor._protocol.specs import BoxSpec


def isolation_for(spec: BoxSpec, scratch: Callable[[], str]) -> Isolation:
    """`scratch` makes the box's private folders, for a kind that needs them. The keeper removes them."""
    if spec.bwrap:
        return Bubblewrap(spec, scratch)
    if spec.policy.use_landlock:
        raise SandboxNotAvailable("use_landlock needs use_bubblewrap=True as well.")
    return Unisolated(spec, scratch)
