"""Folders that outlast the sandboxes that have them mounted. Each is in `volumes`, under its name.

Whoever uses one holds a shared lock on its folder, so that no other process removes it meanwhile.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
from typing import Any

from governor._files.copying import Copier, make_like
from governor._files.trees import Entry, Tree
from governor._linux.user_ids import callers_ids
from governor._policy.links import trace
from governor._store.disk import new_id, remove_folder, write_whole
from governor._store.stack import OpenLayers, Stack, is_folder
from governor._store.store import Store


class NamedVolume:
    def __init__(self, store: Store, name: str) -> None:
        self.name = name
        self.store = store
        self.folder = f"{store.path}/volumes/{name}"
        self.files = f"{self.folder}/files"
        self.marker = f"{self.folder}/being-filled"  # This file exists while an image's files are being copied in.

    def read(self) -> dict[str, Any] | None:
        """What it was made with, or None if there is no such volume."""
        try:
            with open(f"{self.folder}/volume.json", "rb") as file:
                return dict(json.load(file))
        except (FileNotFoundError, ValueError):
            return None

    def make(self, fields: dict[str, Any]) -> int:
        """It appears whole, or not at all, and is held as by `hold`. One that is there already stays as it is."""
        self.store.create()
        os.makedirs(os.path.dirname(self.folder), 0o700, exist_ok=True)
        draft = f"{self.store.path}/trash/{new_id()}"
        os.makedirs(f"{draft}/files")
        os.chmod(f"{draft}/files", 0o755)
        write_whole(f"{draft}/volume.json", json.dumps(fields).encode(), is_durable=True)
        fd = os.open(draft, os.O_RDONLY)
        fcntl.flock(fd, fcntl.LOCK_SH)
        try:
            os.rename(draft, self.folder)
        except OSError:
            os.close(fd)
            remove_folder(draft)
            return self.hold()
        return fd

    def may_need_filling(self) -> bool:
        try:
            return os.path.exists(self.marker) or not os.listdir(self.files)
        except PermissionError:  # It has been given to one of an image's users.
            return False

    def hold(self) -> int:
        """Keep it until the descriptor is closed. Raises FileNotFoundError if it has been removed."""
        fd = os.open(self.folder, os.O_RDONLY)
        fcntl.flock(fd, fcntl.LOCK_SH)
        if not os.path.exists(self.folder) or not os.path.samestat(os.fstat(fd), os.stat(self.folder)):
            os.close(fd)
            raise FileNotFoundError(self.folder)
        return fd

    def remove(self) -> bool:
        """False if somebody holds it."""
        with contextlib.suppress(FileNotFoundError):
            fd = os.open(self.folder, os.O_RDONLY)
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                trashed = self.store.to_trash(self.folder)
            except BlockingIOError:
                return False
            finally:
                os.close(fd)
            remove_folder(trashed)
        return True


def named_volumes(store: Store) -> list[NamedVolume]:
    return [NamedVolume(store, name) for name in sorted(store.listed("volumes"))]


def remove_temporary(store: Store) -> None:
    """Remove those that were to last only as long as their maker held them."""
    for volume in named_volumes(store):
        if (volume.read() or {}).get("is_temporary"):
            volume.remove()


def clear_if_half_filled(volume: NamedVolume) -> None:
    """Call this before any use, so that nothing is written among files that are due to be removed."""
    with volume.store.turn_for(volume.folder):
        _clear_if_marked(volume)


def _clear_if_marked(volume: NamedVolume) -> None:
    """Only in the volume's turn does the marker show that a copy was cut short."""
    if os.path.exists(volume.marker):
        with Tree(volume.files) as target:
            target.remove("")
        os.unlink(volume.marker)


def fill_if_empty(volume: NamedVolume, layers: list[str], point: str, root_owner: tuple[int, int] | None) -> None:
    """Give it what the image of these layers has at its mount point. It needs all of the image's ids.

    `root_owner` is the host's user whom the image's root acts as, if that is not the caller.
    """
    ids = callers_ids()

    def as_seen(entry: Entry) -> Entry:
        uid, gid = root_owner or (ids.uid, ids.gid)
        return entry._replace(
            uid=uid if entry.uid == ids.uid else entry.uid, gid=gid if entry.gid == ids.gid else entry.gid
        )

    with volume.store.turn_for(volume.folder), contextlib.ExitStack() as closer:
        _clear_if_marked(volume)
        target = closer.enter_context(Tree(volume.files))
        if target.names(""):
            return
        image = OpenLayers(volume.store, closer).stack(layers)
        top = image.find(_real_path(image, point))
        if not (top and is_folder(top)):
            if root_owner:
                os.chown(volume.files, *root_owner)
            return
        write_whole(volume.marker, b"")
        copier = Copier(target, is_layer=True)
        pending = [(top, "")]
        while pending:
            found, path = pending.pop()
            if found.entry.is_folder:
                copier.folder(path, as_seen(found.entry))
                pending += [(one, os.path.relpath(one.path, top.path)) for one in image.children(found.path)]
            else:
                make_like(found.tree, found.path, as_seen(found.entry), *target.locate(path, to_write=True), 0o7777)
        copier.finish()
        os.unlink(volume.marker)


def _real_path(image: Stack, path: str) -> str:
    def read_link(each: str) -> str:
        found = image.find(each.lstrip("/"))
        if not (found and found.entry.is_link):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL), each)
        return found.tree.target(found.path)

    return trace(path, read_link)[1].lstrip("/")
