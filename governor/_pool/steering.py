"""What an operator has told a pool, with `governor pool`. The files lie beside those of its queue.

POOL.set        limits that replace those which its callers ask for, until the pool is removed
POOL.drained    no run is admitted, until the pool is opened
"""

from __future__ import annotations

import os
from typing import Any

from governor._linux import files
from governor._pool import queue_files
from governor._protocol import wire
from governor._text.names import escaped


def changes_in(paths: list[str]) -> dict[str, Any]:
    """Return the limits that an operator has set, by field. A value of None lifts that limit.

    `paths` is what `queues.files_of` returns for the pool.
    """
    stored = (_load(path) for path in paths if path.endswith(".set"))
    return next((changes for changes in stored if isinstance(changes, dict)), {})


def is_drained(paths: list[str]) -> bool:
    return any(path.endswith(".drained") for path in paths)


def drained() -> list[str]:
    """Return the names of the pools that are drained."""
    names = (_load(path) for path in queue_files.files_of() if path.endswith(".drained"))
    return sorted({name for name in names if isinstance(name, str)})


def set_changes(pool: str, changes: dict[str, Any]) -> None:
    _replace(pool, ".set", changes or None)


def set_drained(pool: str, is_drained: bool) -> None:
    _replace(pool, ".drained", pool if is_drained else None)


def _replace(pool: str, suffix: str, value: object) -> None:
    """Store a value, or remove it if it is None, and wake the processes that wait for the pool."""
    kept = None
    if value is not None:
        try:
            kept = _store(queue_files.shelf_to_write(is_spare=False) + escaped(pool) + suffix, value)
        except OSError:  # The spare folder is tried next, since a full disk is a likely reason for draining a pool.
            kept = _store(queue_files.shelf_to_write(is_spare=True) + escaped(pool) + suffix, value)
    paths = queue_files.files_of(pool)
    for path in paths:
        if path.endswith(suffix) and path != kept:
            _unlink(path)
    for path in paths:
        if path.endswith(".share"):
            queue_files.ring(path)


def _store(path: str, value: object) -> str:
    draft = f"{path}.{os.getpid()}"
    try:
        with open(draft, "wb") as file:
            file.write(wire.encode(value))
        os.replace(draft, path)
    finally:
        _unlink(draft)
    return path


def _load(path: str) -> object:
    try:
        return wire.decode(files.read(path) or b"")[0]
    except (ValueError, EOFError, TypeError):
        return None


def _unlink(path: str) -> None:
    try:
        os.unlink(path)
    except FileNotFoundError:
        pass
