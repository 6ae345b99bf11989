"""What a list of layers comes to, read as the kernel's overlay would read it."""

from __future__ import annotations

from collections.abc import Container, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field

from governor._files.copying import Copier
from governor._files.trees import Entry, Tree, joined, split
from governor._store.holder import Holder
from governor._store.stack import Version, is_folder
from governor._store.store import Store

_MOST_LAYERS = 12


@dataclass
class Node:
    """A path at which the layers have something. With no `entry`, they say that it is deleted."""

    tree: Tree | None = None  # The layer that has it.
    entry: Entry | None = None
    hides_base: bool = True  # False for a folder that only adds to the one below the layers.
    children: dict[str, Node] = field(default_factory=dict)

    @property
    def is_folder(self) -> bool:
        return bool(self.entry and self.entry.is_folder)

    def walk(self, skipped: Container[str] = ()) -> Iterator[tuple[str, Node]]:
        """Each folder comes before what it holds."""
        pending = [("", self)]
        while pending:
            path, node = pending.pop()
            if path not in skipped:
                yield path, node
                pending += [(joined(path, name), child) for name, child in node.children.items()]


def merge(store: Store, layers: list[str], trees: ExitStack) -> Node:
    """It reads the layers, and nothing of the folder below them. They stay open for as long as `trees` does."""
    root = Node(hides_base=False)
    for layer in layers:
        tree = trees.enter_context(Tree(store.files_of(layer)))
        root.tree = tree
        root.entry = tree.entry("")
        folders = {"": root}
        for path, entry in tree.walk():
            folder, name = split(path)
            siblings = folders[folder].children
            below = siblings.get(name)
            if not entry.is_folder:
                siblings[name] = Node(tree, entry) if entry.can_be_copied else Node()
            elif tree.is_opaque(path) or not (below and below.is_folder):
                siblings[name] = Node(tree, entry, hides_base=below is not None or tree.is_opaque(path))
                folders[path] = siblings[name]
            else:
                below.tree = tree
                below.entry = entry
                folders[path] = below
        for folder, name in map(split, store.about(layer).deleted):
            folders[folder].children[name] = Node()
    return root


def lay_over(root: Node, target: Tree, skipped: Container[str]) -> None:
    """Make a plain folder look as it would with the layers over it."""
    copier = Copier(target)
    for path, node in root.walk(skipped):
        if node.hides_base or not is_folder(Version.at(target, path)):
            target.remove(path, skipped)
        if node.entry and node.is_folder:
            copier.folder(path, node.entry, source=node.tree)
        elif node.entry and node.tree and not target.entry(path):
            copier.copy(node.tree, path, node.entry)
    copier.finish()


def shortened(holder: Holder, layers: list[str]) -> list[str]:
    """The same files in fewer layers, since each slows every lookup. Only the small ones on top are joined."""
    if len(layers) <= _MOST_LAYERS:
        return layers
    store = holder.store
    sizes = [store.about(layer).entries for layer in layers]
    first = next((at for at, size in enumerate(sizes[:-2]) if size <= sum(sizes[at + 1 :])), len(layers) - 2)
    with ExitStack() as trees:
        root = merge(store, layers[first:], trees)
        layer = holder.new_layer()
        copier = Copier(trees.enter_context(Tree(store.files_of(layer))), is_layer=True)
        for path, node in root.walk():
            if not (node.entry and node.tree):
                copier.whiteout(path)
            elif node.is_folder:
                copier.folder(path, node.entry, node.hides_base, node.tree)
            elif not copier.share(node.tree, path):
                copier.copy(node.tree, path, node.entry)
        copier.finish()
    store.seal(layer, copier.unmarked)
    return [*layers[:first], layer]
