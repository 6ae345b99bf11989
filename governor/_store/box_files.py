"""What a fork of the keeper does with a live box's writable folders: set up, snapshot, restore and discard."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from dataclasses import replace

from governor._linux import calls
from governor._linux.namespaces import Namespaces
from governor._linux.user_ids import callers_ids
from governor._store.capture import copy_out, cow_as_it_is, has_written
from governor._store.disk import new_id
from governor._store.holder import Holder
from governor._store.manifest import Manifest, check_image_fits
from governor._store.merged import shortened
from governor._store.volume import IMAGE_KEY, Volume, VolumeKind
from governor._store.volume_mounts import Spot, VolumeMounts


class BoxFiles:
    """The arguments are as for `VolumeMounts`."""

    def __init__(
        self,
        holder: Holder,
        spots: Mapping[str, Spot],
        namespaces: Namespaces,
        places: Mapping[str, str],
        first_places: Mapping[str, str],
    ) -> None:
        self._holder = holder
        self._store = holder.store
        self._spots = spots
        self._manifest = holder.load()
        self._mounts = VolumeMounts(holder, self._manifest, spots, namespaces, places, first_places)
        if self._manifest.image and os.geteuid() != 0:  # Only in there can the files of the image's users be read.
            calls.setns(namespaces["owner"])

    def set_up(self, keys: list[str]) -> dict[str, bool]:
        """At the opening. Says for each volume whether it is an overlay."""
        volumes = self._manifest.volumes
        if IMAGE_KEY in keys:
            self._give_added_files_to_root()
        with_files = {key: volumes[key] for key in keys if volumes[key].kind.has_base or volumes[key].layers}
        self._mounts.show(with_files, is_first=True)
        return {key: self._manifest.volumes[key].upper is not None for key in keys}

    def draft_to_read(self) -> str:
        """A draft of the `bind_cow` folders whose top layers are the ones that commands write to."""
        volumes = cow_as_it_is(self._holder, self._manifest)
        if any(volume.tree for volume in self._manifest.cow_volumes().values()):
            self._save()
        return self._draft_of(replace(self._manifest, id=new_id(), volumes=volumes)).path

    def snapshot(self, name: str | None, is_idle: bool, is_draft: bool, is_only_cow: bool = False) -> str:
        """Gives its folder. `is_idle` says that no process can have a file open, so that overlays can be swapped."""
        holder = self._holder
        manifest = self._manifest
        store = self._store
        if name:
            store.check_name_is_free(name)
        volumes = manifest.cow_volumes() if is_only_cow else manifest.volumes
        stored = {}
        sealed = {}
        try:
            for key, volume in volumes.items():
                if not volume.upper:
                    layers = copy_out(holder, key, volume, self._spots[key].plain, volume.kind is VolumeKind.COW)
                elif not has_written(holder, volume):
                    layers = volume.layers
                elif is_idle:
                    store.seal(volume.upper)
                    layers = shortened(holder, [*volume.layers, volume.upper])
                    sealed[key] = volume.stored(layers)
                else:
                    layers = volume.layers + copy_out(holder, key, volume, store.files_of(volume.upper), has_base=False)
                    layers = shortened(holder, layers)
                stored[key] = volume.stored(layers)
            manifest.note_saving(stored)
            snapshot = replace(manifest, id=new_id(), name=name, created_at=time.time(), volumes=stored)
            draft = self._draft_of(snapshot)
            try:
                self._mounts.show(sealed, is_same=True)
                if is_draft:
                    return draft.path
                draft.publish(snapshot)
            except BaseException:
                draft.remove()
                raise
        finally:
            holder.use_only(holder.load().uses())
        return store.holder("snapshots", snapshot.id).path

    def restore(self, source: Holder) -> None:
        """No process may be left. A volume that the snapshot lacks stays as it is."""
        snapshot = source.load()
        volumes = self._manifest.volumes
        check_image_fits(snapshot, self._manifest)
        self._holder.use(snapshot.uses(), of=source)
        restored = {key: each for key, each in snapshot.volumes.items() if key in volumes}
        for key, each in restored.items():
            each.skipped = volumes[key].skipped
        self._manifest.start_from(snapshot)
        self._mounts.show(restored)

    def discard(self, fresh: Mapping[str, Volume]) -> None:
        """The folders start afresh, as at an opening. `fresh` has each with its new base."""
        self._manifest.start_from(None)
        self._mounts.show(dict(fresh))

    def _draft_of(self, snapshot: Manifest) -> Holder:
        draft = Holder(self._store, f"{self._holder.path}/draft-{snapshot.id}")
        draft.make()
        draft.use(snapshot.uses(), of=self._holder)
        draft.save(snapshot)
        return draft

    def _give_added_files_to_root(self) -> None:
        """They are made with the caller's ids, which the image's root may have traded for those of the image's user."""
        user_ids = self._manifest.user_ids
        ids = callers_ids()
        if not (user_ids and ids.others):
            return
        uid, gid = ids.on_host(*user_ids)
        for folder, _, names in os.walk(self._spots[IMAGE_KEY].plain):
            for name in (".", *names):
                os.chown(f"{folder}/{name}", uid, gid if user_ids[1] else -1)

    def _save(self) -> None:
        self._holder.save(self._manifest)
        self._holder.use_only(self._manifest.uses())
