"""Choosing where a box's copies of its `bind_cow` folders go, for Landlock, which can't put a folder at another's path.

Nothing here changes the host. `Volumes.make_copies` makes them, once the policy has passed its checks.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import NamedTuple

from governor._changes.ending import copies_folder
from governor._git.layout import linked_worktree
from governor._isolation.owner import owner_of
from governor._policy.binds import holds
from governor._protocol.specs import BoxSpec
from governor._store.holder import Holder
from governor._store.manifest import Manifest
from governor._store.store import Store


class Copies(NamedTuple):
    paths: dict[str, str]  # The path of the copy of each of the host's folders.
    rewritten: dict[str, dict[str, str]]  # For each folder: new contents for the files that link a worktree.
    owner: tuple[int, int] | None  # Whom the commands act as, if not the caller. The copies are then outside the store.


def plan_copies(spec: BoxSpec, stand_ins: dict[str, str]) -> Copies:
    assert spec.store
    policy = spec.policy
    store = Store(spec.store)
    snapshot = Holder(store, spec.snapshot).load() if spec.snapshot else None
    writable = [stand_ins.get(os.path.realpath(path), path) for path in policy.writable]
    owner = owner_of(writable) if policy.as_owner else None
    if owner and owner[0] == 0:
        owner = None
    parent = copies_folder(spec.id) if owner else store.holder("boxes", spec.id).path

    binds = [os.path.realpath(path) for path in policy.bind_cow]
    linked = linked_worktrees(binds, snapshot)
    folders = dict.fromkeys([*binds, *(common for common, _ in linked.values())])
    tops = [folder for folder in folders if not any(holds(other, folder) for other in folders.keys() - {folder})]
    copies = {top: f"{parent}/copy-{at}/{os.path.basename(top)}" for at, top in enumerate(tops)}
    rewritten: dict[str, dict[str, str]] = {top: {} for top in tops}
    for bind, (common, own) in linked.items():
        if bind in copies and common in copies:
            rewritten[bind][".git"] = f"gitdir: {copies[common]}{own[len(common) :]}\n"
            rewritten[common][f"{own[len(common) + 1 :]}/gitdir"] = f"{copies[bind]}/.git\n"
    return Copies(copies, rewritten, owner)


def linked_worktrees(binds: Iterable[str], snapshot: Manifest | None) -> dict[str, tuple[str, str]]:
    """For each bind that is one: its repository's git folder, and its own folder in that."""
    stored = snapshot.volumes if snapshot else {}
    found = {}
    for bind in binds:
        volume = stored.get(bind)
        if volume and volume.repository:
            found[bind] = (volume.repository, f"{volume.repository}/{volume.own_git_folder}")
        elif not volume:
            worktree = linked_worktree(bind)
            if worktree:
                found[bind] = worktree
    return found
