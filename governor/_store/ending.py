"""The end of a box's files: its changes become a snapshot, and all else goes. A sweep does this after a crash."""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
from dataclasses import replace

from governor import errors
from governor._files.trees import Tree
from governor._kernel.waiting import wait_until
from governor._store.all_ids import lacks_some_ids, with_all_ids
from governor._store.capture import copy_out
from governor._store.changes import Changes
from governor._store.layout import Holder, Manifest, Store, Volume, remove_folder
from governor._store.origin import await_scan
from governor._store.owners import Owners

_KEPT = ("manifest.json", "applied.json", "uses")


def copies_folder(box_id: str) -> str:
    """Where a box's copies are if its commands act as a user who can't enter the store."""
    return f"/var/tmp/governor-copies-{box_id}"


def cow_as_it_is(holder: Holder, manifest: Manifest) -> dict[str, Volume]:
    """A live box's `bind_cow` folders, with what commands have written as their top layer."""
    found = {}
    for key, volume in manifest.cow_volumes().items():
        if volume.tree:
            found[key] = volume.stored(copy_out(holder, key, volume, volume.tree, has_base=True))
        else:
            found[key] = volume.stored(
                volume.layers + ([volume.upper] if has_written(holder, volume) and volume.upper else [])
            )
    return found


def has_written(holder: Holder, volume: Volume) -> bool:
    try:
        return bool(volume.upper and os.listdir(holder.store.files_of(volume.upper)))
    except PermissionError:  # A command has changed the mode of the folder itself.
        return True


def finish(holder: Holder) -> bool:
    """For a box with no process left. True if a snapshot was made. If it raises, it can be called again."""
    box_id, manifest = os.path.basename(holder.path), holder.load_if_there()
    if manifest and manifest.root_ids:
        if lacks_some_ids():
            return with_all_ids(finish, holder)
        for path in manifest.bind_rw:
            Owners(manifest.root_ids).give_back(path, manifest.created_at)
    origins = [volume.origin for volume in manifest.cow_volumes().values() if volume.origin] if manifest else []
    has_snapshot = _keep_or_remove(holder, box_id, manifest)
    for layer in origins:  # Its listing would end with the keeper, and any snapshot that still uses it needs it whole.
        await_scan(holder.store.files_of(layer))
    return has_snapshot


def _keep_or_remove(holder: Holder, box_id: str, manifest: Manifest | None) -> bool:
    if not (manifest and manifest.keeps_changes):
        _remove(holder, box_id)
        return False
    # First the private folders go, which makes room if the disk is full.
    holder.use_only({layer for volume in manifest.cow_volumes().values() for layer in volume.uses()})
    volumes = cow_as_it_is(holder, manifest)
    try:
        has_changes = Changes(holder, manifest, volumes).are_any()
    except errors.EXPECTED:  # As when the host's folder is gone.
        has_changes = True
    if not has_changes:
        _remove(holder, box_id)
        return False
    for volume in manifest.cow_volumes().values():
        for layer in filter(None, (volume.upper, volume.origin)):
            holder.store.seal(layer)
    manifest = replace(manifest, volumes=volumes, created_at=time.time(), image=None, bind_rw=[])
    holder.save(manifest, is_durable=True)
    _remove_copies(box_id)
    for name in set(os.listdir(holder.path)).difference(_KEPT):
        remove_folder(f"{holder.path}/{name}")
    holder.use_only(manifest.uses())
    holder.publish(manifest)
    return True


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


def prune(store: Store, older_than_s: float | None) -> tuple[list[Manifest], int]:
    """Gives the snapshots that were removed, and the size of all the layers and the builds' cache that were."""
    size_bytes, removed = store.size_of(store.listed("layers")), []
    for holder, manifest in store.snapshots():
        is_old = older_than_s is not None and time.time() - manifest.created_at >= older_than_s
        if is_old and manifest.name is None:
            with contextlib.suppress(FileNotFoundError):
                store.to_trash(holder.path)
            removed.append(manifest)
        else:
            _keep_named_layers(holder, manifest.uses())
    if store.listed("builds"):
        with contextlib.suppress(BlockingIOError), store.turn_for("builds", waits=False):
            size_bytes += with_all_ids(size_on_disk, f"{store.path}/builds")
            for name in store.listed("builds"):
                store.to_trash(f"{store.path}/builds/{name}")
    for _ in range(2):  # A rescue may need the room, and may leave garbage of its own.
        for name in store.listed("trash"):
            remove_folder(f"{store.path}/trash/{name}")
        for name in store.listed("images"):
            # An image that is being pulled, or is damaged, stays as it is.
            with contextlib.suppress(BlockingIOError, errors.SandboxNotAvailable), store.turn_for(name, waits=False):
                holder = store.holder("images", name)
                image = holder.read("image")
                if image is None:  # Its pull was killed.
                    holder.remove()
                else:
                    _keep_named_layers(holder, set(image.get("layers", ())))
        store.drop_if_unused(*store.listed("layers"))
        rescue_all(store)
    return removed, max(0, size_bytes - store.size_of(store.listed("layers")))


def size_on_disk(folder: str) -> int:
    """A file with several names counts once."""
    with Tree(folder) as tree:
        return sum({entry.inode: entry.allocated for _, entry in tree.walk()}.values())


def _keep_named_layers(holder: Holder, layers: set[str]) -> None:
    """Put back the links that a copy of the store has left out."""
    with contextlib.suppress(FileExistsError, FileNotFoundError):
        os.mkdir(f"{holder.path}/uses", 0o700)
    for layer in layers.difference(holder.used_layers()):
        holder.take(layer)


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
    with contextlib.suppress(FileNotFoundError):
        if os.lstat(folder := copies_folder(box_id)).st_uid == os.geteuid():
            remove_folder(folder)
