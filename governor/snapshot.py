"""A sandbox's files as they were at one moment."""

from __future__ import annotations

import builtins
import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from governor._client.arguments import Path, checked_paths, given_path
from governor._client.warnings import warn_of
from governor._state.folder import store_dir
from governor._values.folders import ProfilePattern
from governor._values.names import printable, quoted
from governor.errors import SandboxGone, SandboxNotAvailable, SandboxPolicyError
from governor.policy import SandboxPolicy
from governor.result import Change

if TYPE_CHECKING:
    from governor._store.layout import Holder, Manifest, Store


@dataclass(frozen=True)
class Snapshot:
    """It holds the changes to each `bind_cow` folder, and the sandbox's private folders. It lasts until it is removed.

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
        if name_or_id.isalnum() and (manifest := (holder := store.holder("snapshots", name_or_id)).load_if_there()):
            return cls._of(holder, manifest)
        known = cls.list()
        found = [one for one in known if one.name == name_or_id] or [
            one for one in known if one.id.startswith(name_or_id)
        ]
        if len(found) == 1:
            return found[0]
        problem = "Several snapshots' ids start with" if found else "No snapshot has the name or the id"
        raise SandboxPolicyError(f"{problem} {quoted(name_or_id)}. `governor snapshots` lists them.")

    @classmethod
    def list(cls) -> builtins.list[Snapshot]:
        """All of this user's, the oldest first. The changes of a sandbox that crashed are among them."""
        store = _store()
        from governor._store.ending import rescue_all

        for error in rescue_all(store):
            warn_of({str(error): f"The changes of a sandbox that has ended can't be made a snapshot yet: {error}"})
        return [cls._of(holder, manifest) for holder, manifest in store.snapshots()]

    def changes(self) -> builtins.list[Change]:
        """How it differs from the `bind_cow` folders as they are now."""
        return [Change(*change) for change in self._with_changes("listed")]

    def diff(self, bind: Path | None = None) -> bytes:
        """Those changes as a patch for `git apply`. With several folders in `bind_cow`, name one."""
        return bytes(self._with_changes("patch", None if bind is None else given_path("bind", bind, self.bind_cow)))

    def apply(self, paths: Iterable[Path] | None = None, *, force: bool = False) -> builtins.list[Change]:
        """Write the changes to the host, or raise ApplyConflict and write none. The snapshot stays."""
        made = self._with_changes("apply", checked_paths(paths, self.bind_cow), bool(force))
        return [Change(*change) for change in made]

    def remove(self) -> None:
        """No other snapshot, and no sandbox that was opened from it, is harmed."""
        self._holder().remove()

    @classmethod
    def _of(cls, holder: Holder, manifest: Manifest) -> Snapshot:
        figures = (manifest.id, manifest.name, manifest.size_bytes, manifest.created_at, manifest.agent)
        return cls(*figures, tuple(manifest.bind_cow), holder.path)

    @classmethod
    def _at(cls, folder: str) -> Snapshot:
        """From the folder that a keeper has made it in."""
        holder = _holder_at(folder)
        return cls._of(holder, holder.load())

    def _holder(self) -> Holder:
        return _holder_at(self._folder)

    def _with_changes(self, method: str, *arguments: object) -> Any:
        from governor._store.all_ids import with_all_ids
        from governor._store.changes import Changes

        manifest = (holder := self._holder()).load()
        call = getattr(Changes(holder, manifest, manifest.cow_volumes()), method)
        return with_all_ids(call, *arguments) if manifest.root_ids else call(*arguments)

    def _image(self) -> dict[str, Any] | None:
        """As it was then, whatever its name has come to mean."""
        return self._holder().load().image

    def _fitted(self, policy: SandboxPolicy) -> SandboxPolicy:
        """The policy, with all that was hidden from the snapshot's sandbox. Raises if it has other folders."""
        manifest, theirs = self._holder().load(), set(map(os.path.realpath, policy.bind_cow))
        if theirs != set(manifest.bind_cow):
            has, wants = (
                printable(", ".join(sorted(folders))) or "no folder" for folders in (theirs, manifest.bind_cow)
            )
            raise SandboxPolicyError(
                f"The snapshot {self.name or self.id} is of a sandbox with {wants} in bind_cow, and this policy has "
                f"{has}. Give it the same folders."
            )
        image, has_only_changes = manifest.image and manifest.image["name"], manifest.volumes == manifest.cow_volumes()
        if policy.image != image and not has_only_changes:
            raise SandboxPolicyError(
                f"The snapshot {self.name or self.id} is of a sandbox with {printable(image or 'no image')}, and this "
                f"policy has {printable(policy.image or 'none')}. Give it the same image."
            )
        hidden = [ProfilePattern(pattern) for pattern in manifest.hide if pattern not in policy.hide]
        return policy.replace(hide=(*policy.hide, *hidden)) if hidden else policy


@contextlib.contextmanager
def draft_in(folder: str) -> Iterator[Snapshot]:
    """The snapshot that a fork starts from. It lies in its sandbox's folder, and is removed if that sandbox ends."""
    holder = _holder_at(folder)
    try:
        yield Snapshot._at(folder)
    except (SandboxPolicyError, OSError):
        if os.path.exists(folder):
            raise
        raise SandboxGone("The sandbox ended while it was being forked, so there is no fork.") from None
    finally:
        holder.remove()


def snapshot_named(snapshot: Snapshot | str) -> Snapshot:
    return snapshot if isinstance(snapshot, Snapshot) else Snapshot.get(snapshot)


def _store(path: str | None = None) -> Store:
    if sys.platform != "linux":
        raise SandboxNotAvailable("Snapshots need Linux, as a lasting sandbox does.")
    from governor._store.layout import Store

    return Store(path or store_dir())


def _holder_at(folder: str) -> Holder:
    from governor._store.layout import Holder

    is_draft = os.path.basename(folder).startswith("draft-")  # That lies one level deeper, in its sandbox's folder.
    return Holder(_store(os.path.normpath(folder + "/../.." + "/.." * is_draft)), folder)
