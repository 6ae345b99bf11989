"""Finding the sandbox or the snapshot that an ID on the command line stands for, `last` included."""

from __future__ import annotations

import contextlib
import os

from governor._client.reviews import Review
from governor._client.sandbox_core import review_of
from governor._state import live
from governor._state.location import store_dir
from governor._store.store import Store
from governor._text.names import printable, quoted
from governor.cli import complain, selection
from governor.cli.last import LAST, live_id, live_ids_here, of_this_folder
from governor.errors import SandboxPolicyError
from governor.sandbox import Sandbox
from governor.snapshot import Snapshot, stored_snapshot

_SHOWN = "shown"  # A file of this name marks the snapshot that `diff last` took.


def work_named(word: str) -> Sandbox | Snapshot:
    if word == LAST and not _is_a_snapshots_name(word):
        return _last_work()
    return open_sandbox(word, may_be_snapshot=True) or _snapshot(word)


def review_for(work: Sandbox | Snapshot) -> Review:
    return review_of(work) if isinstance(work, Sandbox) else stored_snapshot(work).review()


def sandbox_named(word: str) -> Sandbox:
    found = open_sandbox(live_id(word))
    if not found:
        raise SandboxPolicyError(f"No open sandbox or live run has the id {quoted(word)}. `governor ps` lists them.")
    return found


def open_sandbox(word: str, may_be_snapshot: bool = False) -> Sandbox | None:
    """None if no live box has that id, or if it may be a snapshot's name and is one."""
    described = filter(None, map(live.read_description, live.stems()))
    found = selection.with_prefix(word, described) if word.strip() else None
    if not found or (may_be_snapshot and _is_a_snapshots_name(word)):
        return None
    if not any(run.status["run_id"] == found["run_id"] for run in live.live_runs()):
        return None  # Its keeper has died, so by now its changes are a snapshot.
    selection.check_attachable(found)
    return Sandbox.attach(found["run_id"])


def snapshots_here() -> list[Snapshot]:
    """Those of the current folder, or of one above it. The oldest comes first."""
    snapshots = Snapshot.list()
    ids = {manifest.id for manifest in of_this_folder([each for _, each in Store(store_dir()).snapshots()])}
    return [snapshot for snapshot in snapshots if snapshot.id in ids]


def note_shown(snapshot: Snapshot) -> None:
    """Remember which snapshot `diff last` took in this folder."""
    for each in snapshots_here():
        with contextlib.suppress(FileNotFoundError):
            if each == snapshot:
                os.close(os.open(f"{stored_snapshot(each).folder}/{_SHOWN}", os.O_WRONLY | os.O_CREAT, 0o600))
            else:
                os.unlink(f"{stored_snapshot(each).folder}/{_SHOWN}")


def note_landed(work_id: str) -> None:
    """That review is over, so it no longer stands in the way of the next `apply last`."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(f"{store_dir()}/snapshots/{work_id}/{_SHOWN}")


def check_was_shown(snapshot: Snapshot, command: str) -> None:
    """Work that arrived after the user's review must not land in the place of what they saw."""
    for each in snapshots_here():
        if each != snapshot and os.path.exists(f"{stored_snapshot(each).folder}/{_SHOWN}"):
            raise SandboxPolicyError(
                f"`diff last` showed {each.id}, and the newer snapshot {snapshot.id} has appeared since. Run "
                f"`governor {command} {each.id}` for the one that you saw, or `governor diff last` again."
            )


def _is_a_snapshots_name(word: str) -> bool:
    return any(word == snapshot.name for snapshot in Snapshot.list())


def _last_work() -> Sandbox | Snapshot:
    """Return the newest snapshot of the current folder or, if it has none, its live run."""
    snapshots = snapshots_here()
    live_ids = live_ids_here()
    if snapshots:
        complain(f"last is {snapshots[-1].id}.")
        if live_ids:
            complain(f"That is a snapshot. For the work that is still going on here, name {' or '.join(live_ids)}.")
        return snapshots[-1]
    if not live_ids:
        raise SandboxPolicyError(
            f"`last` stands for the newest work on the current folder, and {printable(os.getcwd())} has none. "
            "See `governor snapshots` and `governor ps`."
        )
    return sandbox_named(LAST)


def _snapshot(word: str) -> Snapshot:
    try:
        return Snapshot.get(word)
    except SandboxPolicyError as error:
        if not str(error).startswith("No snapshot"):
            raise
    raise SandboxPolicyError(
        f"No open sandbox and no snapshot has the id {quoted(word)}, and neither has a live run. One that ends with no "
        "changes leaves no snapshot. See `governor snapshots` and `governor ps`."
    )
