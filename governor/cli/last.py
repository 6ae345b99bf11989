"""What `last` stands for in a command on a live run: the only run or sandbox that works in the current folder."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from governor._state import live
from governor._state.location import store_dir
from governor._text.names import printable
from governor.cli import complain
from governor.errors import SandboxPolicyError

if TYPE_CHECKING:
    from governor._store.manifest import Manifest

LAST = "last"


def live_id(word: str) -> str:
    """Return the word as it is, unless it is `last`. Then return the id that it stands for, and tell the user."""
    if word != LAST:
        return word
    ids = live_ids_here()
    if not ids:
        raise SandboxPolicyError(
            f"`last` stands for the live run of the current folder, and {printable(os.getcwd())} has none. "
            "`governor ps` lists the live runs, and `governor history` the past ones."
        )
    if len(ids) > 1:
        raise SandboxPolicyError(f"Several runs or sandboxes work in this folder. Name one of them: {', '.join(ids)}.")
    complain(f"last is {ids[0]}.")
    return ids[0]


def live_ids_here() -> list[str]:
    """Return the live runs and sandboxes that were started in the current folder, or have it in a `bind_cow`."""
    from governor._store.store import Store  # It is slow to import, and most commands are given an id.

    folders = {run.status["run_id"]: run.status.get("folder") for run in live.live_runs()}
    started_here = {run_id for run_id, folder in folders.items() if folder == os.getcwd()}
    manifests = [manifest for manifest in Store(store_dir()).manifests() if manifest.id in folders]
    return sorted(started_here | {manifest.id for manifest in of_this_folder(manifests)})


def of_this_folder(manifests: list[Manifest]) -> list[Manifest]:
    """Return those of the current folder or, failing that, of the nearest one above it that has any.

    A folder that has been moved is known by its identity.
    """
    from governor._changes.checkouts import folders_up_from, identity_of

    for folder in folders_up_from(os.getcwd()):
        identity = identity_of(folder)
        found = [
            manifest
            for manifest in manifests
            for key, volume in manifest.cow_volumes().items()
            if (volume.identity == identity if volume.identity else key == folder)
        ]
        if found:
            return found
    return []
