"""Showing a volume's layers to the commands of a live box. It runs in a fork of the keeper.

bwrap builds the view with the host's folder bound read-only where a `bind_cow` is to be. An overlay then takes that
mount's place, and each later snapshot or restore swaps it for another. So the namespaces, and with them the sandbox's
network and its published ports, last. Where no overlay can be mounted, a plain copy is bound there instead.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Mapping
from typing import NamedTuple

from governor._files.trees import Tree
from governor._linux.namespaces import Namespaces
from governor._linux.overlay import InTheWay, Swapper
from governor._linux.user_ids import IdMap
from governor._policy.binds import moved
from governor._policy.quantities import format_size
from governor._store.capture import fill
from governor._store.disk import remove_folder
from governor._store.holder import Holder
from governor._store.manifest import Manifest
from governor._store.volume import IMAGE_KEY, Volume, VolumeKind
from governor._text.names import printable
from governor.errors import SandboxNotAvailable, SandboxPolicyError

UNSETTLED = "unsettled"  # While a file of this name exists, the view may not match the manifest.


class Spot(NamedTuple):
    """Where one volume of a live box is."""

    kind: VolumeKind
    # The keeper's path to the folder that holds it when it is no overlay. For an image, the files that Governor adds.
    plain: str
    point: str | None = None  # Its path in the view. It has none in a box that has no mounts of its own.
    mounts_below: tuple[str, ...] = ()  # The points of those that lie directly on it.
    rewritten: Mapping[str, str] = {}  # As for `fill`.
    needed_folders: tuple[str, ...] = ()  # For an image: those that are made if it lacks them.
    hidden: frozenset[str] = frozenset()  # For a `bind_cow`: those of `mounts_below` that hide something.

    @property
    def can_be_mounted_over(self) -> bool:
        return self.point is not None and self.kind is not VolumeKind.TMPFS


class VolumeMounts:
    """It keeps the box's `manifest` in step with what commands see.

    A symlink or a rename can put an image's binds elsewhere than at their points. `places` says where they are now, and
    `first_places` where they were at the opening.
    """

    def __init__(
        self,
        holder: Holder,
        manifest: Manifest,
        spots: Mapping[str, Spot],
        namespaces: Namespaces,
        places: Mapping[str, str],
        first_places: Mapping[str, str],
    ) -> None:
        self._holder = holder
        self._store = holder.store
        self._manifest = manifest
        self._spots = spots
        self._namespaces = namespaces
        self._places = places
        self._first_places = first_places

    def show(self, volumes: dict[str, Volume], is_first: bool = False, is_same: bool = False) -> None:
        """Have commands see these volumes' layers. Until the manifest is saved, a failure changes nothing.

        With `is_same`, the layers hold the same files that commands see now, and only an overlay will do.
        """
        holder = self._holder
        old_uppers = {key: self._manifest.volumes[key].upper for key in volumes}
        overlays = {key: volume for key, volume in volumes.items() if self._may_be_overlay(key, volume)}
        mountable = [key for key in volumes if self._spots[key].can_be_mounted_over]
        swapper = None
        new_mounts = {}
        if any(key in overlays or is_first or old_uppers[key] for key in mountable):
            swapper = Swapper(self._namespaces, holder.path)
            new_mounts = self._mount_overlays(swapper, overlays, is_same)
        self._save_as_unsettled(volumes)
        for key in volumes.keys() - new_mounts.keys():
            volume = volumes[key]
            plain = self._spots[key].plain
            os.makedirs(plain, exist_ok=True)
            self._fill(key, volume, should_clear=not is_first)
            volume.tree = plain  # Only now, or a rescue would take a half-made copy for deleted files.
            holder.save(self._manifest)
            shows_another_folder = old_uppers[key] or (is_first and volume.kind is VolumeKind.COW)
            if swapper and key in mountable and shows_another_folder:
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
        for layer in filter(None, old_uppers.values()):
            remove_folder(f"{holder.path}/work-{layer}")
        holder.use_only(self._manifest.uses())

    def _mount_overlays(self, swapper: Swapper, volumes: dict[str, Volume], is_same: bool) -> dict[str, int]:
        """Give the descriptor of each new mount. A volume that has to be a plain copy after all is left out."""
        mounts = {}
        for key, volume in volumes.items():
            try:
                mounts[key] = self._mount(swapper, volume)
            except OSError as error:
                if is_same or error.errno in (errno.ENOSPC, errno.EDQUOT):
                    raise
                if volume.kind is VolumeKind.IMAGE:
                    raise SandboxNotAvailable(
                        f"An image needs an overlay, and none could be mounted in {printable(self._store.path)} "
                        f"({error.strerror}). That takes Linux 5.11, or 5.19 where root binds another user's folder. "
                        "Set GOVERNOR_STORE_DIR to a folder on a local disk, which is no overlay itself."
                    ) from None
        return mounts

    def _save_as_unsettled(self, volumes: dict[str, Volume]) -> None:
        marker = f"{self._holder.path}/{UNSETTLED}"
        if volumes:
            open(marker, "wb").close()
        self._manifest.volumes.update(volumes)
        try:
            self._holder.save(self._manifest)
        except OSError:
            if volumes:
                os.unlink(marker)
            raise

    def _fill(self, key: str, volume: Volume, should_clear: bool) -> None:
        spot = self._spots[key]
        try:
            fill(self._holder, key, volume, spot.plain, should_clear, dict(spot.rewritten))
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            if volume.kind is VolumeKind.TMPFS:
                assert spot.point
                disk = os.statvfs(spot.plain)
                raise SandboxPolicyError(
                    f"The snapshot's files don't fit in {printable(spot.point)}. They take "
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
        spots = self._spots
        places = self._places
        others = {
            moved(spots[key].point or "", places): (fd, self._moves_in(spots[key], is_same))
            for key, fd in new_mounts.items()
            if key != IMAGE_KEY
        }
        # Until the first swap, the covers sit on the host's own files.
        hidden = {point for key in new_mounts for point in spots[key].hidden} if is_first else set()
        swapper.swap(others, hidden)
        if IMAGE_KEY in new_mounts and is_first:
            swapper.put_first_root(
                new_mounts[IMAGE_KEY], spots[IMAGE_KEY].mounts_below, spots[IMAGE_KEY].needed_folders
            )
        elif IMAGE_KEY in new_mounts:
            goals = places if is_same else self._first_places
            moves = {places.get(point, point): goals.get(point, point) for point in spots[IMAGE_KEY].mounts_below}
            swapper.swap_root(new_mounts[IMAGE_KEY], moves)

    def _moves_in(self, spot: Spot, is_same: bool) -> dict[str, str]:
        """Where each mount on that volume is now, and where it is to be."""
        assert spot.point
        goals = self._places if is_same else {spot.point: moved(spot.point, self._places)}
        return {moved(point, self._places): moved(point, goals) for point in spot.mounts_below}

    def _may_be_overlay(self, key: str, volume: Volume) -> bool:
        is_image = volume.kind is VolumeKind.IMAGE
        layers = volume.layers if is_image else volume.base + volume.layers
        if not self._spots[key].can_be_mounted_over or any(self._store.about(layer).deleted for layer in layers):
            return False
        return bool(layers) or is_image

    def _mount(self, swapper: Swapper, volume: Volume) -> int:
        store = self._store
        is_image = volume.kind is VolumeKind.IMAGE
        upper = self._holder.new_layer()
        lowers = list(map(store.files_of, reversed(volume.layers)))
        lowers += self._image_folders(swapper, volume) if is_image else map(store.files_of, reversed(volume.base))
        work = f"{self._holder.path}/work-{upper}"
        os.mkdir(work)
        with Tree(work) as trial:  # Without extended attributes an overlay mounts, and then fails in use.
            trial.make_opaque("")
        # The overlay's root has the owner, the mode and the attributes of the upper folder.
        with Tree(lowers[0], may_unlock=False) as top, Tree(store.files_of(upper)) as tree:
            entry = top.entry("")
            if entry:
                tree.set_folder("", entry, with_attributes=top.attributes(""))
        fd = swapper.overlay(lowers, store.files_of(upper), work, allows_setuid=is_image)
        volume.upper = upper
        return fd

    def _image_folders(self, swapper: Swapper, volume: Volume) -> list[str]:
        """The files that Governor adds to an image lie between its own layers and those of a snapshot."""
        assert self._manifest.image and self._manifest.root_ids
        ids = IdMap(*self._manifest.image["ids"])
        uid, gid = self._manifest.root_ids
        if (uid, gid) != (ids.uid, ids.gid):
            layers = f"{self._holder.path}/shifted"
            os.makedirs(layers, exist_ok=True)
            swapper.bind_with_ids(f"{self._store.path}/layers", layers, ids._replace(uid=uid, gid=gid))
        else:
            layers = f"{self._store.path}/layers"
        return [self._spots[IMAGE_KEY].plain, *(f"{layers}/{layer}/files" for layer in reversed(volume.base))]
