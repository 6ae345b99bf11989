"""What a sandbox has changed in one `bind_cow` folder, and which of those changes conflict with the host's own.

It walks the layers, and looks at the host's folder only where they have something.
"""

from __future__ import annotations

import functools
import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

from governor._files.trees import Entry, Tree, ancestors, joined, split
from governor._kernel.patterns import matches
from governor._store.layout import Store, Volume
from governor._store.merged import Node, Overlaid, merge
from governor._store.origin import Origin

NOTHING = "-"  # The fingerprint of a path that doesn't exist.


@dataclass
class Applied:
    """What earlier applies have done in one folder, as a fingerprint for each path or ref."""

    written: dict[str, str] = field(default_factory=dict)  # If the host still has this, it is not the user's work.
    settled: dict[str, str] = field(default_factory=dict)  # If the sandbox still has this, it is no longer a change.
    begun: dict[str, str] = field(default_factory=dict)  # An apply was about to write this, and may have.


class Step(NamedTuple):
    path: str
    node: Node | None  # What is to be there. None is nothing.
    on_host: Entry | None
    is_listed: bool = True  # False for a folder that comes or goes only along with what it holds.
    is_blocked: bool = False  # A folder is in the way, and holds something that must stay.

    @property
    def kind(self) -> str:
        return "deleted" if not self.node else "modified" if self.on_host else "added"


def mode_of(entry: Entry) -> int:
    """As it crosses to the host: no file is setuid or setgid."""
    return entry.mode & (0o7777 if entry.is_folder else 0o1777)


def fingerprint(tree: Tree | None, path: str, entry: Entry | None) -> str:
    if not (tree and entry):
        return NOTHING
    if entry.is_link:
        return "l" + tree.target(path)
    start = f"{stat.filemode(entry.mode)[0]}{mode_of(entry):o}"
    if not entry.is_file:
        return start
    with tree.open(path) as file:
        return f"{start} {hashlib.file_digest(file, 'sha256').hexdigest()}"  # type: ignore[call-overload]


