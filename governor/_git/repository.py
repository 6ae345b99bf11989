"""One guarded git folder: what it held at the last check, and mending it from that."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field

from governor._files.owned import File, OwnedFolder
from governor._git import programs, records
from governor._git.kept_objects import KeptObjects, Stamps, object_files
from governor._git.layout import path_in
from governor._git.leases import Leases

_FOLDERS = ("", "objects", "objects/pack", "refs")
# git can make these again, but fails on one that doesn't start as it should.
_REBUILT = {"index": b"DIRC", "objects/info/commit-graph": b"CGPH", "objects/pack/multi-pack-index": b"MIDX"}
_MOST_WATCHED_REFS = 50


@dataclass
class GuardedRepository:
    folder: OwnedFolder
    store_path: str
    roots: list[str]  # All that the agent can write.
    files: records.Records = field(default_factory=dict)
    included: programs.Included = field(default_factory=dict)
    objects: Stamps = field(default_factory=dict)
    is_users: bool = True  # False if it appeared while the box had a process.

    @property
    def _store(self) -> KeptObjects:
        return KeptObjects(self.store_path, self.folder)

    def accept(self, leases: Leases | None = None) -> None:
        """Take the repository as it is now for the user's own."""
        files = records.read(self.folder)  # Refs come first, so that the objects which they name are there.
        objects = object_files(self.folder)
        self._store.take(objects, leases)
        self._remember(files, programs.read_included(self.folder, files, self.roots), objects)

    def watched(self) -> list[str]:
        """The paths whose status changes when there is something to check. git changes a ref by a rename."""
        names = {*records.SINGLE, *records.TREES, "index", "objects", *self.folder.entries("objects")}
        names |= set(self.folder.entries("objects/pack"))
        names |= {name for name, status in self.folder.walk("refs").items() if stat.S_ISDIR(status.st_mode)}
        refs = [name for name in self.files if name.startswith("refs/")]
        names |= self.files.keys() - sorted(refs)[_MOST_WATCHED_REFS:]
        for entry in records.worktrees(self.folder):
            names |= {f"{entry}/{name}" for name in ("HEAD", "commondir", "config.worktree", "modules")}
        return [*map(self.folder.path, names), *self.included]

    def mend(self) -> Iterator[str]:
        """Yields what it did, as the rest of a sentence that starts with `protect_git`."""
        folder = self.folder
        yield from self._restore_files()
        now = records.read(folder)
        included = programs.read_included(folder, now, self.roots)
        os.makedirs(self.store_path, exist_ok=True)
        done = list(programs.disarm(folder, now, self.files, (included, self.included), f"{self.store_path}/draft"))
        yield from done
        if done:
            now = records.read(folder)
            included = programs.read_included(folder, now, self.roots)
        objects = object_files(folder)
        yield from self._store.move_damaged_aside(objects, self.objects)
        self._store.take({name: stamp for name, stamp in objects.items() if name not in self.objects})
        if done := list(self._restore_history(now, objects)):
            yield from done
            now |= {name: file for name, file in records.read(folder).items() if name.startswith("refs/governor/")}
            self._store.take(objects := object_files(folder))
        self._remember(now, included, objects)

    def _remember(self, files: records.Records, included: programs.Included, objects: Stamps) -> None:
        self.files, self.included, self.objects = files, included, objects
        for entry in ("", *records.worktrees(self.folder)):
            self._store.take_index(os.path.join(entry, "index"))

    def _restore_files(self) -> Iterator[str]:
        folder, before = self.folder, self.files
        known = {"", *before, *self.objects}
        for name in list(known):
            while name := os.path.dirname(name):
                known.add(name)
        if [name for name in sorted(known) if self._is_closed(name) and folder.give_access(name)]:
            yield f"made the files in {folder.path()} readable again"
        is_wrecked = not (folder.is_folder("objects") and folder.is_folder("refs") and folder.status("HEAD"))
        for name in _FOLDERS:
            if (status := folder.status(name)) and not stat.S_ISDIR(status.st_mode) and name in known:
                yield f"moved {folder.path(name)}, which was no longer a folder, to {folder.move_aside(name)}"
            if not folder.status(name):
                folder.make(name)
        now = records.read(folder)
        for name in [name for name in now if now[name] != before.get(name)]:
            is_sound = records.is_sound(name, now[name])
            if name in before and not (is_sound and (name != "config" or self._still_opens(now[name]))):
                aside = folder.move_aside(name, programs.ASIDE)
                folder.write(name, *before[name])
                yield f"restored {folder.path(name)}, which git could not read, and moved that to {aside}"
            elif not is_sound and now[name].content and name in ("packed-refs", "shallow"):
                yield f"moved {name}, which git could not read, to {folder.move_aside(name, programs.ASIDE)}"
        tips = records.tips(now)
        missing = [name for name in before if name not in now and name not in tips]
        for name in missing:
            if name in ("config", "shallow", "objects/info/alternates") or is_wrecked:
                is_needed = is_wrecked or name == "config" or self.objects.keys() >= object_files(folder).keys()
                if is_needed and not name.startswith("worktrees/"):
                    folder.write(name, *before[name])
                    yield f"restored the repository in {folder.path()}"
        for name, signature in _REBUILT.items():
            if (status := folder.status(name)) and stat.S_ISREG(status.st_mode):
                with folder.open(name) as file:
                    is_sound = file.read(len(signature)) == signature
                if not is_sound:
                    yield f"moved {name}, which git could not read, to {folder.move_aside(name, programs.ASIDE)}"
        if is_wrecked:
            if not folder.status("hooks"):
                folder.make("hooks")
            self._store.restore_index("index")
            yield f"restored the repository in {folder.path()}"
        yield from self._restore_worktrees(missing)

    def _still_opens(self, config: File) -> bool:
        """Whether git would take the repository, with that config, for what it was."""
        was, would_be = (self._store.layout_under(each.content) for each in (self.files["config"], config))
        if not was or would_be == was:
            return True
        return bool(
            would_be and would_be.is_bare == was.is_bare and os.path.isdir(self.folder.path(would_be.work_tree))
        )

    def _is_closed(self, name: str) -> bool:
        """A quick look, which may follow a link, to spare most files the careful one."""
        try:
            mode = os.lstat(self.folder.path(name)).st_mode
        except OSError:
            return False
        return mode & 0o500 != 0o500 if stat.S_ISDIR(mode) else not mode & 0o400

    def _restore_worktrees(self, missing: list[str]) -> Iterator[str]:
        essential = (re.fullmatch(r"(worktrees/[^/]+)/(HEAD|gitdir|commondir)", name) for name in missing)
        for entry in {match[1] for match in essential if match}:
            if not (pointer := self.files.get(f"{entry}/gitdir")) or b"\0" in pointer.content:
                continue
            dot_git = self.folder.at(entry).path(os.fsdecode(pointer.content).rstrip("\r\n"))
            if path_in(dot_git, prefix="gitdir: ") == self.folder.path(entry):
                for name in missing:
                    if name.startswith(entry + "/"):
                        self.folder.write(name, *self.files[name])
                self._store.restore_index(f"{entry}/index")
                yield f"restored the entry of the worktree {os.path.dirname(dot_git)}"

    def _restore_history(self, now: records.Records, objects: Stamps) -> Iterator[str]:
        old_tips, tips = records.tips(self.files), set(records.tips(now).values())
        left = {tip: name for name, tip in old_tips.items() if tip not in tips}
        has_lost_files = not self.objects.keys() <= objects.keys()
        old_border, border = (records.border(each) for each in (self.files, now))
        if not left and not has_lost_files and border <= old_border:
            return
        self._store.prepare(known := dict(self.files))
        # A shallow fetch sets a new border. git must stop there only if we lack what lies behind it.
        behind = self._store.parents_of(border - old_border)
        if stops := old_border | border - behind.keys():
            known["shallow"] = File(0o644, "".join(f"{commit}\n" for commit in stops).encode())
            self._store.prepare(known)
        lost = self._store.unreachable(left, tips) if left else set()
        for parent in {parent for parents in behind.values() for parent in parents} - tips:
            left[parent] = "shallow"
            lost.add(parent)
        if has_lost_files and (count := self._store.restore(tips | lost, objects, known)):
            yield f"restored {count} missing object{'s' * (count > 1)} in {self.folder.path()}"
        for tip in sorted(lost):
            short = re.sub(r"[^\w/-]", "-", left[tip].removeprefix("refs/").removeprefix("governor/"))
            name = f"refs/governor/{short.removesuffix('-' + tip[:12])}-{tip[:12]}"
            self.folder.write(name, stat.S_IFREG | 0o644, f"{tip}\n".encode())
            which = "a shallow fetch has cut off" if left[tip] == "shallow" else f"{left[tip]} no longer leads to"
            yield f"saved the commits that {which} as {name}"
