"""A snapshot's folder in the store, and whether a sandbox with a given policy may start from it.

The store's modules are imported late, since they load only on Linux and most sandboxes never need them.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from governor._client.reviews import Review, holder_at
from governor._client.steps import Steps
from governor._policy.binds import ProfilePattern
from governor._policy.images import spellings_of
from governor._text.names import printable
from governor.errors import SandboxPolicyError
from governor.policy import SandboxPolicy

if TYPE_CHECKING:
    from governor._store.manifest import Manifest


class StoredSnapshot(NamedTuple):
    id: str
    name: str | None
    bind_cow: tuple[str, ...]
    folder: str

    def manifest(self) -> Manifest:
        return holder_at(self.folder).load()

    def remove(self) -> None:
        holder_at(self.folder).remove()

    def review(self) -> Review:
        def itself(is_lasting: bool) -> Steps[str]:
            yield from ()
            return self.folder

        return Review(self.id, self.bind_cow, itself, is_draft=False)

    def fitted(self, policy: SandboxPolicy) -> SandboxPolicy:
        """Return the policy, hiding also what the snapshot's sandbox hid. Raise if its folders or image differ."""
        manifest = self.manifest()
        folders = set(map(os.path.realpath, policy.bind_cow))
        if folders != set(manifest.bind_cow):
            raise SandboxPolicyError(
                f"The snapshot {self.name or self.id} is of a sandbox with {_listed(manifest.bind_cow)} in bind_cow, "
                f"and this policy has {_listed(folders)}. Give it the same folders."
            )
        image = manifest.image["name"] if manifest.image else None
        has_only_changes = manifest.volumes == manifest.cow_volumes()
        if not _is_same_image(policy.image, image) and not has_only_changes:
            raise SandboxPolicyError(
                f"The snapshot {self.name or self.id} is of a sandbox with {printable(image or 'no image')}, and this "
                f"policy has {printable(policy.image or 'none')}. Give it the same image."
            )
        if manifest.lacks_a_base():
            self._migrate()
        hidden = [ProfilePattern(pattern) for pattern in manifest.hide if pattern not in policy.hide]
        return policy.replace(hide=(*policy.hide, *hidden)) if hidden else policy

    def _migrate(self) -> None:
        from governor._changes.migration import migrated
        from governor._store.all_ids import with_all_ids

        holder = holder_at(self.folder)
        if holder.load().root_ids:
            with_all_ids(migrated, holder)
        else:
            migrated(holder)


def _is_same_image(one: str | None, other: str | None) -> bool:
    if one is None or other is None:
        return one == other
    return spellings_of(one)[0] == spellings_of(other)[0]


def _listed(folders: Iterable[str]) -> str:
    return printable(", ".join(sorted(folders))) or "no folder"
