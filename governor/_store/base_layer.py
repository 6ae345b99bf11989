"""Making the layer that holds what differs between two surveys of a host's folder."""

from __future__ import annotations

import functools
import os
import stat
from collections.abc import Callable, Mapping
from contextlib import ExitStack

from governor._files.copying import Copier
from governor._files.trees import ABSENT, Entry, Tree, give_owner, joined, split, with_ancestors
from governor._git.index_file import restamped
from governor._git.layout import hash_name_in
from governor._store.holder import Holder
from governor._store.stack import OpenLayers, Stack
from governor._store.survey import EMPTY_FILE, EMPTY_FOLDER, SUBFOLDER, Stamp, unpacked

_INODE_BITS = 0xFFFFFFFF  # git keeps only these.


class BaseLayer:
    """`before` and `now` are the listings of the two surveys. `on_copied` is told the size of each file."""

    def __init__(
        self, host: Tree, before: Mapping[str, bytes], now: Mapping[str, bytes], on_copied: Callable[[int], None]
    ) -> None:
        self.unreadable: list[str] = []
        self.changing: list[str] = []  # These files are no longer as the survey found them.
        self._host = host
        self._before = before
        self._now = now
        self._on_copied = on_copied
        self._listing_of = functools.cache(lambda folder: unpacked(now.get(folder)))
        self._indexes: list[str] = []

    def make(self, holder: Holder, lower_layers: list[str], owner_as_shown: tuple[int, int] | None) -> str:
        changed = [folder for folder, listing in self._now.items() if self._before.get(folder) != listing]
        needed = with_ancestors(changed)
        layer = holder.new_layer()
        with ExitStack() as closer:
            layers = OpenLayers(holder.store, closer)
            copier = Copier(layers[layer])
            for folder in self._now:
                if folder in needed:
                    self._copy_folder(copier, layers[layer], folder)
            for index in self._indexes:
                self._restamp(layers.stack([*lower_layers, layer]), index, owner_as_shown)
            copier.finish()
        holder.store.seal(layer, copier.unmarked)
        return layer

    def _copy_folder(self, copier: Copier, layer: Tree, folder: str) -> None:
        before = unpacked(self._before.get(folder))
        now = self._listing_of(folder)
        entry = self._entry_of(folder)
        if now[""] == EMPTY_FOLDER:
            copier.folder(folder, entry._replace(mode=EMPTY_FOLDER[0]))
        else:
            copier.folder(folder, entry, source=self._host)
        for name in before.keys() - now.keys():
            copier.whiteout(joined(folder, name))
        for name, stamp in now.items():
            path = joined(folder, name)
            if not name or stamp in (SUBFOLDER, before.get(name)):
                continue
            if stamp == EMPTY_FILE:
                fd = layer.folder(folder, to_write=True)
                os.mknod(name, EMPTY_FILE[0], dir_fd=fd)
                give_owner(name, entry, fd)
            elif not self._copy_file(copier, path, stamp) and name in before:
                copier.whiteout(path)

    def _entry_of(self, folder: str) -> Entry:
        """A folder that has gone since the survey is made like its parent."""
        while True:
            entry = self._host.entry(folder)
            if entry and entry.is_folder:
                return entry
            folder = split(folder)[0]

    def _copy_file(self, copier: Copier, path: str, stamp: Stamp) -> bool:
        entry = self._host.entry(path)
        if not entry or stat.S_IFMT(entry.mode) != stat.S_IFMT(stamp[0]):
            self.changing.append(path)
            return False
        is_copied = copier.copy(self._host, path, entry)
        after = self._host.entry(path)
        if not after or (after.mode, *after.stamp) != stamp:
            self.changing.append(path)
        elif not is_copied:
            self.unreadable.append(path)
        if is_copied and entry.is_file and f"/{path}".endswith("/.git/index"):
            self._indexes.append(path)
        self._on_copied(min(entry.size, entry.allocated))
        return is_copied

    def _restamp(self, base: Stack, index_path: str, owner: tuple[int, int] | None) -> None:
        git_folder = split(index_path)[0]
        checkout = split(git_folder)[0]
        unsure = {*self.changing, *self.unreadable}

        def copy_of(path: str, inode: int, ctime_ns: int) -> os.stat_result | None:
            path = joined(checkout, path)
            folder, name = split(path)
            stamp = self._listing_of(folder).get(name)
            if not stamp or (stamp[1] & _INODE_BITS, stamp[4]) != (inode, ctime_ns) or path in unsure:
                return None
            for tree in reversed(base.sources(folder)):
                try:
                    return os.lstat(name, dir_fd=tree.folder(folder))
                except ABSENT:
                    continue
            return None

        index = base.find(index_path)
        assert index
        with index.open() as file:
            content = restamped(file.read(), hash_name_in(base.read(f"{git_folder}/config")), copy_of, owner)
        fd, name = index.tree.locate(index_path)
        os.chmod(name, 0o600, dir_fd=fd)
        with open(os.open(name, os.O_WRONLY, dir_fd=fd), "wb") as copy:
            copy.write(content)
        os.chmod(name, index.mode, dir_fd=fd)
        # From the index's own time, git tells which files may have changed too late for it to notice.
        os.utime(name, ns=(index.entry.mtime_ns, index.entry.mtime_ns), dir_fd=fd)