class Comparison:
    def __init__(
        self, store: Store, folder: str, volume: Volume, applied: Applied, hide: list[str], trees: ExitStack
    ) -> None:
        assert volume.origin
        self.folder, self.applied, self.worktree = folder, applied, volume.worktree
        self.host = trees.enter_context(Tree(folder))
        self.origin = Origin(store, volume.origin, folder)
        self.root = merge(store, volume.layers, trees)
        self.view = Overlaid(self.host, self.root)
        self.git_folders = [] if volume.worktree is None else [""]  # Those in which the layers have something.
        self._skipped = set(volume.skipped)
        self._hide = [[part for part in pattern.split("/") if part] for pattern in hide]
        self._is_replaced = functools.cache(self._find_if_replaced)
        self._add_lost_deletions()
        self.steps = sorted(self._compare(), key=lambda step: step.path) if volume.worktree is None else []

    def conflicts(self, step: Step) -> bool:
        """Whether the host has changed, made or deleted that path since the opening, other than by our own hand."""
        path, theirs, applied = step.path, step.on_host, self.applied
        is_folder = bool(theirs and theirs.is_folder)
        if not step.is_listed or (is_folder and not step.node) or (path in applied.begun and (is_folder or not theirs)):
            return False
        if ours := {record[path] for record in (applied.written, applied.begun) if path in record}:
            is_as_we_left_it = fingerprint(self.host, path, theirs) in ours
            if is_as_we_left_it or path in applied.written:
                return not is_as_we_left_it
        if not theirs:
            return self._had(path) is not False
        if any(map(self._is_replaced, ancestors(path))):
            return True
        if is_folder and self.origin.is_recent(theirs):
            listing = self.origin.listing(path)
            return not listing or (listing.inode, listing.mode) != (theirs.inode, theirs.mode)
        return self.origin.is_recent(theirs)

    def _compare(self) -> Iterator[Step]:
        pending = [("", self.root, False, True)]
        while pending:
            folder, parent, hides_base, is_on_host = pending.pop()
            unnamed = set(self.host.names(folder)) - parent.children.keys() if hides_base and is_on_host else ()
            for path in (joined(folder, name) for name in unnamed):
                if (theirs := self.host.entry(path)) and self._went_with_its_folder(path, theirs):
                    yield from self._deletions(path, theirs)
            for name, node in parent.children.items():
                path = joined(folder, name)
                theirs = self.host.entry(path) if is_on_host else None
                if name.lower() == ".git":
                    self.git_folders += [path] * (name == ".git" and node.is_folder and path not in self._skipped)
                elif self._is_out_of_bounds(path, theirs):
                    continue
                elif node.is_folder:
                    yield from self._compare_folder(path, node, theirs)
                    pending.append((path, node, hides_base or node.hides_base, bool(theirs and theirs.is_folder)))
                elif not self._agree(path, node, theirs) and not self._is_settled(path, node):
                    yield from self._replacement(path, node, theirs)

    def _compare_folder(self, path: str, node: Node, theirs: Entry | None) -> Iterator[Step]:
        assert node.entry
        if not theirs:
            is_empty = not any(child.entry for child in node.children.values())
            is_new = is_empty and not self._is_settled(path, node)
            is_ours = node.hides_base or path in self.applied.written
            yield Step(path, node, None, is_listed=is_new and (is_ours or not self._had(path)))
        elif not theirs.is_folder:
            yield Step(path, node, theirs)
        elif mode_of(theirs) != mode_of(node.entry) and not self._is_settled(path, node):
            # A folder is in a layer as soon as anything below it is, so the mode that differs may be the host's doing.
            is_theirs = (
                self.origin.is_recent(theirs) and path not in self.applied.written and path not in self.applied.begun
            )
            if not (is_theirs and (listing := self.origin.listing(path)) and listing.mode == node.entry.mode):
                yield Step(path, node, theirs)

    def _replacement(self, path: str, node: Node, theirs: Entry | None) -> list[Step]:
        steps = self._deletions(path, theirs) if theirs else []
        if not node.entry:
            return steps
        return [*steps[1:], Step(path, node, theirs, is_blocked=bool(steps and steps[0].is_blocked))]

    def _deletions(self, top: str, entry: Entry) -> list[Step]:
        """The first is that of `top` itself."""
        found, pending, is_blocked = [], [(top, entry)], False
        while pending:
            path, entry = pending.pop()
            names = self.host.names(path) if entry.is_folder else []
            found.append(Step(path, None, entry, is_listed=not names))
            for below in (joined(path, name) for name in names):
                if (inner := self.host.entry(below)) and self._went_with_its_folder(below, inner):
                    pending.append((below, inner))
                else:
                    is_blocked = True
        return [found[0]._replace(is_blocked=is_blocked), *found[1:]]

    def _went_with_its_folder(self, path: str, entry: Entry) -> bool:
        """An entry that is newer than the opening is the user's, and stays."""
        folder, name = split(path)
        if name.lower() == ".git" or not entry.can_be_copied or self._is_out_of_bounds(path, entry):
            return False
        if self.applied.settled.get(path) == NOTHING:
            return False
        if path in self.applied.written or not ((above := self.host.entry(folder)) and self.origin.is_recent(above)):
            return True
        had = self.origin.had(path)
        return not self.origin.is_recent(entry) if had is None else had

    def _add_lost_deletions(self) -> None:
        """Deleting what only the top layer had leaves no whiteout, though an apply has put it on the host since."""
        for path, settled in self.applied.settled.items() if self.worktree is None else ():
            folder, name = split(path)
            if settled != NOTHING and ".git" not in path.split("/") and (parent := self._folder_node(folder)):
                parent.children.setdefault(name, Node())

    def _folder_node(self, folder: str) -> Node | None:
        """A copy's layer leaves out a folder that is as it was. None if the layers have something else there."""
        node, path = self.root, ""
        for name in folder.split("/") if folder else ():
            path = joined(path, name)
            if name not in node.children and path not in self.applied.settled and (entry := self.host.entry(path)):
                node.children[name] = Node(self.host, entry, hides_base=False)
            if not ((below := node.children.get(name)) and below.is_folder):
                return None
            node = below
        return node

    def _agree(self, path: str, node: Node, theirs: Entry | None) -> bool:
        ours = node.entry
        if not (ours and theirs and node.tree):
            return not (ours or theirs)
        if stat.S_IFMT(ours.mode) != stat.S_IFMT(theirs.mode) or mode_of(ours) != mode_of(theirs):
            return False
        if not ours.is_file or ours.size != theirs.size:
            return not ours.is_file and (not ours.is_link or node.tree.target(path) == self.host.target(path))
        return node.tree.has_same_bytes(path, self.host)

    def _is_settled(self, path: str, node: Node) -> bool:
        return path in self.applied.settled and self.applied.settled[path] == fingerprint(node.tree, path, node.entry)

    def _is_out_of_bounds(self, path: str, theirs: Entry | None) -> bool:
        if path in self._skipped or not (theirs and self._hide):
            return path in self._skipped
        names = os.path.join(self.folder, path).split("/")[1:]
        return any(_fits(pattern, names) for pattern in self._hide)

    def _had(self, path: str) -> bool | None:
        """For a path that the host lacks now."""
        nearest = next(filter(None, map(self.host.entry, ancestors(path))))
        return self.origin.had(path) if self.origin.is_recent(nearest) else False

    def _find_if_replaced(self, folder: str) -> bool:
        """The files in a folder that was renamed into place keep their old times."""
        entry = self.host.entry(folder)
        listing = self.origin.listing(folder) if entry and self.origin.is_recent(entry) else None
        is_new = entry and self.origin.is_recent(entry) and not listing and folder and self.origin.had(folder) is False
        return bool(is_new or (entry and listing and listing.inode != entry.inode))


def _fits(pattern: list[str], names: list[str]) -> bool:
    """Whether a pattern of `hide` names this path, or a folder above it."""
    if not pattern or not names:
        return not any(part != "**" for part in pattern)
    if pattern[0] == "**":
        return any(_fits(pattern[1:], names[at:]) for at in range(len(names) + 1))
    return (pattern[0] == names[0] or matches(pattern[0], names[0])) and _fits(pattern[1:], names[1:])
