"""What a build starts from, and a note of what came of it, so that the same build needn't run twice."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Sequence
from typing import NamedTuple

from governor._files.trees import Tree, ancestors
from governor._images import catalog
from governor._images.export import key_of
from governor._isolation.bubblewrap.hiding import matches_in
from governor._policy.binds import holds
from governor._policy.images import checked_name
from governor._protocol.specs import Image
from governor._store.disk import write_whole
from governor._store.store import Store
from governor._text.names import printable
from governor.errors import SandboxPolicyError

_SECOND_NS = 10**9


class Inputs(NamedTuple):
    context: str  # Its real path.
    dockerfile: str  # Its text.
    ignored: str  # The text of the ignore file that applies.
    arguments: dict[str, str]
    hidden: list[str]  # The paths in the context that the build must not see, relative to it.
    options: tuple[str, ...] = ()  # These are buildah's, such as `--target`.
    digest: str | None = None  # For a context that came as a tar file and is unpacked anew each time: that file's.

    @property
    def identity(self) -> str:
        """It is the same for two builds of one context."""
        return self.digest or self.context


class Note(NamedTuple):
    """The last build of one Dockerfile, in one context and with the same arguments."""

    stamp: str | None = None
    bases: dict[str, str] = {}  # The `key_of` each image that it used, by name.  # noqa: RUF012 - it is never changed
    image_id: str | None = None

    def stored_bases(self) -> dict[str, Image]:
        found = {name: catalog.find(checked_name(name)) for name in self.bases}
        return {name: image for name, image in found.items() if image}

    def holds_for(self, stamp: str | None, bases: dict[str, Image]) -> bool:
        keys = {name: key_of(image) for name, image in bases.items()}
        return stamp is not None and stamp == self.stamp and keys == self.bases


def hidden_in(context: str, patterns: Sequence[str], store: Store) -> list[str]:
    """The store is hidden too, or a build in a folder that holds it would copy its own copy."""
    found = matches_in(context, patterns)
    if any(holds(path, context) for path in found):
        raise SandboxPolicyError(
            f"The policy hides all of the build's context, {printable(context)}. Take it out of hide (--hide)."
        )
    found.add(os.path.realpath(store.path))
    inside = {os.path.relpath(path, context) for path in found if holds(context, path)}
    return sorted(path for path in inside if inside.isdisjoint(ancestors(path)))


def stamp_of(inputs: Inputs, program: str) -> str | None:
    """It differs once the inputs or the program have changed. None if a change could still go unnoticed."""
    status = os.stat(program)
    named = inputs._replace(context=inputs.identity)
    digest = hashlib.sha256(ascii((named, status.st_ino, status.st_ctime_ns)).encode())
    if inputs.digest:
        return digest.hexdigest()
    now_ns = time.time_ns()
    with Tree(inputs.context, may_unlock=False) as tree:
        for path, entry in tree.walk(skipped=set(inputs.hidden)):
            # Where a file system keeps whole seconds, two changes that close together leave the same times.
            if entry.ctime_ns % _SECOND_NS == 0 and now_ns - entry.ctime_ns < 2 * _SECOND_NS:
                return None
            facts = [entry.mode] if entry.is_folder else entry.stamp
            digest.update(ascii((path, facts)).encode())
    return digest.hexdigest()


def read_note(store: Store, inputs: Inputs) -> Note:
    with contextlib.suppress(FileNotFoundError, ValueError), open(_note_path(store, inputs), "rb") as file:
        return Note(**json.load(file))
    return Note()


def write_note(store: Store, inputs: Inputs, note: Note) -> None:
    path = _note_path(store, inputs)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    write_whole(path, json.dumps(note._asdict()).encode())


def _note_path(store: Store, inputs: Inputs) -> str:
    key = ascii((inputs.identity, inputs.dockerfile, sorted(inputs.arguments.items()), *inputs.options))
    return f"{store.path}/builds/notes/{hashlib.sha256(key.encode()).hexdigest()}.json"
