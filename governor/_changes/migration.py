"""Giving a base to a snapshot of the store's first format, which lay on the host's folder itself.

Its base is that folder as it is when the snapshot is first used. Such a snapshot has an `origin` instead: a layer with
the time of its sandbox's opening, and the names that each folder had then. From that, each path that the user has
changed since is marked as doubtful, and so still conflicts.
"""

from __future__ import annotations

import json
import os
import stat
import zlib
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from governor._changes.checkouts import identity_of
from governor._changes.comparing import Comparison, Difference
from governor._files.trees import Tree, ancestors, split
from governor._git.layout import linked_worktree
from governor._state.location import base_bytes
from governor._store.bases import BaseOrder, take_base
from governor._store.holder import Holder
from governor._store.manifest import Manifest
from governor._store.stack import OpenLayers, Stack, Version, is_folder
from governor._store.volume import Volume
from governor._text.names import printable
from governor.errors import SandboxPolicyError


def migrated(holder: Holder) -> Manifest:
    """The holder's manifest, in today's format."""
    manifest = holder.load()
    if not manifest.lacks_a_base():
        return manifest
    holder.store.create()
    with holder.store.turn_for(holder.path):
        manifest = holder.load()
        applied = holder.read("applied") or {}
        for folder, volume in manifest.cow_volumes().items():
            if volume.origin:
                _give_base(holder, manifest, folder, volume, applied.get(folder, {}))
        manifest.lineage = {manifest.id: 1}
        holder.save(manifest, is_durable=True)
        holder.use_only(manifest.uses())
    return manifest


def _give_base(holder: Holder, manifest: Manifest, folder: str, volume: Volume, applied: Mapping[str, Any]) -> None:
    if not os.path.isdir(folder):
        raise SandboxPolicyError(
            f"These are changes to {printable(folder)}, which is gone, and an earlier Governor kept no copy of it. "
            "Put that folder back, or discard them."
        )
    assert volume.origin
    volume.base, _ = take_base(holder, BaseOrder(folder, volume.skipped, manifest.hide, base_bytes()), lambda _: None)
    volume.identity = identity_of(folder)
    worktree = linked_worktree(folder)
    if worktree:
        volume.repository = worktree[0]
        volume.own_git_folder = os.path.relpath(worktree[1], worktree[0])
    with ExitStack() as closer:
        layers = OpenLayers(holder.store, closer)
        origin = _Origin(layers.stack([volume.origin]), closer.enter_context(Tree(folder, may_unlock=False)))
        comparison = Comparison(layers.stack(volume.base), layers.stack(volume.base + volume.layers), volume.skipped)
        for each in comparison.differences() if volume.worktree is None else ():
            written = {applied.get(record, {}).get(each.path) for record in ("written", "begun")} - {None}
            settled = applied.get("settled", {}).get(each.path)
            if origin.is_users_doing(each) or (settled and settled == _fingerprint(each.new)):
                volume.spared.append(each.path)
            elif _fingerprint(each.old) not in written if written else origin.has_user_changed(each):
                volume.doubtful.append(each.path)
    volume.origin = None


class _Origin:
    def __init__(self, files: Stack, host: Tree) -> None:
        self._host = host
        self._opened_at_ns = int(files.read("opened") or 0)
        try:
            # For each folder: its inode, its mode, and its names joined by slashes. None where those are not known.
            self._listings: dict[str, Any] | None = json.loads(zlib.decompress(files.read("folders", 1 << 30)))
        except zlib.error:
            self._listings = None

    def is_users_doing(self, difference: Difference) -> bool:
        """A file that the user has added to a folder that the agent deleted, or a mode that they gave a folder."""
        path, old, new = difference
        if new is None:
            return self._had(path) is False
        listing = (self._listings or {}).get(path)
        return bool(is_folder(old) and is_folder(new) and listing and listing[1] == new.entry.mode)

    def has_user_changed(self, difference: Difference) -> bool:
        path = difference.path
        if is_folder(difference.new or difference.old):
            return False
        if difference.old is None:
            nearest = next(folder for folder in ancestors(path) if self._host.entry(folder))
            return self._is_recent(nearest) and self._had(path) is not False
        return self._is_recent(path) or any(map(self._is_replaced, ancestors(path)))

    def _is_recent(self, path: str) -> bool:
        entry = self._host.entry(path)
        return entry is not None and entry.ctime_ns > self._opened_at_ns

    def _is_replaced(self, folder: str) -> bool:
        """The files in a folder that was renamed into place keep their old times."""
        entry = self._host.entry(folder)
        if not (entry and self._is_recent(folder)):
            return False
        listing = (self._listings or {}).get(folder)
        return bool(listing[0] != entry.inode if listing else folder and self._had(folder) is False)

    def _had(self, path: str) -> bool | None:
        """None if that is not known."""
        if self._listings is None:
            return None
        folder, name = split(path)
        listing = self._listings.get(folder)
        if listing:
            return name in listing[2].split("/")
        if folder in self._listings or any(self._listings.get(above, True) is None for above in ancestors(folder)):
            return None
        return False


def _fingerprint(version: Version | None) -> str:
    """How the first format named a version in its notes of what had been applied."""
    if version is None:
        return "-"
    if version.entry.is_link:
        return "l" + version.tree.target(version.path)
    start = f"{stat.filemode(version.entry.mode)[0]}{version.mode:o}"
    if not version.entry.is_file:
        return start
    return f"{start} {version.sha256()}"
