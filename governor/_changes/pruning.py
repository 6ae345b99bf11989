"""`governor prune`: freeing what the store doesn't need."""

from __future__ import annotations

import contextlib
import os
import time

from governor import errors
from governor._changes.applying import clear_up_after_crashes
from governor._changes.checkouts import find_checkout, locked
from governor._changes.ending import rescue_all
from governor._changes.records import drop_old, identities_in, records_of
from governor._files.trees import Tree
from governor._store.all_ids import with_all_ids
from governor._store.bases import trim_cache
from governor._store.disk import remove_folder
from governor._store.holder import Holder
from governor._store.manifest import Manifest
from governor._store.named_volumes import remove_temporary
from governor._store.store import Store


def prune(store: Store, older_than_s: float | None) -> tuple[list[Manifest], int]:
    """Gives the snapshots that were removed, and the size of all the layers and the builds' cache that were."""
    size_bytes = store.size_of(store.listed("layers"))
    removed = []
    for holder, manifest in store.snapshots():
        is_old = older_than_s is not None and time.time() - manifest.created_at >= older_than_s
        if is_old and manifest.name is None:
            with contextlib.suppress(FileNotFoundError):
                store.to_trash(holder.path)
            removed.append(manifest)
        else:
            _keep_named_layers(holder, manifest.uses())
    trim_cache(store, 0)
    _clear_up_users_folders(store)
    if older_than_s is not None:
        _forget_applies(store, older_than_s)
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
        remove_temporary(store)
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


def _clear_up_users_folders(store: Store) -> None:
    """A killed apply or undo leaves drafts there, and only its record says where they are."""
    for identity in identities_in(store):
        cut_short = [each for each in records_of(store, identity) if each.about.state != "done"]
        folder = find_checkout(cut_short[0].about.folder, identity) if cut_short else None
        if folder:
            with contextlib.suppress(OSError), locked(folder), Tree(folder) as host:
                clear_up_after_crashes(store, host)


def _forget_applies(store: Store, older_than_s: float) -> None:
    """They can then no longer be undone."""
    for identity in identities_in(store):
        recent = [each for each in records_of(store, identity) if time.time() - each.about.made_at < older_than_s]
        drop_old(store, identity, most_kept=sum(each.about.can_be_undone for each in recent))
