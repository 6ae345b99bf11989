"""A live box's writable folders: showing layers in them, and making layers of them. It runs in a fork of the keeper.

bwrap builds the view with the host's folder bound read-only where a `bind_cow` is to be. An overlay then takes that
mount's place, and each later snapshot or restore swaps it for another. So the namespaces, and with them the sandbox's
network and its published ports, last. Where no overlay can be mounted, a plain copy is bound there instead.
"""

from __future__ import annotations

import contextlib
import errno
import os
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from governor._files.trees import Tree
from governor._linux import calls
from governor._linux.namespaces import Namespaces
from governor._linux.overlay import InTheWay, Swapper
from governor._linux.user_ids import IdMap, callers_ids
from governor._policy.binds import moved
from governor._policy.quantities import format_size
from governor._store.capture import copy_out, cow_as_it_is, fill, has_written
from governor._store.layout import ROOT, Holder, Manifest, Volume, new_id, remove_folder
from governor._store.merged import shortened
from governor._text.names import printable
from governor.errors import SandboxNotAvailable, SandboxPolicyError

UNSETTLED = "unsettled"  # While a file of this name exists, the view may not match the manifest.


class Spot(NamedTuple):
    """Where one volume is."""

    # The keeper's path to the folder that holds it when it is no overlay. For an image, the files that Governor adds.
    plain: str
    point: str | None = None  # In the view. None where it can't be mounted over: a tmpfs, or anything under Landlock.
    mounts_below: tuple[str, ...] = ()  # The points of those that lie directly on it.
    rewritten: Mapping[str, str] = {}  # As for `fill`.
    needed_folders: tuple[str, ...] = ()  # For an image: those that are made if it lacks them.


