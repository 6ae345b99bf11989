"""A sandbox's files as they were at one moment."""

from __future__ import annotations

import builtins
import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from governor._client.arguments import Path, checked_path
from governor._client.reviews import changes_in, holder_at, logged, removing_draft
from governor._client.steps import drive
from governor._client.stored_snapshot import StoredSnapshot
from governor._state.location import store_dir
from governor._text.names import quoted
from governor._text.warnings import warn_of
from governor.errors import SandboxNotAvailable, SandboxPolicyError
from governor.result import Change

if TYPE_CHECKING:
    from governor._store.holder import Holder
    from governor._store.manifest import Manifest
    from governor._store.store import Store


@dataclass(frozen=True)
class Snapshot:
    """It holds each `bind_cow` folder, and the sandbox's private folders. It lasts until it is removed.

    `size_bytes` counts all of its files, though other snapshots may share them.
    """

    id: str
    name: str | None = field(compare=False)
    size_bytes: int = field(compare=False)
    created_at: float = field(compare=False, repr=False)
    agent: str = field(compare=False, repr=False)
    bind_cow: tuple[str, ...] = field(compare=False, repr=False)
    _folder: str = field(compare=False, repr=False)

    @classmethod
    def get(cls, name_or_id: str) -> Snapshot:
        """An id may be cut to any start that no other has."""
        if not isinstance(name_or_id, str) or not name_or_id:
            raise SandboxPolicyError(f"A snapshot is named by its name or its id, not {quoted(name_or_id)}.")
        store = _store()
        if name_or_id.isalnum():
            holder = store.holder("snapshots", name_or_id)
            manifest = holder.load_if_there()
            if manifest:
                return cls._of(holder, manifest)
        known = cls.list()
        found = [one for one in known if one.name == name_or_id]
        if not found:
            found = [one for one in known if one.id.startswith(name_or_id)]
        if len(found) == 1:
            return found[0]
        problem = "Several snapshots' ids start with" if found else "No snapshot has the name or the id"
        raise SandboxPolicyError(f"{problem} {quoted(name_or_id)}. `governor snapshots` lists them.")

    @classmethod
    def list(cls) -> builtins.list[Snapshot]:
        """All of this user's, the oldest first. The changes of a sandbox that crashed are among them."""
        store = _store()
        from governor._changes.ending import rescue_all

        for error in rescue_all(store):
            warn_of({str(error): f"The changes of a sandbox that has ended can't be made a snapshot yet: {error}"})
        warn_of({message: message for message in store.damage()})
        return [cls._of(holder, manifest) for holder, manifest in store.snapshots()]

    def changes(self) -> builtins.list[Change]:
        """How its `bind_cow` folders differ from their base, or from what has been applied of them."""
        return drive(stored_snapshot(self).review().changes())

    def diff(self, bind: Path | None = None, *, ignored: bool = False) -> bytes:
        """Those changes as a patch for `git apply`. With several folders in `bind_cow`, name one."""
        return drive(stored_snapshot(self).review().diff(bind, ignored))

    def apply(
        self, paths: Iterable[Path] | None = None, *, force: bool = False, ignored: bool = False
    ) -> builtins.list[Change]:
        """Merge the changes into the host's files, or raise ApplyConflict and write none. The snapshot stays."""
        return drive(stored_snapshot(self).review().apply(paths, force, ignored))

    def branch(self, name: str | None = None) -> str:
        """Make the work a new branch of the host's repository, and give its name. Nothing else there changes."""
        return drive(stored_snapshot(self).review().branch(name))

    def remove(self) -> None:
        """No other snapshot, and no sandbox that was opened from it, is harmed."""
        stored_snapshot(self).remove()

    @classmethod
    def _of(cls, holder: Holder, manifest: Manifest) -> Snapshot:
        figures = (manifest.id, manifest.name, manifest.size_bytes, manifest.created_at, manifest.agent)
        return cls(*figures, tuple(manifest.bind_cow), holder.path)


def undo(folder: Path = ".") -> list[Change]:
    """Reverse the last `apply` in that folder, and give the changes that this made. Later work is kept."""
    path = os.fsdecode(checked_path("folder", folder))
    store = _store()
    from governor._changes.undoing import undo

    return changes_in(logged(undo(store, path)))


@contextlib.contextmanager
def draft_in(folder: str) -> Iterator[Snapshot]:
    """The snapshot that a fork starts from."""
    with removing_draft(folder, "fork"):
        yield snapshot_at(folder)


def snapshot_at(folder: str) -> Snapshot:
    """Return the snapshot that a keeper has made in this folder."""
    holder = holder_at(folder)
    return Snapshot._of(holder, holder.load())


def stored_snapshot(snapshot: Snapshot | str) -> StoredSnapshot:
    """Return what the rest of Governor works with, for a snapshot or for its name or id."""
    if not isinstance(snapshot, Snapshot):
        snapshot = Snapshot.get(snapshot)
    return StoredSnapshot(snapshot.id, snapshot.name, snapshot.bind_cow, snapshot._folder)


def _store() -> Store:
    if sys.platform != "linux":
        raise SandboxNotAvailable("Snapshots need Linux, as a lasting sandbox does.")
    from governor._store.store import Store

    return Store(store_dir())
