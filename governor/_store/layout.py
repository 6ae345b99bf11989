"""The store on disk. docs/snapshots.md has the format.

A **layer** is a tree in the overlay's format, and never changes once it is sealed. A **holder** is the folder of a
snapshot or of a live box. It has a manifest, and a hard link to the token of each layer that it uses. So the kernel
counts a layer's users, and a crash at any moment leaves nothing worse than a layer that nobody uses.

In a copy of the store, those links may have become separate files. So a layer whose token has no other link is garbage
only if no holder has a file of that name either.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import struct
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from governor._files.trees import ABSENT, Tree, sync
from governor._linux import calls
from governor._policy.quantities import format_size
from governor._store import samples
from governor._store.all_ids import lacks_some_ids, with_all_ids
from governor._text.names import printable, quoted
from governor.errors import SandboxNotAvailable, SandboxPolicyError

VERSION = 2
_READABLE_VERSIONS = ("1", "2")
_HOLDER_PARTS = ("boxes", "snapshots", "images", "bases", "applies")
_PARTS = ("layers", *_HOLDER_PARTS, "builds", "trash")
ROOT = "root"  # The key of an image's volume.
_FREE_BYTES, _FREE_SHARE = 1 << 30, 0.05  # The lesser of these must stay free.
_F_OFD_SETLK, _F_OFD_SETLKW = 37, 38


@dataclass
class Volume:
    """One writable folder. Its key in a manifest is the host's path for a `bind_cow`, and a word for a private one."""

    layers: list[str] = field(default_factory=list)  # The lowest comes first.
    base: list[str] = field(default_factory=list)  # The layers of the host's folder or of an image, below the others.
    skipped: list[str] = field(default_factory=list)  # What is hidden in it, or covered by another mount.
    worktree: str | None = None  # If it is a git folder: where in it the HEAD and the index of the checkout are.
    identity: str | None = None  # That of the host's folder, which tells it from another at the same path.
    repository: str | None = None  # If it is a linked worktree: the key of its git folder's volume,
    own_git_folder: str | None = None  # and where in that its HEAD and its index are.
    # A snapshot of format 1 has an `origin` and no base. `_changes/migration.py` turns that into the other two.
    origin: str | None = None
    doubtful: list[str] = field(default_factory=list)  # These paths conflict, whatever they hold.
    spared: list[str] = field(default_factory=list)  # These differ from the base, but not by the sandbox's doing.
    # The rest is for a live box. The folder is either an overlay with `upper` on top, or a plain copy in `tree`.
    upper: str | None = None
    tree: str | None = None
    last_copy: str | None = None  # The layer that was last copied from it, with which the next can share files.

    def uses(self) -> list[str]:
        return [layer for layer in (*self.base, *self.layers, self.origin, self.upper, self.last_copy) if layer]

    def stored(self, layers: list[str]) -> Volume:
        return replace(self, layers=layers, upper=None, tree=None, last_copy=None)


@dataclass
class Manifest:
    id: str
    agent: str
    created_at: float
    bind_cow: list[str]
    bind_at: dict[str, str]
    hide: list[str]
    keeps_changes: bool = True
    name: str | None = None
    size_bytes: int = 0
    volumes: dict[str, Volume] = field(default_factory=dict)
    image: dict[str, Any] | None = None  # The fields of an `Image`.
    root_ids: list[int] | None = None  # With an image: the uid and the gid on the host of its root.
    bind_rw: list[str] = field(default_factory=list)  # With an image: where its users may have left files.
    # Where the `bind_cow` files come from. Each sandbox that changed them is a **line**, which counts the times that
    # they were saved. A state was made from another if it is at least as far along each of that one's lines.
    lineage: dict[str, int] = field(default_factory=dict)
    line: str | None = None  # For a live box: its own, once it has one.
    saved_layers: list[str] = field(default_factory=list)  # For a live box: those that `lineage` describes.

    def note_saving(self, volumes: Mapping[str, Volume]) -> None:
        """Advance the lineage, unless the files are as they were last saved."""
        layers = cow_layers(volumes)
        if layers != self.saved_layers:
            self.line = self.line or new_id()
            self.lineage = self.lineage | {self.line: self.lineage.get(self.line, 0) + 1}
            self.saved_layers = layers

    def start_from(self, snapshot: Manifest | None) -> None:
        self.lineage = snapshot.lineage if snapshot else {}
        self.line = None
        self.saved_layers = cow_layers(snapshot.volumes) if snapshot else []

    def lacks_a_base(self) -> bool:
        return any(volume.origin for volume in self.volumes.values())

    def cow_volumes(self) -> dict[str, Volume]:
        return {key: volume for key, volume in self.volumes.items() if key.startswith("/")}

    def uses(self) -> set[str]:
        return {layer for volume in self.volumes.values() for layer in volume.uses()}