class LiveFiles:
    """A symlink or a rename can put an image's binds elsewhere than at their points.

    `places` says where they are now, and `first_places` where they were at the opening.
    """

    def __init__(
        self,
        holder: Holder,
        spots: Mapping[str, Spot],
        namespaces: Namespaces,
        places: Mapping[str, str],
        first_places: Mapping[str, str],
    ) -> None:
        self._places, self._first_places = places, first_places
        self._holder, self._store, self._spots, self._namespaces = holder, holder.store, spots, namespaces
        self._manifest = holder.load()
        if self._manifest.image and os.geteuid() != 0:  # Only in there can the files of the image's users be read.
            calls.setns(namespaces["owner"])

    def set_up(self, keys: list[str]) -> dict[str, bool]:
        """At the opening. Says for each volume whether it is an overlay."""
        volumes = self._manifest.volumes
        if ROOT in keys:
            self._give_added_files_to_root()
        self._show({key: volumes[key] for key in keys if is_laid_over(key) or volumes[key].layers}, is_first=True)
        return {key: self._manifest.volumes[key].upper is not None for key in keys}

    def draft_to_read(self) -> str:
        """A draft of the `bind_cow` folders whose top layers are the ones that commands write to."""
        volumes = cow_as_it_is(self._holder, self._manifest)
        if any(volume.tree for volume in self._manifest.cow_volumes().values()):
            self._save()
        return self._draft_of(replace(self._manifest, id=new_id(), volumes=volumes)).path

    def snapshot(self, name: str | None, is_idle: bool, is_draft: bool, is_only_cow: bool = False) -> str:
        """Gives its folder. `is_idle` says that no process can have a file open, so that overlays can be swapped."""
        holder, manifest, store = self._holder, self._manifest, self._store
        if name:
            store.check_name_is_free(name)
        stored, sealed = {}, {}
        try:
            for key, volume in (manifest.cow_volumes() if is_only_cow else manifest.volumes).items():
                if not volume.upper:
                    layers = copy_out(holder, key, volume, self._spots[key].plain, has_base=key.startswith("/"))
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
                self._show(sealed, is_same=True)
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
        snapshot, volumes = source.load(), self._manifest.volumes
        check_image_fits(snapshot, self._manifest)
        self._holder.use(snapshot.uses(), of=source)
        restored = {key: each for key, each in snapshot.volumes.items() if key in volumes}
        for key, each in restored.items():
            each.skipped = volumes[key].skipped
        self._manifest.start_from(snapshot)
        self._show(restored)

    def discard(self, fresh: Mapping[str, Volume]) -> None:
        """The folders start afresh, as at an opening. `fresh` has each with its new base."""
        self._manifest.start_from(None)
        self._show(dict(fresh))

    def _draft_of(self, snapshot: Manifest) -> Holder:
        draft = Holder(self._store, f"{self._holder.path}/draft-{snapshot.id}")
        draft.make()
        draft.use(snapshot.uses(), of=self._holder)
        draft.save(snapshot)
        return draft

    def _show(self, volumes: dict[str, Volume], is_first: bool = False, is_same: bool = False) -> None:
        """Have commands see these volumes' layers. Until the manifest is saved, a failure changes nothing.

        With `is_same`, the layers hold the same files that commands see now, and only an overlay will do.
        """
        holder, spots, before = self._holder, self._spots, dict(self._manifest.volumes)
        old_work = [name for key in volumes if (name := before[key].upper)]
        wanted = [key for key, volume in volumes.items() if self._may_be_overlay(key, volume)]
        needs_mounts = any(spots[key].point and (key in wanted or is_first or before[key].upper) for key in volumes)
        swapper = Swapper(self._namespaces, holder.path) if needs_mounts else None
        new_mounts = {}
        for key in wanted if swapper else ():
            assert swapper
            try:
                new_mounts[key] = self._mount(swapper, key, volumes[key])
            except OSError as error:
                if is_same or error.errno in (errno.ENOSPC, errno.EDQUOT):
                    raise
                if key == ROOT:
                    raise SandboxNotAvailable(
                        f"An image needs an overlay, and none could be mounted in {printable(self._store.path)} "
                        f"({error.strerror}). That takes Linux 5.11, or 5.19 where root binds another user's folder. "
                        "Set GOVERNOR_STORE_DIR to a folder on a local disk, which is no overlay itself."
                    ) from None
        with open(f"{holder.path}/{UNSETTLED}", "wb") if volumes else contextlib.nullcontext():
            self._manifest.volumes |= volumes
            try:
                holder.save(self._manifest)
            except OSError:
                os.unlink(f"{holder.path}/{UNSETTLED}")
                raise
        for key in volumes.keys() - new_mounts.keys():
            os.makedirs(plain := spots[key].plain, exist_ok=True)
            self._fill(key, volumes[key], should_clear=not is_first)
            volumes[key].tree = plain  # Only now, or a rescue would take a half-made copy for deleted files.
            holder.save(self._manifest)
            if swapper and spots[key].point and (before[key].upper or (is_first and key.startswith("/"))):
                new_mounts[key] = swapper.bind(plain)
        if swapper:
            try:
                self._swap(swapper, new_mounts, is_first, is_same)
            except InTheWay as found:
                source = "snapshot" if any(volume.layers for volume in volumes.values()) else "image"
                raise SandboxPolicyError(
                    f"A bind or a hidden path needs a {found.needed} at {printable(found.point)}, but the {source} "
                    f"has a {found.found} at {printable(found.path)}. Change the policy's binds, `bind_at` or `hide`."
                ) from None
        if volumes:
            os.unlink(f"{holder.path}/{UNSETTLED}")
        for layer in old_work:
            remove_folder(f"{holder.path}/work-{layer}")
        holder.use_only(self._manifest.uses())

    def _fill(self, key: str, volume: Volume, should_clear: bool) -> None:
        spot = self._spots[key]
        try:
            fill(self._holder, key, volume, spot.plain, should_clear, dict(spot.rewritten))
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            if key.startswith("tmpfs "):
                disk = os.statvfs(spot.plain)
                raise SandboxPolicyError(
                    f"The snapshot's files don't fit in {printable(key.removeprefix('tmpfs '))}. They take "
                    f"{format_size(self._store.size_of(volume.layers))}, and this sandbox has room for "
                    f"{format_size(disk.f_blocks * disk.f_frsize)} there. Raise tmp_bytes, which by default is half of "
                    "memory_bytes."
                ) from None
            raise SandboxNotAvailable(
                f"The sandbox's files don't fit on the disk of {printable(spot.plain)}. "
                "Run `governor prune`, or make room there."
            ) from None

    def _swap(self, swapper: Swapper, new_mounts: dict[str, int], is_first: bool, is_same: bool) -> None:
        """`is_same` says that the files stay as they are. Otherwise the binds go back to where they began."""
        spots, places = self._spots, self._places
        others = {
            moved(spots[key].point or "", places): (fd, self._moves_in(spots[key], is_same))
            for key, fd in new_mounts.items()
            if key != ROOT
        }
        swapper.swap(others)
        if ROOT in new_mounts and is_first:
            swapper.put_first_root(new_mounts[ROOT], spots[ROOT].mounts_below, spots[ROOT].needed_folders)
        elif ROOT in new_mounts:
            goals = places if is_same else self._first_places
            moves = {places.get(point, point): goals.get(point, point) for point in spots[ROOT].mounts_below}
            swapper.swap_root(new_mounts[ROOT], moves)

    def _moves_in(self, spot: Spot, is_same: bool) -> dict[str, str]:
        """Where each mount on that volume is now, and where it is to be."""
        assert spot.point
        goals = self._places if is_same else {spot.point: moved(spot.point, self._places)}
        return {moved(point, self._places): moved(point, goals) for point in spot.mounts_below}

    def _may_be_overlay(self, key: str, volume: Volume) -> bool:
        layers = volume.layers if key == ROOT else volume.base + volume.layers
        if not self._spots[key].point or any(self._store.about(layer).deleted for layer in layers):
            return False
        return bool(layers) or key == ROOT

    def _mount(self, swapper: Swapper, key: str, volume: Volume) -> int:
        store, upper = self._store, self._holder.new_layer()
        lowers = list(map(store.files_of, reversed(volume.layers)))
        lowers += self._image_folders(swapper, volume) if key == ROOT else map(store.files_of, reversed(volume.base))
        os.mkdir(work := f"{self._holder.path}/work-{upper}")
        with Tree(work) as trial:  # Without extended attributes an overlay mounts, and then fails in use.
            trial.make_opaque("")
        # The overlay's root has the owner, the mode and the attributes of the upper folder.
        with Tree(lowers[0], may_unlock=False) as top, Tree(store.files_of(upper)) as tree:
            if entry := top.entry(""):
                tree.set_folder("", entry, with_attributes=top.attributes(""))
        fd = swapper.overlay(lowers, store.files_of(upper), work, allows_setuid=key == ROOT)
        volume.upper = upper
        return fd

    def _image_folders(self, swapper: Swapper, volume: Volume) -> list[str]:
        """The files that Governor adds to an image lie between its own layers and those of a snapshot."""
        assert self._manifest.image and self._manifest.root_ids
        ids, (uid, gid) = IdMap(*self._manifest.image["ids"]), self._manifest.root_ids
        if (uid, gid) != (ids.uid, ids.gid):
            os.makedirs(layers := f"{self._holder.path}/shifted", exist_ok=True)
            swapper.bind_with_ids(f"{self._store.path}/layers", layers, ids._replace(uid=uid, gid=gid))
        else:
            layers = f"{self._store.path}/layers"
        return [self._spots[ROOT].plain, *(f"{layers}/{layer}/files" for layer in reversed(volume.base))]

    def _give_added_files_to_root(self) -> None:
        """They are made with the caller's ids, which the image's root may have traded for those of the image's user."""
        user_ids = user_ids_of(self._manifest)
        ids = callers_ids()
        if not (user_ids and ids.others):
            return
        uid, gid = ids.on_host(*user_ids)
        for folder, _, names in os.walk(self._spots[ROOT].plain):
            for name in (".", *names):
                os.chown(f"{folder}/{name}", uid, gid if user_ids[1] else -1)

    def _save(self) -> None:
        self._holder.save(self._manifest)
        self._holder.use_only(self._manifest.uses())


def is_laid_over(key: str) -> bool:
    """Whether that volume has files below its layers: a base, or an image."""
    return key.startswith("/") or key == ROOT


def user_ids_of(manifest: Manifest) -> list[int] | None:
    return (manifest.image or {}).get("user_ids")


def check_image_fits(snapshot: Manifest, box: Manifest) -> None:
    if snapshot.image and box.image and snapshot.image["id"] != box.image["id"]:
        raise SandboxPolicyError(
            f"The snapshot is of another version of {box.image['name']}. Open a new sandbox from the snapshot instead."
        )
    if snapshot.image and user_ids_of(snapshot) != user_ids_of(box):
        raise SandboxPolicyError(
            "The image's user has other ids on the host in the snapshot than in this sandbox, as when only one of the "
            "two has a writable bind. Open a new sandbox from the snapshot instead."
        )
    if snapshot.image and snapshot.root_ids != box.root_ids:
        raise SandboxPolicyError(
            "In the snapshot, the image's root is another user of the host. "
            "Give the policy a first writable bind with the same owner as the snapshot's sandbox had."
        )
