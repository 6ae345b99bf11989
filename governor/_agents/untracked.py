"""Finding the files in a checkout that have one of some names, such as `.env`, and that git doesn't track."""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Iterator, Sequence

from governor._isolation.bubblewrap.tracked import checkout_above, tracked_among
from governor._linux.files import entries_of
from governor._policy.binds import holds

# What these hold is git's own or was published by others, and they are often most of a checkout.
_NOT_SEARCHED = (".git", "node_modules", "site-packages")


def untracked_files(folder: str, names: Sequence[str]) -> list[str]:
    """Real paths. `folder` must be one too, and each name may be a glob."""
    by_checkout: dict[str | None, list[str]] = {}
    for path in set(_files_named(folder, names)):
        by_checkout.setdefault(checkout_above(path), []).append(path)
    untracked = by_checkout.pop(None, [])
    for checkout, paths in by_checkout.items():
        assert checkout
        tracked = set(tracked_among(checkout, [os.path.relpath(path, checkout) for path in paths]))
        untracked += [path for path in paths if os.path.relpath(path, checkout) not in tracked]
    return sorted(untracked)


def _files_named(top: str, names: Sequence[str]) -> Iterator[str]:
    """A symlink stands for its target. One that leads out of the folder shows nothing in a sandbox."""
    fits = re.compile("|".join(map(fnmatch.translate, names))).match
    pending = [top]
    while pending:
        for entry in entries_of(pending.pop()):
            if entry.is_dir(follow_symlinks=False):
                if entry.name not in _NOT_SEARCHED:
                    pending.append(entry.path)
            elif fits(entry.name):
                real = os.path.realpath(entry.path)
                if holds(top, real) and os.path.isfile(real):
                    yield real
