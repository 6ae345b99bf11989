"""A holder: the folder of a snapshot, a live box, an image or a base, which keeps the layers that it uses alive."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from governor._files.trees import ABSENT, sync
from governor._linux import writeback
from governor._store.disk import new_id, remove_folder, write_whole
from governor._store.manifest import Manifest
from governor._text.names import printable
from governor.errors import SandboxNotAvailable, SandboxPolicyError

if TYPE_CHECKING:
    from governor._store.store import Store


@dataclass
class About:
    """What a layer's token holds once the layer is sealed."""

    size_bytes: int = 0
    entries: int = 0
    deleted: list[str] = field(default_factory=list)  # Paths that have no whiteout. No overlay can mount such a layer.


class Holder:
    def __init__(self, store: Store, path: str) -> None:
        self.store = store
        self.path = path

    def make(self) -> None:
        os.makedirs(f"{self.path}/uses", 0o700, exist_ok=True)

    def load(self) -> Manifest:
        manifest = self.load_if_there()
        if manifest:
            return manifest
        raise SandboxPolicyError(
            f"The snapshot {os.path.basename(self.path)} has been removed. `governor snapshots` lists the others."
        )

    def load_if_there(self) -> Manifest | None:
        fields = self.read("manifest")
        if fields is None:
            return None
        try:
            return Manifest.from_json(fields)
        except (AttributeError, KeyError, TypeError, ValueError):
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
                json.dump(asdict(about), token)
                token.flush()
                writeback.sync_file_system(token.fileno())
        os.rename(f"{self.path}/{layer}", f"{self.store.path}/layers/{layer}")

    def used_layers(self) -> list[str]:
        try:
            return os.listdir(f"{self.path}/uses")
        except ABSENT:
            return []

    def take(self, layer: str) -> bool:
        """Use a layer that may have no other user. False if the store lacks it."""
        path = self.store.token_of(layer)
        try:
            with open(path, "rb") as token, contextlib.suppress(FileExistsError):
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
        self.store.release(*others)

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
            self.store.release(*layers)
