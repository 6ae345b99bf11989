"""What `run` and `open` start from: the snapshot that `--from` names, and the folder that the user is in."""

from __future__ import annotations

import argparse
import os
import sys
from typing import TYPE_CHECKING

from governor._client.request import image_named
from governor._client.steps import drive
from governor._policy.binds import holds, home_within
from governor._protocol.specs import Image
from governor._text import warnings
from governor._text.names import printable
from governor.errors import SandboxNotAvailable, SandboxPolicyError
from governor.policy import SandboxPolicy, isolates, writable_binds

if TYPE_CHECKING:  # The store's modules are slow to import, and most runs need none of them.
    from governor._client.stored_snapshot import StoredSnapshot


def add_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--from",
        dest="snapshot",
        metavar="ID",
        help="go on from the files of an ended run, a snapshot or last, by default with its image and --cow",
    )


def chosen(word: str | None, policy: SandboxPolicy) -> tuple[SandboxPolicy, StoredSnapshot | None]:
    """The snapshot that `--from` names, and the policy that fits it. It warns of what the sandbox won't see."""
    snapshot = None
    if word is not None:
        snapshot = _snapshot_named(word)
        policy = snapshot.fitted(_with_defaults_of(snapshot, policy))
        for note in drive(snapshot.review().drift()).notes if snapshot.bind_cow else ():
            warnings.say(note)
    _tell_of_repository_above(policy)
    return policy, snapshot


def image_for(policy: SandboxPolicy, snapshot: StoredSnapshot | None) -> Image | None:
    """A snapshot has its own image, whose name may have come to mean another since. Any other may need a pull."""
    stored = snapshot.manifest().image if snapshot else None
    if stored:
        return Image(**stored)
    return image_named(policy.image) if policy.image else None


def _snapshot_named(word: str) -> StoredSnapshot:
    if sys.platform != "linux":
        raise SandboxNotAvailable("--from needs Linux, as snapshots do.")
    from governor.cli.work_ids import work_named
    from governor.snapshot import Snapshot, stored_snapshot

    work = work_named(word)
    if not isinstance(work, Snapshot):
        raise SandboxPolicyError(
            f"--from: {work.id} has yet to end. To start from its files as they are now, "
            f"run `governor snapshot {work.id}` and name that snapshot."
        )
    return stored_snapshot(work)


def _with_defaults_of(snapshot: StoredSnapshot, policy: SandboxPolicy) -> SandboxPolicy:
    """Give the policy the snapshot's `bind_cow` folders and its image, where it names none itself."""
    if not isolates(policy):
        raise SandboxPolicyError("--from needs isolation. Leave out --profile, or name one such as workspace.")
    manifest = snapshot.manifest()
    if not policy.bind_cow:
        policy = policy.with_binds(cow=snapshot.bind_cow, with_home=True)
        moved = {path: manifest.bind_at[path] for path in snapshot.bind_cow if path in manifest.bind_at}
        policy = policy.replace(bind_at=dict(policy.bind_at) | moved)
    if manifest.image and not policy.image:
        policy = policy.replace(image=manifest.image["name"])
    return policy


def _tell_of_repository_above(policy: SandboxPolicy) -> None:
    """In a subfolder of a repository, the sandbox has the files but not the `.git` that lies above them."""
    try:
        folder = os.getcwd()
    except OSError:
        return
    if not any(holds(os.path.realpath(bind), folder) for bind in writable_binds(policy)):
        return
    top = folder
    while not (os.path.isfile(f"{top}/.git") or os.path.isfile(f"{top}/.git/HEAD")):
        if top == os.path.dirname(top):
            return
        top = os.path.dirname(top)
    binds = map(os.path.realpath, (*policy.bind_ro, *writable_binds(policy)))
    # A repository of dotfiles lies above every project, and the home folder is no place to start in.
    if not any(holds(bind, f"{top}/.git") for bind in binds) and not home_within(top):
        warnings.say(
            f"This is a subfolder of a git repository, so there is no git inside. For git, start in {printable(top)}."
        )
