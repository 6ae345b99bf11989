"""`hide`: finding the files that a pattern names, and covering them."""

from __future__ import annotations

import os

from governor._isolation.bubblewrap.mounts import BINDS, BLANK, SEALED, Mounts, parents_of
from governor._kernel.files import entries_of
from governor._kernel.patterns import matches

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator


def hide(mounts: Mounts, patterns: Iterable[str]) -> tuple[set[str], list[str]]:
    """Returns the hidden paths of the sandbox, and the patterns that lie outside every bind."""
    search = _Search(mounts)
    found: set[str] = set()
    astray = []
    for pattern in patterns:
        search.has_entered_view = False
        found.update(search.matching(pattern))
        if not search.has_entered_view:
            astray.append(pattern)
    hidden = set()
    for path in sorted(found):  # A folder comes before what is in it, which is then no longer in view.
        for place in mounts.places_of(path):
            mounts.remove_below(place)
            mounts.cover(place, SEALED if os.path.isdir(path) else BLANK)
            hidden.add(place)
    return hidden, astray


class _Search:
    """A walk over the host's files that goes only where the view is, or where it can still be reached."""

    def __init__(self, mounts: Mounts) -> None:
        self._sources = {source for kind, source in mounts.table.values() if kind in BINDS}
        self._approaches = {parent for source in self._sources for parent in parents_of(source)}
        self.has_entered_view = False

    def matching(self, pattern: str) -> Iterator[str]:
        """Real paths. `**` stands for any number of folders, and doesn't follow symlinks."""
        parts = [part for part in pattern.split("/") if part]
        while parts and parts[-1] == "**":  # To hide all in a folder is to hide the folder.
            parts.pop()
        pending, seen = [("/", 0)], set()
        while pending:
            path, depth = step = pending.pop()
            if step in seen:
                continue
            seen.add(step)
            is_in_view = not self._sources.isdisjoint((path, *parents_of(path)))
            self.has_entered_view |= is_in_view
            if depth == len(parts):
                yield path
                continue
            part, is_worth_listing = parts[depth], is_in_view or path in self._approaches
            if part == "**":
                below = entries_of(path) if is_worth_listing else []
                pending += [(entry.path, depth) for entry in below if entry.is_dir(follow_symlinks=False)]
                pending.append((path, depth + 1))
                continue
            names = [part]  # Taken as typed too, since `[id]` is a common name for a folder.
            if is_worth_listing and any(sign in part for sign in "*?["):
                names += [entry.name for entry in entries_of(path) if matches(part, entry.name)]
            for name in names:
                if os.path.exists(child := os.path.join(path, name)):
                    is_plain = name not in (".", "..") and not os.path.islink(child)
                    pending.append((child if is_plain else os.path.realpath(child), depth + 1))
