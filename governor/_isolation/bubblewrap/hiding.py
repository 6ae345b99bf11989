"""`hide`: finding the files that a pattern names, and covering them."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

from governor._isolation.bubblewrap.mounts import BINDS, BLANK, SEALED, MountsDraft, parents_of
from governor._isolation.bubblewrap.tracked import refuse_tracked
from governor._isolation.links import refusal
from governor._linux.files import entries_of
from governor._policy.hidden import matches
from governor._policy.links import link_out_of
from governor._protocol.specs import Policy
from governor.errors import SandboxPolicyError


def hide(mounts: MountsDraft, policy: Policy) -> tuple[set[str], set[str]]:
    """Returns the hidden paths of the sandbox, and the host's paths at which a new file must be hidden too."""
    search = _Search({source for kind, source in mounts.table.values() if kind in BINDS}, policy.writable)
    found: set[str] = set()
    for pattern in policy.hide:
        search.has_entered_view = False
        found.update(search.matching(pattern))
        if not search.has_entered_view and pattern not in policy.hide_if_bound:
            raise SandboxPolicyError(
                f"hide: {pattern} is in none of the binds, so it would hide nothing. "
                "Write the path as it is on the host, or take it out of hide (--hide)."
            )
    hidden, covered = set(), []
    for path in sorted(found):  # A folder comes before what is in it, which is then no longer in view.
        for place in mounts.places_of(path):
            mounts.remove_below(place)
            mounts.cover(place, SEALED if os.path.isdir(path) else BLANK)
            hidden.add(place)
            covered.append(path)
    for path, link in search.redirected.items():
        if mounts.places_of(path):  # Neither covering it nor leaving it readable would be safe.
            raise refusal("hide", link, link)
    refuse_tracked(mounts, covered)
    return hidden, {*covered, *search.named}


def matches_in(folder: str, patterns: Sequence[str]) -> set[str]:
    """The real paths that the patterns would hide if this folder were the only bind. Some may lie outside it."""
    search = _Search({folder}, ())
    return {path for pattern in patterns for path in search.matching(pattern)}


class _Search:
    """A walk over the host's files that goes only where the view is, or where it can still be reached."""

    def __init__(self, sources: set[str], writable_binds: Sequence[str]) -> None:
        self._writable_binds = writable_binds
        self._sources = sources
        self._approaches = {parent for source in self._sources for parent in parents_of(source)}
        self.has_entered_view = False
        self.named: set[str] = set()  # The symlinks that matched, and the paths that a pattern spells out in full.
        self.redirected: dict[str, str] = {}  # The matches behind a symlink out of a writable bind, with that link.

    def matching(self, pattern: str) -> Iterator[str]:
        """Real paths. `**` stands for any number of folders, and doesn't follow symlinks."""
        parts = [part for part in pattern.split("/") if part]
        while parts and parts[-1] == "**":  # To hide all in a folder is to hide the folder.
            parts.pop()
        if parts and not any(sign in part for part in parts if part != "**" for sign in "*?"):
            folder, name = os.path.split("/" + "/".join(part for part in parts if part != "**"))
            if not link_out_of(self._writable_binds, folder):
                self.named.add(os.path.normpath(os.path.join(os.path.realpath(folder), name)))
        pending, seen = [("/", 0, "")], set()
        while pending:
            path, depth, link_out = step = pending.pop()
            if step in seen:
                continue
            seen.add(step)
            is_in_view = not self._sources.isdisjoint((path, *parents_of(path)))
            self.has_entered_view |= is_in_view
            if depth == len(parts):
                if link_out:
                    self.redirected[path] = link_out
                else:
                    yield path
                continue
            part, is_worth_listing = parts[depth], is_in_view or path in self._approaches
            if part == "**":
                below = entries_of(path) if is_worth_listing else []
                pending += [(entry.path, depth, link_out) for entry in below if entry.is_dir(follow_symlinks=False)]
                pending.append((path, depth + 1, link_out))
                continue
            names = [part]  # Taken as typed too, since `[id]` is a common name for a folder.
            if is_worth_listing and any(sign in part for sign in "*?["):
                names += [entry.name for entry in entries_of(path) if matches(part, entry.name)]
            for name in names:
                if not os.path.exists(child := os.path.join(path, name)):
                    continue
                if name not in (".", "..") and not os.path.islink(child):
                    pending.append((child, depth + 1, link_out))
                    continue
                if depth + 1 == len(parts) and not link_out and os.path.islink(child):
                    self.named.add(child)
                link = link_out or link_out_of(self._writable_binds, child) or ""
                pending.append((os.path.realpath(child), depth + 1, link))
