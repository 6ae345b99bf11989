"""Plain folders, for where there is no overlay: filling one from layers, and copying a layer out of one."""

from __future__ import annotations

import hashlib
import os
import time
from contextlib import ExitStack
from typing import Any

from governor._files.copying import Copier
from governor._files.trees import Entry, Tree, ancestors, split
from governor._linux import calls
from governor._store.holder import Holder
from governor._store.manifest import Manifest
from governor._store.merged import lay_over, merge
from governor._store.volume import Volume, VolumeKind

_TICK_NS = 12_000_000  # A file's times move in steps of up to this.


def fill(holder: Holder, key: str, volume: Volume, tree: str, should_clear: bool, rewritten: dict[str, str]) -> None:
    """Make `tree` what the volume's layers come to. `rewritten` has new contents for some of the base's files."""
    skipped = set(volume.skipped)
    base = {}
    with ExitStack() as trees:
        target = trees.enter_context(Tree(tree))
        if should_clear:
            target.remove("", skipped)
        if volume.kind is VolumeKind.COW:
            lay_over(merge(holder.store, volume.base, trees), target, skipped)
            for path, content in rewritten.items():
                with open(f"{tree}/{path}", "wb") as file:
                    file.write(os.fsencode(content))
            base = {path: entry.stamp for path, entry in target.walk(skipped=skipped)}
            time.sleep(_TICK_NS / 1e9)  # So that any later change shows in a stamp.
        if volume.layers:
            lay_over(merge(holder.store, volume.layers, trees), target, skipped)
    holder.write(_name("base", key), base)


def copy_out(holder: Holder, key: str, volume: Volume, tree: str, has_base: bool) -> list[str]:
    """A layer with all that differs from the base, or none. It shares what it can with the volume's last copy."""
    store = holder.store
    skipped = set(volume.skipped)
    base = (holder.read(_name("base", key)) if has_base else None) or {}
    last: dict[str, Any] = holder.read(_name("last", key)) or {}
    if volume.last_copy is None or last.get("layer") != volume.last_copy:
        last = {}
    with ExitStack() as trees:
        source = trees.enter_context(Tree(tree))
        began_at_ns = time.time_ns()
        entries = _entries_of(source, skipped, with_whiteouts=volume.upper is not None)
        gone = (path for path in base if path not in entries and path not in skipped)
        folders = {path for path, entry in entries.items() if entry.is_folder}
        deleted = [path for path in gone if split(path)[0] in folders]
        changed = {path for path, entry in entries.items() if path and base.get(path) != entry.stamp}
        if not changed and not deleted:
            return []
        changed.update([folder for path in (*changed, *deleted) for folder in ancestors(path)])
        stamps = {path: entries[path].stamp for path in changed}
        earlier = trees.enter_context(Tree(store.files_of(last["layer"]))) if last else None
        same = {path for path in changed if earlier and last["stamps"].get(path) == stamps[path]}
        # A write through a mapping changes a stamp only if its page has been saved to disk since the last such write.
        # So files are synced before they are copied. A tmpfs saves no pages, so there the bytes are compared.
        if earlier and calls.is_in_memory(tree):
            same = {path for path in same if not entries[path].is_file or source.has_same_bytes(path, earlier)}
        if volume.last_copy and same == changed == last.get("stamps", {}).keys() and last["deleted"] == deleted:
            return [volume.last_copy]
        source.sync({path: entries[path] for path in changed - same if entries[path].is_file})
        layer = holder.new_layer()
        copier = Copier(trees.enter_context(Tree(store.files_of(layer))), is_layer=True)
        for path, entry in entries.items():
            if path not in changed:
                continue
            if entry.is_folder:
                copier.folder(path, entry, volume.upper is not None and source.is_opaque(path), source)
            elif entry.is_whiteout:
                copier.whiteout(path)
            elif not (earlier and path in same and copier.share(earlier, path)):
                copier.copy(source, path, entry)
        for path in deleted:
            copier.whiteout(path)
        copier.finish()
    store.seal(layer, copier.unmarked)
    # A second change within the same tick would leave a stamp as it is.
    sure = {path: stamp for path, stamp in stamps.items() if stamp[3] < began_at_ns - _TICK_NS}
    holder.write(_name("last", key), {"layer": layer, "stamps": sure, "deleted": deleted})
    volume.last_copy = layer
    return [layer]


def cow_as_it_is(holder: Holder, manifest: Manifest) -> dict[str, Volume]:
    """A live box's `bind_cow` folders, with what commands have written as their top layer."""
    found = {}
    for key, volume in manifest.cow_volumes().items():
        if volume.tree:
            found[key] = volume.stored(copy_out(holder, key, volume, volume.tree, has_base=True))
        elif volume.upper and has_written(holder, volume):
            found[key] = volume.stored([*volume.layers, volume.upper])
        else:
            found[key] = volume.stored([*volume.layers])
    return found


def has_written(holder: Holder, volume: Volume) -> bool:
    try:
        return bool(volume.upper and os.listdir(holder.store.files_of(volume.upper)))
    except PermissionError:  # A command has changed the mode of the folder itself.
        return True


def _entries_of(source: Tree, skipped: set[str], with_whiteouts: bool) -> dict[str, Entry]:
    root = source.entry("")
    assert root
    found = source.walk(skipped=skipped)
    return {"": root} | {path: one for path, one in found if one.can_be_copied or (with_whiteouts and one.is_whiteout)}


def _name(kind: str, key: str) -> str:
    return f"{kind}-{hashlib.sha256(os.fsencode(key)).hexdigest()[:16]}"
