"""A run's `pool` argument. The config file and the pool's modules load only for a run that has one."""

from __future__ import annotations

from typing import TYPE_CHECKING

from governor.errors import SandboxPolicyError

if TYPE_CHECKING:
    from governor._pool.request import PoolRequest
    from governor.pool import Pool


def pool_request(pool: Pool | PoolRequest | str | None, parent: str | None = None) -> PoolRequest | None:
    """For a fork, `parent` is the id of the sandbox that it is made from. The fork is then given the request itself."""
    if pool is None:
        return None
    from governor._pool.request import PoolRequest
    from governor.pool import Pool, settings_of

    if isinstance(pool, PoolRequest):
        return pool._replace(parent=parent or pool.parent)
    if isinstance(pool, str):
        from governor.config import load_config

        pool = load_config().pool(pool)
    if not isinstance(pool, Pool):
        raise SandboxPolicyError(f"pool must be a Pool, or the name of one in the config file, not {pool!r}.")
    return PoolRequest(pool.name, settings_of(pool), parent)
