"""Looking up single paths in a list of layers, as the kernel's overlay would, without reading the rest."""

from __future__ import annotations

import functools
import hashlib
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import BinaryIO, NamedTuple

from governor._files.trees import Entry, Tree, joined, split
from governor._store import cancelling
from governor._store.store import Store


class Layer(Tree):
    def __init__(self, store: Store, layer_id: str) -> None:
        super().__init__(store.files_of(layer_id))
        self.id = layer_id
        self.deleted = frozenset(store.about(layer_id).deleted)


class OpenLayers:
    """It opens each layer once. They stay open for as long as `closer` does."""

    def __init__(self, store: Store, closer: ExitStack) -> None:
        self.store = store
        self._closer = closer
        self._by_id: dict[str, Layer] = {}

    def __getitem__(self, layer_id: str) -> Layer:
        if layer_id not in self._by_id:
            self._by_id[layer_id] = self._closer.enter_context(Layer(self.store, layer_id))
        return self._by_id[layer_id]

    def stack(self, layer_ids: Iterable[str]) -> Stack:
        return Stack([self[layer_id] for layer_id in layer_ids])


class Version(NamedTuple):
    """A file, a folder or a link as one tree has it."""

    tree: Tree
    path: str
    entry: Entry

    @classmethod
    def at(cls, tree: Tree, path: str) -> Version | None:
        entry = tree.entry(path)
        return cls(tree, path, entry) if entry else None

    @property
    def mode(self) -> int:
        """The permissions that can cross to the host. No file crosses as setuid or setgid."""
        return self.entry.mode & (0o7777 if self.entry.is_folder else 0o1777)

    def with_mode(self, mode: int) -> Version:
        return self._replace(entry=self.entry._replace(mode=stat.S_IFMT(self.entry.mode) | mode))

    def open(self) -> BinaryIO:
        return self.tree.open(self.path)

    def sha256(self) -> str:
        digest = hashlib.sha256()
        with self.open() as file:
            for chunk in iter(functools.partial(file.read, 1 << 20), b""):
                cancelling.check()
                digest.update(chunk)
        return digest.hexdigest()

    def has_content_of(self, other: Version) -> bool:
        if stat.S_IFMT(self.entry.mode) != stat.S_IFMT(other.entry.mode):
            return False
        if self.entry.is_link:
            return self.tree.target(self.path) == other.tree.target(other.path)
        if not self.entry.is_file or (self.tree, self.path) == (other.tree, other.path):
            return True
        return self.entry.size == other.entry.size and self.tree.has_same_bytes(self.path, other.tree, other.path)


def are_same(one: Version | None, other: Version | None) -> bool:
    """Times and owners don't count."""
    if one is None or other is None:
        return one is other
    return one.mode == other.mode and one.has_content_of(other)


def is_folder(version: Version | None) -> bool:
    return version is not None and version.entry.is_folder


def is_file(version: Version | None) -> bool:
    return version is not None and version.entry.is_file


class Stack:
    """The lowest of the trees comes first. A plain folder is a stack of one."""

    def __init__(self, trees: Sequence[Tree]) -> None:
        self._sources: dict[str, tuple[Tree, ...]] = {"": tuple(trees)}

    def sources(self, folder: str) -> tuple[Tree, ...]:
        """The trees whose entries show in this folder, the lowest first. There are none if it is no folder."""
        unknown = []
        while folder not in self._sources:
            unknown.append(folder)
            folder = split(folder)[0]
        found = self._sources[folder]
        for path in reversed(unknown):
            found = _merged_at(path, found)
            self._sources[path] = found
        return found

    def find(self, path: str) -> Version | None:
        for tree in reversed(self.sources(split(path)[0])):
            if _is_deleted(tree, path):
                return None
            entry = tree.entry(path)
            if entry:
                return Version(tree, path, entry) if entry.can_be_copied else None
        return None

    def children(self, folder: str) -> Iterator[Version]:
        for name in sorted(names_in(self.sources(folder), folder)):
            found = self.find(joined(folder, name))
            if found:
                yield found

    def files_below(self, top: str) -> Iterator[Version]:
        pending = [top]
        while pending:
            for child in self.children(pending.pop()):
                if child.entry.is_folder:
                    pending.append(child.path)
                elif child.entry.is_file:
                    yield child

    def read(self, path: str, most_bytes: int = 64 << 20) -> bytes:
        """The start of a regular file. Anything else reads as empty."""
        found = self.find(path)
        if not (found and found.entry.is_file):
            return b""
        with found.open() as file:
            return file.read(min(found.entry.size, most_bytes))


def names_in(trees: Iterable[Tree], folder: str) -> set[str]:
    """The names about which those trees say anything in this folder, even if only that they are deleted."""
    names: set[str] = set()
    for tree in trees:
        names.update(tree.names(folder))
        if isinstance(tree, Layer):
            names.update(name for parent, name in map(split, tree.deleted) if parent == folder)
    return names


def _merged_at(path: str, parents_sources: Sequence[Tree]) -> tuple[Tree, ...]:
    found: list[Tree] = []
    for tree in reversed(parents_sources):
        if _is_deleted(tree, path):
            break
        entry = tree.entry(path)
        if entry is None:
            continue
        if not entry.is_folder:
            break
        found.insert(0, tree)
        if tree is not parents_sources[0] and tree.is_opaque(path):
            break
    return tuple(found)


def _is_deleted(tree: Tree, path: str) -> bool:
    return isinstance(tree, Layer) and path in tree.deleted
