"""A box's part in the store: its image, its `bind_cow` folders, and the private folders that a snapshot holds as well.

The keeper holds the lock that shows the box to be alive. All work on files is done in forks, from what is on disk.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from governor import errors
from governor._changes import ending
from governor._changes.checkouts import identity_of
from governor._git.layout import is_git_folder
from governor._isolation.base import Isolation
from governor._keeper.box.copies import Copies, linked_worktrees
from governor._keeper.processes.peers import Peer
from governor._linux.aside import aside
from governor._linux.user_ids import become_root_of, callers_ids
from governor._linux.waiting import Steps
from governor._policy.binds import holds
from governor._protocol.messages import Progress
from governor._protocol.specs import BoxSpec, Furnishing, Image
from governor._store import homes
from governor._store.all_ids import lacks_some_ids
from governor._store.bases import BaseOrder, check_room, take_base
from governor._store.box_files import BoxFiles
from governor._store.holder import Holder
from governor._store.manifest import Manifest, check_image_fits
from governor._store.store import Store
from governor._store.volume import IMAGE_KEY, Volume, VolumeKind
from governor._store.volume_mounts import UNSETTLED, Spot
from governor._text.names import printable


class Volumes:
    """Making one takes a folder in the store, which `close` gives up. `stand_ins` are as for `with_stand_ins`."""

    def __init__(self, spec: BoxSpec, caller: Peer, stand_ins: dict[str, str]) -> None:
        assert spec.store
        self._caller = caller
        self._stand_ins = stand_ins
        self.notes: list[str] = []  # How the bases differ from their folders.
        self._spec = spec
        self._store = Store(spec.store)
        self._binds = list(dict.fromkeys(map(os.path.realpath, spec.policy.bind_cow)))
        around = next((bind for bind in self._binds if holds(bind, os.path.realpath(spec.store))), None)
        if around:
            raise errors.SandboxPolicyError(
                f"bind_cow: {printable(around)} holds the store, where its changes would go. "
                "Set GOVERNOR_STORE_DIR to a folder outside it."
            )
        self._store.create()
        check_room(self._store, spec.store_bytes)
        self._source = Holder(self._store, spec.snapshot) if spec.snapshot else None
        self._snapshot = self._source.load() if self._source else None
        self._holder = self._store.holder("boxes", spec.id)
        self._lock_fd = self._holder.make_locked()
        self._spots: dict[str, Spot] = {}
        self._isolation: Isolation | None = None
        self.before_work: Callable[[], None] = lambda: None  # It is called in each fork that works on the files.
        self.kinds: set[str] = set()  # `overlay` or `copy`, for the folders of `bind_cow`.

    @property
    def is_settled(self) -> bool:
        return not os.path.exists(f"{self._holder.path}/{UNSETTLED}")

    def has_overlay(self) -> bool:
        return any(volume.upper for volume in self._holder.load().volumes.values())

    def make_copies(self, copies: Copies) -> Steps[None]:
        if copies.owner:
            parent = ending.copies_folder(self._spec.id)
            os.mkdir(parent, 0o700)
            os.chown(parent, 0, copies.owner[1])
            os.chmod(parent, 0o710)
        spots = {}
        for folder, path in copies.paths.items():
            os.makedirs(path)
            os.chmod(os.path.dirname(path), 0o711)
            spots[folder] = Spot(VolumeKind.COW, path, rewritten=copies.rewritten[folder])
        yield from self._add(spots)

    def open(self, isolation: Isolation, scratch: str | None) -> Steps[None]:
        """Once the view has been built, and before its first command."""
        self._isolation = isolation
        spots = {}
        originals = {stand_in: folder for folder, stand_in in self._stand_ins.items()}
        for point, (source, below) in isolation.writable_mounts().items():
            if point == "/" and self._spec.image:
                spots[IMAGE_KEY] = self._image_spot(isolation, below)
            elif source is None:
                plain = f"/proc/self/fd/{isolation.tmpfs_fds[point]}"
                spots[f"tmpfs {point}"] = Spot(VolumeKind.TMPFS, plain, point, below)
            elif scratch and holds(scratch, source):
                spots[os.path.basename(source)] = Spot(VolumeKind.PRIVATE, source, point, below)
            else:
                plain = f"{self._holder.path}/copy-{len(spots)}"
                hidden = isolation.hidden_points().intersection(below)
                spots[originals.get(source, source)] = Spot(VolumeKind.COW, plain, point, below, hidden=hidden)
        if scratch and not isolation.namespaces:
            spots = {name: Spot(VolumeKind.PRIVATE, f"{scratch}/{name}") for name in ("home", "var-tmp", "work")}
        if not self._spec.is_lasting:
            stored = self._snapshot.volumes if self._snapshot else {}
            spots = {key: spot for key, spot in spots.items() if spot.kind.has_base or key in stored}
        yield from self._add(spots)

    def do(self, work: Callable[[BoxFiles], Any]) -> Steps[Any]:
        def work_on_files() -> Any:
            self.before_work()
            view = self._isolation
            where = (view.namespaces, view.places(), view.first_places) if view else ({}, {}, {})
            return work(BoxFiles(self._holder, self._spots, *where))

        return aside(work_on_files)

    def snapshot(self, name: str | None, is_idle: bool, is_draft: bool, is_only_cow: bool) -> Steps[str]:
        if not is_only_cow:  # A full store is no reason to keep work from landing.
            check_room(self._store, self._spec.store_bytes)
        return self.do(lambda files: files.snapshot(name, is_idle, is_draft, is_only_cow))

    def restore(self, folder: str) -> Steps[None]:
        return self.do(lambda files: files.restore(Holder(self._store, folder)))

    def discard(self) -> Steps[None]:
        """A folder that the host no longer has keeps the base that it had."""
        fresh = {}
        for key, volume in self._holder.load().cow_volumes().items():
            fresh[key] = replace(volume.stored([]), doubtful=[], spared=[])
            if identity_of(key) == volume.identity:
                yield from self._give_base(key, fresh[key], shows_progress=False)
        yield from self.do(lambda files: files.discard(fresh))

    def close(self) -> Steps[tuple[str | None, tuple[str, ...]]]:
        """Gives the id of the snapshot that holds the box's changes, if it had any, and sentences for the caller."""
        try:
            is_kept = yield from aside(self._finish)
            return self._spec.id if is_kept else None, ()
        except errors.EXPECTED as error:
            why = printable(str(error.strerror if isinstance(error, OSError) and error.strerror else error))
            return None, (
                f"Its changes could not be made a snapshot yet ({why.rstrip('.')}). They are safe in the store. "
                f"Once that is mended, `governor snapshots` lists them as {self._spec.id}.",
            )
        finally:
            os.close(self._lock_fd)

    def _finish(self) -> bool:
        if self._spec.image and lacks_some_ids():  # A fork can go in by itself, which saves starting a Python.
            become_root_of(callers_ids())
        return ending.finish(self._holder)

    def _image_spot(self, isolation: Isolation, below: tuple[str, ...]) -> Spot:
        ids = isolation.plan.ids
        folder = f"{self._holder.path}/added"
        assert ids and self._spec.image
        for path, content in isolation.added_files().items():
            os.makedirs(os.path.dirname(folder + path), exist_ok=True)
            with open(folder + path, "wb") as file:
                file.write(content)
        for parent, _, names in os.walk(folder):
            for path, mode in ((parent, 0o755), *((f"{parent}/{name}", 0o644) for name in names)):
                os.chown(path, ids.uid, ids.gid)
                os.chmod(path, mode)
        image = Image(**self._spec.image)
        needed = ["/tmp", image.workdir or "/", *image.volumes]
        if self._spec.policy.workdir:
            needed.append(isolation.plan.workdir)
        return Spot(VolumeKind.IMAGE, folder, "/", below, needed_folders=tuple(needed))

    def _take_image(self, manifest: Manifest) -> None:
        ids = self._isolation and self._isolation.plan.ids
        assert self._spec.image and ids
        manifest.image = self._spec.image
        manifest.root_ids = [ids.uid, ids.gid]
        bind_rw = (*self._spec.policy.bind_rw, *Furnishing.of(self._spec.furnishing).bind_rw)
        manifest.bind_rw = list(map(os.path.realpath, bind_rw))
        if self._spec.policy.home:
            manifest.bind_rw.append(homes.files_of(self._spec.policy.home))
        layers = self._spec.image["layers"]
        manifest.volumes[IMAGE_KEY].base = layers
        if not all(map(self._holder.take, layers)):
            raise errors.SandboxNotAvailable(f"The image {self._spec.image['name']} has just been removed. Try again.")
        if self._snapshot:
            check_image_fits(self._snapshot, manifest)

    def _add(self, spots: dict[str, Spot]) -> Steps[None]:
        """Take these volumes into the manifest, with the snapshot's layers if there is one, and show them."""
        holder = self._holder
        spec = self._spec
        policy = spec.policy
        bind_at = {os.path.realpath(host): inside for host, inside in policy.bind_at}
        manifest = holder.load_if_there() or Manifest(
            spec.id, spec.agent, time.time(), self._binds, bind_at, list(policy.hide)
        )
        stored = self._snapshot.volumes if self._snapshot else {}
        if not manifest.volumes:
            manifest.start_from(self._snapshot)
        for key, spot in spots.items():
            volume = replace(stored.get(key, Volume(spot.kind)))
            volume.skipped = sorted(os.path.relpath(point, spot.point) for point in spot.mounts_below)
            manifest.volumes[key] = volume
            if self._source:
                holder.use(volume.uses(), of=self._source)
            if volume.kind is VolumeKind.COW and not volume.base:
                yield from self._give_base(key, volume, shows_progress=True)
        if IMAGE_KEY in spots:
            self._take_image(manifest)
        manifest.keeps_changes = False  # Until the box is open, it has none of its own.
        holder.save(manifest)
        self._spots.update(spots)
        if any(spot.kind.has_base or manifest.volumes[key].layers for key, spot in spots.items()):
            are_overlays = yield from self.do(lambda files: files.set_up(list(spots)))
            for key, is_overlay in are_overlays.items():
                if spots[key].kind is VolumeKind.COW:
                    self.kinds.add("overlay" if is_overlay else "copy")
        if self._isolation and spec.keeps_changes:
            manifest = holder.load()
            manifest.keeps_changes = True
            holder.save(manifest)

    def _give_base(self, folder: str, volume: Volume, shows_progress: bool) -> Steps[None]:
        owner = self._isolation.plan.owner_as_shown() if self._isolation else None
        order = BaseOrder(folder, volume.skipped, self._spec.policy.hide, self._spec.base_bytes, owner)

        def on_progress(text: str) -> None:
            if shows_progress:  # The keeper sends nothing while a box opens, so its fork may use the connection.
                self._caller.tell(Progress(text))

        volume.identity = identity_of(folder)
        volume.worktree = "" if is_git_folder(folder) else None
        for bind, (common, own) in linked_worktrees(self._binds, self._snapshot).items():
            if folder == common:
                volume.worktree = os.path.relpath(own, common)
            elif folder == bind:
                volume.repository = common
                volume.own_git_folder = os.path.relpath(own, common)
        taking = aside(lambda: take_base(self._holder, order, on_progress), is_wanted=lambda: self._caller.is_there)
        volume.base, notes = yield from taking
        self.notes += notes
