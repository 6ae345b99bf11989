"""Many jobs, each run once to a fair verdict, on this host or on a Ray cluster. docs/batch.md is the manual."""

from governor.batch.driver import run_batch

__all__ = ["run_batch"]
