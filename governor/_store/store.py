"""The store as a whole: its version, its parts, its locks, and the sealing and dropping of its layers."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import struct
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict

from governor._files.trees import Tree, sync
from governor._policy.quantities import format_size
from governor._store import samples
from governor._store.disk import new_id, remove_folder, write_whole
from governor._store.holder import About, Holder
from governor._store.manifest import Manifest
from governor._text.names import printable, quoted
from governor.errors import SandboxNotAvailable, SandboxPolicyError

VERSION = 2
_READABLE_VERSIONS = ("1", "2")
_HOLDER_PARTS = ("boxes", "snapshots", "images", "bases", "applies")
_PARTS = ("layers", *_HOLDER_PARTS, "builds", "trash")
# The lesser of these two must stay free on the store's disk.
_FREE_BYTES = 1 << 30
_FREE_SHARE = 0.05
_F_OFD_SETLK = 37
_F_OFD_SETLKW = 38


class Store:
    """Raises if it is of a later version, another user's, or an incomplete copy."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._is_current = False
        try:
            with open(f"{path}/version") as file:
                version = file.read().strip()
                owner = os.fstat(file.fileno()).st_uid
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
        draft = f"{self.path}/trash/{new_id()}"
        write_whole(draft, f"{VERSION}\n".encode())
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
        size_bytes = disk.f_blocks * disk.f_frsize
        free_bytes = disk.f_bavail * disk.f_frsize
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
        """Each live box has a layer that is not sealed yet. Those have no size, and their tokens are not opened."""
        return sum(self.about(layer).size_bytes for layer in layers if self._is_sealed(layer))

    def _is_sealed(self, layer: str) -> bool:
        try:
            return os.stat(self.token_of(layer)).st_size > 0
        except FileNotFoundError:
            return False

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

    def release(self, *layers: str) -> None:
        """A holder has let go of these. One that is not sealed was its alone, so no other holder is asked about it."""
        sealed = set(filter(self._is_sealed, layers))
        for layer in set(layers) - sealed:
            self._drop_if_unlinked(layer)
        self.drop_if_unused(*sealed)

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
        trashed = f"{self.path}/trash/{new_id()}"
        os.rename(path, trashed)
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
        taken = next((manifest for _, manifest in self.snapshots() if manifest.name == name), None)
        if taken:
            raise SandboxPolicyError(
                f"The snapshot {taken.id} has the name {quoted(name)} already. Remove that one, or choose another name."
            )
