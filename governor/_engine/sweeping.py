"""Removing the containers of engines that died."""

from __future__ import annotations

from governor._engine.folder import EngineFolder
from governor._engine.record import snapshot_prefix
from governor._state.location import store_dir
from governor._store.named_volumes import remove_temporary
from governor._store.store import Store
from governor.snapshot import Snapshot


def sweep_engines() -> None:
    """Their sandboxes ended with them, so only files are left. The containers of `--listen` stay."""
    for folder in EngineFolder.abandoned():
        prefixes = tuple(snapshot_prefix(record.id) for record in folder.records())
        for snapshot in Snapshot.list() if prefixes else ():
            if snapshot.name and snapshot.name.startswith(prefixes):
                snapshot.remove()
        remove_temporary(Store(store_dir()))
        folder.remove()
