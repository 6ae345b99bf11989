"""Removing the containers of engines that died."""

from __future__ import annotations

from governor._engine.folder import EngineFolder
from governor._engine.record import Record, snapshot_prefix
from governor._state.location import store_dir
from governor._store.named_volumes import remove_temporary
from governor._store.store import Store
from governor.snapshot import Snapshot


def sweep_engines() -> None:
    """Their sandboxes ended with them, so only files are left. The containers of `--listen` stay."""
    for folder in EngineFolder.abandoned():
        remove_snapshots(folder.records(), kept_ids=set())
        remove_temporary(Store(store_dir()))
        folder.remove()


def remove_stray_snapshots(folder: EngineFolder) -> None:
    """An engine can die after it has taken a snapshot and before it has recorded it, or has removed the one before."""
    records = folder.records()
    remove_snapshots(records, kept_ids={record.snapshot_id for record in records})


def remove_snapshots(records: list[Record], kept_ids: set[str | None]) -> None:
    prefixes = tuple(snapshot_prefix(record.id) for record in records)
    for snapshot in Snapshot.list() if prefixes else ():
        if snapshot.name and snapshot.name.startswith(prefixes) and snapshot.id not in kept_ids:
            snapshot.remove()
