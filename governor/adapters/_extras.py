"""Naming the extra that an adapter needs."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """For the block that imports a framework, which may be missing or too old."""
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"This needs the {extra} extra ({error}). In a clone of Governor, run: pip install '.[{extra}]'",
            name=error.name,
        ) from error
