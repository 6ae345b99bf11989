"""A run's `pool` argument. The config file and `Pool` load only for a run that has one."""

from __future__ import annotations

from typing import TYPE_CHECKING

from governor.errors import SandboxPolicyError

if TYPE_CHECKING:
    from governor.pool import Pool


def pool_named(pool: Pool | str | None) -> Pool | None:
    if pool is None:
        return None
    from governor.pool import Pool

    if isinstance(pool, str):
        from governor.config import load_config

        return load_config().pool(pool)
    if not isinstance(pool, Pool):
        raise SandboxPolicyError(f"pool must be a Pool, or the name of one in the config file, not {pool!r}.")
    return pool


def pool_for_fork(pool: Pool | str | None, parent_id: str) -> Pool | None:
    named = pool_named(pool)
    return named._for_fork_of(parent_id) if named else None
