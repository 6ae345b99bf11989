"""The end of a box's files: its changes become a snapshot, and all else goes. A sweep does this after a crash."""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
from dataclasses import replace

from governor import errors
from governor._changes.work import Work
from governor._linux.waiting import wait_until
from governor._store.all_ids import lacks_some_ids, with_all_ids
from governor._store.capture import cow_as_it_is
from governor._store.disk import remove_folder
from governor._store.holder import Holder
from governor._store.manifest import Manifest, cow_layers
from governor._store.owners import Owners
from governor._store.sharers import Sharers
from governor._store.stack import OpenLayers
from governor._store.store import Store

_KEPT = ("manifest.json", "applied.json", "uses")


def copies_folder(box_id: str) -> str:
    """Where a box's copies are if its commands act as a user who can't enter the store."""
    return f"/var/tmp/governor-copies-{box_id}"


def finish(holder: Holder) -> bool:
    """For a box with no process left. True if a snapshot was made. If it raises, it can be called again."""
    box_id = os.path.basename(holder.path)
    manifest = holder.load_if_there()
    if manifest and manifest.root_ids:
        if lacks_some_ids():
            return with_all_ids(finish, holder)
        if manifest.bind_rw:
            sharers = Sharers(holder, manifest.created_at)
            for path in manifest.bind_rw:
                Owners(manifest.root_ids).give_back(path, sharers)
    return _keep_or_remove(holder, box_id, manifest)


def _keep_or_remove(holder: Holder, box_id: str, manifest: Manifest | None) -> bool:
    if not (manifest and manifest.keeps_changes):
        _remove(holder, box_id)
        return False
    # First the private folders go, which makes room if the disk is full.
    holder.use_only({layer for volume in manifest.cow_volumes().values() for layer in volume.uses()})
    volumes = cow_as_it_is(holder, manifest)
    try:
        has_changes = _has_changes(holder.store, replace(manifest, volumes=volumes))
    except errors.EXPECTED:  # What can't be compared is kept.
        has_changes = True
    if not has_changes:
        _remove(holder, box_id)
        return False
    for volume in manifest.cow_volumes().values():
        for layer in filter(None, (volume.upper, volume.origin)):
            holder.store.seal(layer)
    manifest.note_saving(volumes)
    manifest = replace(manifest, volumes=volumes, created_at=time.time(), image=None, bind_rw=[])
    holder.save(manifest, is_durable=True)
    _remove_copies(box_id)
    for name in set(os.listdir(holder.path)).difference(_KEPT):
        remove_folder(f"{holder.path}/{name}")
    holder.use_only(manifest.uses())
    holder.publish(manifest)
    return True


def _has_changes(store: Store, manifest: Manifest) -> bool:
    if manifest.lacks_a_base():  # An earlier Governor left this box.
        return bool(cow_layers(manifest.volumes))
    if not (cow_layers(manifest.volumes) or manifest.lineage):
        return False
    with contextlib.ExitStack() as closer:
        layers = OpenLayers(store, closer)
        binds = [bind for bind in manifest.bind_cow if bind in manifest.volumes]
        return any(Work(layers, manifest, bind).is_anything_unapplied() for bind in binds)


def rescue(store: Store, box_id: str, patience_s: float = 0) -> None:
    """Finish for a box whose keeper has died. A live keeper holds a lock on the box's folder."""
    holder = store.holder("boxes", box_id)
    try:
        fd = os.open(holder.path, os.O_RDONLY)
    except FileNotFoundError:
        return

    def is_locked() -> bool:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False

    try:
        if wait_until(is_locked, patience_s) and os.path.exists(holder.path):
            finish(holder)
    finally:
        os.close(fd)


def rescue_all(store: Store) -> list[Exception]:
    """Gives what went wrong. Those boxes' changes stay where they are, for the next try."""
    failures: list[Exception] = []
    for box_id in store.listed("boxes"):
        try:
            rescue(store, box_id)
        except errors.EXPECTED as error:
            failures.append(error)
    return failures


def _remove(holder: Holder, box_id: str) -> None:
    """The manifest goes first, or a rescue would take a half-deleted copy for a change."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(f"{holder.path}/manifest.json")
    _remove_copies(box_id)
    for name in os.listdir(holder.path):
        if name.startswith("draft-"):
            Holder(holder.store, f"{holder.path}/{name}").remove()
    holder.remove()


def _remove_copies(box_id: str) -> None:
    folder = copies_folder(box_id)
    with contextlib.suppress(FileNotFoundError):
        if os.lstat(folder).st_uid == os.geteuid():
            remove_folder(folder)
