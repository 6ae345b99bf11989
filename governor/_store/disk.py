"""Naming, writing and removing the store's own files."""

from __future__ import annotations

import contextlib
import os

from governor._files.trees import Tree
from governor._store.all_ids import lacks_some_ids, with_all_ids


def new_id() -> str:
    return os.urandom(8).hex()


def write_whole(path: str, data: bytes, is_durable: bool = False) -> None:
    draft = f"{path}.{new_id()}"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(data)
            file.flush()
            if is_durable:
                os.fsync(file.fileno())
        os.rename(draft, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)


def remove_folder(path: str) -> None:
    parent, name = os.path.split(path)
    try:
        with contextlib.suppress(FileNotFoundError), Tree(parent) as tree:
            tree.remove(name)
    except PermissionError:
        if not lacks_some_ids():
            raise
    if os.path.lexists(path) and lacks_some_ids():
        with_all_ids(remove_folder, path)
