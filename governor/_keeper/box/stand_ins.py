"""Planning a view with other folders in the place of some of the policy's `bind_cow` folders."""

from __future__ import annotations

import os

from governor import errors
from governor._git.layout import linked_worktree
from governor._policy.binds import moved
from governor._protocol.specs import BoxSpec
from governor._text.names import printable


def with_copies(spec: BoxSpec, copies: dict[str, str]) -> BoxSpec:
    """For Landlock: as if the copies had been bound, and named wherever their originals were."""

    def in_copy(path: str) -> str:
        real = os.path.realpath(path)
        return path if moved(real, copies) == real else moved(real, copies)

    policy = spec.policy
    inner = next((path for path in policy.bind_rw if in_copy(path) != path), None)
    if inner:
        raise errors.SandboxNotAvailable(
            f"Landlock can't put {printable(inner)} inside the copy of a bind_cow folder. Leave it out of bind_rw, "
            "or use bubblewrap."
        )
    writable = tuple(dict.fromkeys((*map(in_copy, policy.bind_cow), *copies.values(), *policy.bind_rw)))
    return spec._replace(
        policy=policy._replace(bind_cow=(), bind_rw=writable, bind_ro=tuple(map(in_copy, policy.bind_ro))),
        folder=spec.folder and in_copy(spec.folder),
        callers_folder=spec.callers_folder and in_copy(spec.callers_folder),
    )


def stand_ins_for(spec: BoxSpec) -> dict[str, str]:
    """For each of a snapshot's folders that the host no longer has: the layer with the first copy of that folder."""
    if not (spec.store and spec.snapshot and spec.policy.bind_cow):
        return {}
    from governor._store.holder import Holder
    from governor._store.store import Store

    store = Store(spec.store)
    volumes = Holder(store, spec.snapshot).load().cow_volumes()
    on_host = {folder for folder in map(os.path.realpath, spec.policy.bind_cow) if os.path.isdir(folder)}
    on_host.update([worktree[0] for worktree in map(linked_worktree, on_host) if worktree])
    return {folder: store.files_of(volume.base[0]) for folder, volume in volumes.items() if folder not in on_host}


def with_stand_ins(spec: BoxSpec, stand_ins: dict[str, str]) -> BoxSpec:
    """For a snapshot of folders that the host no longer has: bwrap binds a stand-in at the place of each."""
    if not stand_ins:
        return spec
    policy = spec.policy
    places = {os.path.realpath(path): place for path, place in policy.bind_at}
    kept = [(path, place) for path, place in policy.bind_at if os.path.realpath(path) not in stand_ins]
    added = [(stand_in, places.get(folder, folder)) for folder, stand_in in stand_ins.items()]
    folders = [stand_ins.get(os.path.realpath(path), path) for path in policy.bind_cow]
    return spec._replace(
        policy=policy._replace(
            bind_cow=tuple(dict.fromkeys([*folders, *stand_ins.values()])),
            bind_at=(*kept, *added),
            hide_if_bound=policy.hide,  # The base has nothing of what they hid.
        )
    )
