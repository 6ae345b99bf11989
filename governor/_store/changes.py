"""Listing, showing and applying the changes that a snapshot or a live box holds."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict

from governor._files.trees import ancestors
from governor._store.comparison import NOTHING, Applied, Comparison, Step, fingerprint
from governor._store.layout import Holder, Manifest, Volume
from governor._store.owners import Owners
from governor._store.patch import patch_of
from governor._store.repositories import Repository, repositories_of
from governor._store.writing import write_steps
from governor._values.folders import holds
from governor._values.names import printable
from governor.errors import ApplyConflict, SandboxPolicyError

Listed = list[tuple[str, str]]  # The host's path and the kind of each change.


def applied_in(holder: Holder) -> dict[str, Applied]:
    return {folder: Applied(**fields) for folder, fields in (holder.read("applied") or {}).items()}


def save_applied(holder: Holder, applied: dict[str, Applied]) -> None:
    holder.write("applied", {folder: asdict(each) for folder, each in applied.items()})


class Changes:
    """`volumes` has each `bind_cow` folder with all of its layers, a live box's top one included."""

    def __init__(self, holder: Holder, manifest: Manifest, volumes: dict[str, Volume]) -> None:
        self._holder, self._manifest, self._volumes = holder, manifest, volumes
        # What a sandbox has applied is no longer its change. A snapshot can be applied again after the user's revert.
        self._settles = os.path.basename(os.path.dirname(holder.path)) == "boxes"

    def listed(self) -> Listed:
        with self._compared() as comparisons:
            return sorted(change for each in comparisons for change in _listed(each, each.steps))

    def are_any(self) -> bool:
        """A moved ref counts too."""
        with self._compared() as comparisons:
            return any(
                _listed(each, each.steps) or next(repositories_of(each, self._holder.path), None)
                for each in comparisons
            )

    def patch(self, bind: str | None) -> bytes:
        binds = self._manifest.bind_cow
        if bind is None and len(binds) > 1:
            raise SandboxPolicyError(f"A patch is for one folder. Name one of these: {printable(', '.join(binds))}.")
        if bind is not None and (bind := self._on_host(bind)) not in binds:
            raise SandboxPolicyError(f"{printable(bind)} is not itself in bind_cow. Name the whole folder.")
        with self._compared() as comparisons:
            chosen = (each for each in comparisons if each.folder == (bind or binds[0]))
            return b"".join(patch_of(each, self._holder.path) for each in chosen)

    def apply(self, paths: list[str] | None, force: bool) -> Listed:
        tops = None if paths is None else list(map(self._on_host, paths))
        with ExitStack() as locks:
            for folder in sorted(self._volumes):  # Of two forks that apply at once, the second must see the first.
                with self._explaining(folder):
                    locks.callback(os.close, fd := os.open(folder, os.O_RDONLY))
                with contextlib.suppress(OSError):
                    fcntl.flock(fd, fcntl.LOCK_EX)
            with self._compared(anew=tops if force else None) as comparisons:
                work = [(each, _chosen(each, tops), self._repositories(each, tops)) for each in comparisons]
                for top in tops or ():
                    is_changed = any(_is_among(each, step.path, [top]) for each, steps, _ in work for step in steps)
                    was_applied = any(
                        _is_among(each, path, [top]) for each in comparisons for path in each.applied.written
                    )
                    if not (is_changed or was_applied or os.path.lexists(top) or "/.git" in top):
                        raise SandboxPolicyError(f"Nothing at or below {printable(top)} has changed. Check the path.")
                _refuse_conflicts(work, force)
                self._write(work)
                return sorted(change for each, steps, _ in work for change in _listed(each, steps))

    def _write(self, work: list[tuple[Comparison, list[Step], list[Repository]]]) -> None:
        """What is about to be written is recorded first, so that a second try can tell it from the user's work."""
        if root_ids := self._manifest.root_ids:
            owners = Owners(root_ids)
            for node in (node for each, _, _ in work for _, node in each.root.walk()):
                node.entry = node.entry and owners.as_roots(node.entry)
        applied = applied_in(self._holder) | {each.folder: each.applied for each, _, _ in work}
        intended = {each.folder: _fingerprints(steps, repositories) for each, steps, repositories in work}
        for each, _, _ in work:
            each.applied.begun |= intended[each.folder]
        save_applied(self._holder, applied)
        repositories = [repository for _, _, found in work for repository in found]
        for repository in (one for one in repositories if not one.is_new):
            repository.add_objects()
        for each, steps, _ in work:
            write_steps(each.host, steps)
        for repository in repositories:
            if repository.is_new:
                repository.add_objects()
            repository.move_refs()
        for each, _, _ in work:
            for path, wanted in list(each.applied.begun.items()):
                if path in intended[each.folder] or fingerprint(each.host, path, each.host.entry(path)) == wanted:
                    each.applied.written[path] = each.applied.begun.pop(path)
                    if self._settles:
                        each.applied.settled[path] = wanted
                    else:
                        each.applied.settled.pop(path, None)
        save_applied(self._holder, applied)

    def _repositories(self, comparison: Comparison, tops: list[str] | None) -> list[Repository]:
        """A linked worktree's repository goes along with the whole of a bind."""
        if comparison.worktree is not None and tops is not None:
            tops = None if any(holds(top, bind) for top in tops for bind in self._manifest.bind_cow) else []
        comparison.git_folders = [path for path in comparison.git_folders if _is_among(comparison, path, tops)]
        return list(repositories_of(comparison, self._holder.path))

    def _on_host(self, path: str) -> str:
        """It may be the path inside the sandbox. A relative one starts at the first bind."""
        manifest = self._manifest
        path = os.path.normpath(os.path.join(*manifest.bind_cow[:1], path))
        choices = [path, os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))]
        choices += [host + path[len(inside) :] for host, inside in manifest.bind_at.items() if holds(inside, path)]
        choices += [os.path.realpath(path)]
        for choice in choices:
            if any(holds(bind, choice) for bind in manifest.bind_cow):
                return choice
        raise SandboxPolicyError(
            printable(f"{path} is in no folder of bind_cow, which has {', '.join(manifest.bind_cow) or 'none'}.")
        )

    @contextlib.contextmanager
    def _compared(self, anew: list[str] | None = None) -> Iterator[list[Comparison]]:
        """Below the paths in `anew`, what has been applied before counts as a change again."""
        applied, comparisons = applied_in(self._holder), []
        with ExitStack() as trees:
            for folder, volume in self._volumes.items():
                if volume.layers or folder in applied:
                    with self._explaining(folder):
                        known = applied.get(folder, Applied())
                        for path in list(known.settled) if anew else ():
                            if any(holds(top, os.path.join(folder, path)) for top in anew or ()):
                                del known.settled[path]
                        comparisons.append(
                            Comparison(self._holder.store, folder, volume, known, self._manifest.hide, trees)
                        )
            yield comparisons

    @contextlib.contextmanager
    def _explaining(self, folder: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            self._holder.load()
            if os.path.isdir(folder):
                raise
            raise SandboxPolicyError(
                f"These are changes to {printable(folder)}, which is gone. Put that folder back, or discard them."
            ) from None


def _listed(comparison: Comparison, steps: list[Step]) -> Listed:
    return [(os.path.join(comparison.folder, step.path), step.kind) for step in steps if step.is_listed]


def _is_among(comparison: Comparison, path: str, tops: list[str] | None) -> bool:
    return tops is None or any(holds(top, os.path.join(comparison.folder, path)) for top in tops)


def _chosen(comparison: Comparison, tops: list[str] | None) -> list[Step]:
    """The steps at or below the paths, and the folders that have to be made for them."""
    steps = [step for step in comparison.steps if _is_among(comparison, step.path, tops)]
    made = [step.path for step in steps if step.node and step.is_listed]
    made += [path for path in comparison.git_folders if _is_among(comparison, path, tops)]
    needed, wanted = {folder for path in made for folder in ancestors(path)}, {step.path for step in steps}
    return [
        step
        for step in comparison.steps
        if (step.path in wanted and (step.is_listed or not step.node))
        or (step.path in needed and not (step.on_host and step.on_host.is_folder))
    ]


def _refuse_conflicts(work: list[tuple[Comparison, list[Step], list[Repository]]], force: bool) -> None:
    paths = [
        os.path.join(each.folder, step.path)
        for each, steps, _ in work
        for step in steps
        if (step.node and step.is_blocked) or (not force and each.conflicts(step))
    ]
    if not force:
        paths += [path for _, _, repositories in work for one in repositories for path in one.conflicts]
    if paths:
        raise ApplyConflict(sorted(paths), was_forced=force)


def _fingerprints(steps: list[Step], repositories: list[Repository]) -> dict[str, str]:
    found = {
        step.path: fingerprint(step.node.tree, step.path, step.node.entry) if step.node else NOTHING for step in steps
    }
    return found | {key: value for repository in repositories for key, value in repository.fingerprints.items()}