def cow_layers(volumes: Mapping[str, Volume]) -> list[str]:
    return [layer for key in sorted(volumes) if key.startswith("/") for layer in volumes[key].layers]


@dataclass
class About:
    """What a layer's token holds once the layer is sealed."""

    size_bytes: int = 0
    entries: int = 0
    deleted: list[str] = field(default_factory=list)  # Paths that have no whiteout. No overlay can mount such a layer.


class Store:
    """Raises if it is of a later version, another user's, or an incomplete copy."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._is_current = False
        try:
            with open(f"{path}/version") as file:
                version, owner = file.read().strip(), os.fstat(file.fileno()).st_uid
        except FileNotFoundError:
            return
        except OSError as error:
            raise self._unusable(error) from None
        if owner != os.geteuid():
            raise SandboxNotAvailable(
                f"The store {printable(path)} is another user's. Set GOVERNOR_STORE_DIR to your own."
            )
        self._is_current = version == str(VERSION)
        if version not in _READABLE_VERSIONS:
            raise SandboxNotAvailable(
                f"The store {printable(path)} has version {quoted(version)}, and this Governor reads {VERSION}. "
                "Upgrade Governor, or set GOVERNOR_STORE_DIR to another folder."
            )
        samples.check(path)

    def create(self) -> None:
        """Call it before writing to the store. One of an earlier version is brought up to this one."""
        try:
            if not os.path.exists(f"{self.path}/version"):
                self._lay_out()
            elif not self._is_current:
                self._upgrade()
        except OSError as error:
            raise self._unusable(error) from None
        self._is_current = True
        samples.add_attribute(self.path, draft=f"{self.path}/trash/{new_id()}")

    def _unusable(self, error: OSError) -> SandboxNotAvailable:
        return SandboxNotAvailable(
            f"The store {printable(self.path)} can't be used ({error.strerror}). "
            "Set GOVERNOR_STORE_DIR to a folder that you can write to."
        )

    def _lay_out(self) -> None:
        os.makedirs(os.path.dirname(self.path), 0o700, exist_ok=True)
        if os.path.isdir(self.path) and any(
            name not in (*_PARTS, *samples.NAMES, "version", "lost+found") for name in os.listdir(self.path)
        ):
            raise SandboxNotAvailable(
                f"{printable(self.path)} holds other files, so it can't be the store. "
                "Set GOVERNOR_STORE_DIR to a new or empty folder."
            )
        for part in ("", *_PARTS):
            os.makedirs(f"{self.path}/{part}", 0o700, exist_ok=True)
        write_whole(draft := f"{self.path}/trash/{new_id()}", f"{VERSION}\n".encode())
        with contextlib.suppress(FileExistsError):  # Another caller may hold a lock on the file, so it is not replaced.
            os.link(draft, f"{self.path}/version")
        with contextlib.suppress(FileNotFoundError):  # A prune may have emptied the trash by now.
            os.unlink(draft)

    def _upgrade(self) -> None:
        for part in _PARTS:
            os.makedirs(f"{self.path}/{part}", 0o700, exist_ok=True)
        with open(f"{self.path}/version", "r+") as file:  # Callers hold locks on the file, so it is not replaced.
            file.write(f"{VERSION}\n")

    def check_room(self, most_bytes: int) -> None:
        disk = os.statvfs(self.path)
        size_bytes, free_bytes = disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize
        if free_bytes < min(_FREE_BYTES, _FREE_SHARE * size_bytes):
            raise self.full(f"has only {format_size(free_bytes)} free", "make room on that disk")
        if size_bytes - free_bytes > most_bytes and self.size_of(self.listed("layers")) > most_bytes:
            raise self.full(f"holds over {format_size(most_bytes)}", "raise GOVERNOR_STORE_BYTES")

    def full(self, problem: str, fix: str) -> SandboxNotAvailable:
        """The error names the snapshots that hold the most. Each counts its share of a shared layer."""
        manifests = [manifest for _, manifest in self.snapshots()]
        users = Counter(layer for manifest in manifests for layer in manifest.uses())
        shares = {layer: self.about(layer).size_bytes // count for layer, count in users.items()}
        held = Counter({each.name or each.id: sum(shares[layer] for layer in each.uses()) for each in manifests})
        largest = ", ".join(
            f"{printable(name)} ({format_size(size_bytes)})" for name, size_bytes in held.most_common(3)
        )
        holding = f" The snapshots that hold the most are {largest}." if largest else ""
        return SandboxNotAvailable(
            f"The store of snapshots and images, {printable(self.path)}, {problem}.{holding} "
            f"Run `governor prune --older-than 7d`, remove some snapshots or images, or {fix}."
        )

    def listed(self, part: str) -> list[str]:
        """Nothing, for a folder that was never made a store."""
        is_there = os.path.exists(f"{self.path}/version") and os.path.exists(f"{self.path}/{part}")
        return os.listdir(f"{self.path}/{part}") if is_there else []

    def holder(self, part: str, holder_id: str) -> Holder:
        return Holder(self, f"{self.path}/{part}/{holder_id}")

    def holders(self, part: str) -> list[Holder]:
        return [self.holder(part, name) for name in self.listed(part)]

    def snapshots(self) -> list[tuple[Holder, Manifest]]:
        """The oldest comes first. Those that are damaged are left out."""
        found = []
        for holder in self.holders("snapshots"):
            with contextlib.suppress(SandboxNotAvailable):
                manifest = holder.load_if_there()
                if manifest:
                    found.append((holder, manifest))
        return sorted(found, key=lambda pair: pair[1].created_at)

    def manifests(self) -> Iterator[Manifest]:
        """Those of the live boxes and of the snapshots."""
        for holder in (*self.holders("boxes"), *self.holders("snapshots")):
            with contextlib.suppress(SandboxNotAvailable):
                manifest = holder.load_if_there()
                if manifest:
                    yield manifest

    def damage(self) -> list[str]:
        """A message for each snapshot and each image that can't be read."""
        messages = []
        for holder in (*self.holders("snapshots"), *self.holders("images")):
            try:
                holder.load_if_there()
                holder.read("image")
            except SandboxNotAvailable as error:
                messages.append(str(error))
        return messages

    def files_of(self, layer: str) -> str:
        return f"{self.path}/layers/{layer}/files"

    def token_of(self, layer: str) -> str:
        return f"{self.path}/layers/{layer}/token"

    def about(self, layer: str) -> About:
        with contextlib.suppress(FileNotFoundError, ValueError), open(self.token_of(layer), "rb") as token:
            return About(**json.load(token))
        return About()

    def size_of(self, layers: Iterable[str]) -> int:
        return sum(self.about(layer).size_bytes for layer in layers)

    def seal(self, layer: str, deleted: Iterable[str] = ()) -> None:
        """Measure it, and see that it is on disk."""
        about = About(deleted=list(deleted))
        with Tree(self.files_of(layer)) as tree:
            entries = dict(tree.walk())
            if any(entry.is_whiteout for entry in entries.values()):
                samples.add_device(self.path)
            about.entries = len(entries)
            about.size_bytes = sum(min(entry.size, entry.allocated) for entry in entries.values() if entry.is_file)
            with open(self.token_of(layer), "r+") as token:
                json.dump(asdict(about), token)
                token.truncate()
            tree.sync(entries)
            sync(f"/proc/self/fd/{tree.folder('')}")
        sync(self.token_of(layer))

    def drop_if_unused(self, *layers: str) -> None:
        tokens = {}
        for layer in layers:
            with contextlib.suppress(FileNotFoundError):
                tokens[layer] = os.stat(self.token_of(layer))
        unlinked = {layer for layer, token in tokens.items() if token.st_nlink == 1}
        if not unlinked:
            return
        # Boxes come first, since one may become a snapshot meanwhile. Only a box can use a layer that isn't sealed.
        is_any_sealed = any(tokens[layer].st_size for layer in unlinked)
        for part in _HOLDER_PARTS if is_any_sealed else ("boxes",):
            for holder in self.holders(part):
                unlinked.difference_update(holder.used_layers())
        for layer in unlinked:
            self._drop_if_unlinked(layer)

    def _drop_if_unlinked(self, layer: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            with open(self.token_of(layer), "rb") as token:
                fcntl.flock(token, fcntl.LOCK_EX)  # See `Holder.take`.
                if os.fstat(token.fileno()).st_nlink != 1:
                    return
                trashed = self.to_trash(f"{self.path}/layers/{layer}")
            remove_folder(trashed)

    def to_trash(self, path: str) -> str:
        """It is gone at one stroke, however long deleting it then takes."""
        os.rename(path, trashed := f"{self.path}/trash/{new_id()}")
        return trashed

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        fd = os.open(f"{self.path}/snapshots", os.O_RDONLY)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            yield
        finally:
            os.close(fd)

    @contextlib.contextmanager
    def turn_for(self, work: str, is_shared: bool = False, waits: bool = True) -> Iterator[None]:
        """Of all threads and processes, one at a time does that work. Each has a byte of one file to lock."""
        with open(f"{self.path}/version", "r+b") as file:
            lock = struct.pack(
                "hhqqi4x", fcntl.F_RDLCK if is_shared else fcntl.F_WRLCK, 0, zlib.crc32(os.fsencode(work)), 1, 0
            )
            fcntl.fcntl(file, _F_OFD_SETLKW if waits else _F_OFD_SETLK, lock)
            yield

    def check_name_is_free(self, name: str) -> None:
        if taken := next((manifest for _, manifest in self.snapshots() if manifest.name == name), None):
            raise SandboxPolicyError(
                f"The snapshot {taken.id} has the name {quoted(name)} already. Remove that one, or choose another name."
            )


class Holder:
    def __init__(self, store: Store, path: str) -> None:
        self.store = store
        self.path = path

    def make(self) -> None:
        os.makedirs(f"{self.path}/uses", 0o700, exist_ok=True)

    def load(self) -> Manifest:
        if manifest := self.load_if_there():
            return manifest
        raise SandboxPolicyError(
            f"The snapshot {os.path.basename(self.path)} has been removed. `governor snapshots` lists the others."
        )

    def load_if_there(self) -> Manifest | None:
        fields = self.read("manifest")
        if fields is None:
            return None
        try:
            volumes = {key: Volume(**each) for key, each in fields["volumes"].items()}
            return Manifest(**fields | {"volumes": volumes})
        except (AttributeError, KeyError, TypeError):
            raise self._damaged("manifest") from None

    def save(self, manifest: Manifest, is_durable: bool = False) -> None:
        self.write("manifest", asdict(manifest), is_durable)

    def read(self, name: str) -> Any:
        try:
            with open(f"{self.path}/{name}.json", "rb") as file:
                value = json.load(file)
        except ABSENT:
            return None
        except ValueError:
            raise self._damaged(name) from None
        if not isinstance(value, dict):
            raise self._damaged(name)
        return value

    def _damaged(self, name: str) -> SandboxNotAvailable:
        return SandboxNotAvailable(
            f"{printable(self.path)}/{name}.json is damaged. Put it back from a backup, or else delete the folder that "
            "holds it and run `governor prune`."
        )

    def write(self, name: str, value: object, is_durable: bool = False) -> None:
        write_whole(f"{self.path}/{name}.json", json.dumps(value).encode(), is_durable=is_durable)

    def make_locked(self) -> int:
        """For a folder in `boxes`. It counts as alive until the descriptor is closed."""
        while True:  # A rescue may take the new folder for a dead box's before we have locked it.
            try:
                self.make()
                fd = os.open(self.path, os.O_RDONLY)
            except FileNotFoundError:
                continue
            fcntl.flock(fd, fcntl.LOCK_EX)
            if os.path.exists(f"{self.path}/uses") and os.path.samestat(os.fstat(fd), os.stat(self.path)):
                return fd
            os.close(fd)

    def new_layer(self) -> str:
        layer = new_id()
        os.makedirs(f"{self.path}/{layer}/files", 0o700)
        self.add_layer(layer)
        return layer

    def add_layer(self, layer: str, about: About | None = None) -> None:
        """Move the layer of that name from our own folder into the store. With `about`, it is sealed as it goes."""
        with open(os.open(f"{self.path}/uses/{layer}", os.O_CREAT | os.O_WRONLY, 0o600), "w") as token:
            os.link(f"{self.path}/uses/{layer}", f"{self.path}/{layer}/token")
            if about:
                self._note_whiteouts(f"{self.path}/{layer}/files")
                json.dump(asdict(about), token)
                token.flush()
                calls.sync_file_system(token.fileno())
        os.rename(f"{self.path}/{layer}", f"{self.store.path}/layers/{layer}")

    def _note_whiteouts(self, folder: str) -> None:
        if not samples.has_device(self.store.path):
            with Tree(folder) as tree:
                if any(entry.is_whiteout for _, entry in tree.walk()):
                    samples.add_device(self.store.path)

    def used_layers(self) -> list[str]:
        try:
            return os.listdir(f"{self.path}/uses")
        except ABSENT:
            return []

    def take(self, layer: str) -> bool:
        """Use a layer that may have no other user. False if the store lacks it."""
        try:
            with open(path := self.store.token_of(layer), "rb") as token, contextlib.suppress(FileExistsError):
                fcntl.flock(token, fcntl.LOCK_SH)
                os.link(path, f"{self.path}/uses/{layer}")
        except FileNotFoundError:
            return False
        return True

    def use(self, layers: Iterable[str], of: Holder) -> None:
        """Raises if a layer is gone, as when the other holder has just let go of it."""
        for layer in layers:
            if not self.take(layer):
                of.load()
                raise SandboxNotAvailable(
                    f"{printable(of.path)} needs the layer {layer}, which the store lacks. "
                    "Put it back from a backup, or remove the snapshot."
                )

    def use_only(self, layers: set[str]) -> None:
        others = set(self.used_layers()) - layers
        for layer in others:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{self.path}/uses/{layer}")
        self.store.drop_if_unused(*others)

    def publish(self, manifest: Manifest) -> None:
        """Make it a snapshot, by one rename. Its layers must be sealed."""
        store = self.store
        manifest.size_bytes = store.size_of(manifest.uses())
        self.save(manifest, is_durable=True)
        sync(f"{self.path}/uses")
        with store.locked():
            if manifest.name:
                store.check_name_is_free(manifest.name)
            os.rename(self.path, f"{store.path}/snapshots/{manifest.id}")
        sync(f"{store.path}/snapshots")

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            trashed = Holder(self.store, self.store.to_trash(self.path))
            layers = trashed.used_layers()
            remove_folder(trashed.path)
            self.store.drop_if_unused(*layers)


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
