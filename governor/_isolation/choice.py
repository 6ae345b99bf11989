"""Choosing a box's kind of isolation."""

from __future__ import annotations

from governor._isolation.bubblewrap.sandbox import Bubblewrap
from governor._isolation.bubblewrap.trial import obstacle_to_bubblewrap
from governor._isolation.unisolated import Unisolated
from governor.errors import SandboxNotAvailable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from governor._isolation.base import Isolation
    from governor._protocol.specs import BoxSpec


def isolation_for(spec: BoxSpec, scratch: Callable[[], str]) -> Isolation:
    """`scratch` makes the box's private folders, for a kind that needs them. The keeper removes them."""
    policy = spec.policy
    if not policy.use_landlock:
        return Bubblewrap(spec, scratch) if spec.bwrap else Unisolated(spec, scratch)
    obstacle = obstacle_to_bubblewrap(spec) if policy.use_bubblewrap else None
    if policy.use_bubblewrap and obstacle is None:
        return Bubblewrap(spec, scratch)
    from governor._isolation.landlock.sandbox import Landlock  # Most keepers never need it.

    try:
        return Landlock(spec, scratch, instead_of_bubblewrap=obstacle)
    except SandboxNotAvailable as error:
        if obstacle is None:
            raise
        raise SandboxNotAvailable(
            f"Landlock is needed, since {obstacle}. {error} `governor doctor` prints the fix for bubblewrap."
        ) from None
