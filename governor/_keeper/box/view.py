"""What a box's commands see of the files: the plan, the mounts that carry it out, and the private folders."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from governor import errors
from governor._isolation.base import Isolation, Plan
from governor._isolation.choice import check_before_copying, needs_scratch, plan_for
from governor._isolation.host import BoxPaths, Host
from governor._keeper.box.listing import BoxListing
from governor._keeper.box.stand_ins import stand_ins_for, with_copies
from governor._keeper.processes.site import Site
from governor._keeper.processes.starters import SpawnerLink
from governor._linux.disks import Disks, disks_behind
from governor._linux.spawn import Rlimits
from governor._linux.waiting import Steps
from governor._policy.binds import moved
from governor._protocol.spawning import ListenToRenames, OpenMount
from governor._protocol.specs import BoxSpec
from governor._state import scratch
from governor._text.names import printable

if TYPE_CHECKING:  # These are slow to import and many keepers never need them, so each is imported where it is made.
    from governor._keeper.box.volumes import Volumes
    from governor._keeper.processes.renames import Renames


class BoxView:
    """`undo` is the box's list of steps that take it down. They are run from the last to the first."""

    # `lay_out` sets the plan, and `Facilities.lay_out` the isolation.
    plan: Plan
    isolation: Isolation

    def __init__(self, spec: BoxSpec, site: Site, listing: BoxListing, undo: list[Callable[[], object]]) -> None:
        # A box has volumes only with `bind_cow` or an image, or once it has met a snapshot.
        self.volumes: Volumes | None = None
        self.enforced: dict[str, str] = {}
        # Once the box is removed, `kept_as` names the snapshot of its changes, or `last_words` say why there is none.
        self.kept_as: str | None = None
        self.last_words: tuple[str, ...] = ()
        self._spec = spec
        self._site = site
        self._listing = listing
        self._undo = undo
        self._warnings: dict[str, str] = {}
        self._scratch: str | None = None
        self._home: str | None = None
        self._spawner: SpawnerLink | None = None
        self._renames: Renames | None = None  # This is set once the view has an overlay.

    @functools.cached_property
    def stand_ins(self) -> dict[str, str]:
        """The layer that stands for each of a snapshot's folders that the host no longer has."""
        return stand_ins_for(self._spec)

    @functools.cached_property
    def pickled_plan(self) -> bytes | None:
        """The plan for a caller, who looks in it for the reason why a command failed. It needs no variable but PATH."""
        import pickle

        if self.plan.isolation == "none":
            return None
        env = {name: value for name, value in self.plan.env.items() if name == b"PATH"}
        return pickle.dumps(dataclasses.replace(self.plan, env=env, files={}))

    def lay_out(self, planned: BoxSpec, host: Host, paths: BoxPaths) -> None:
        """Plan the view, and then make the folders that it needs. `planned` is the spec with its stand-ins.

        The host changes only once the policy has passed every check, so a refusal leaves nothing to undo.
        """
        spec = self._spec
        if needs_scratch(spec, host):
            paths = paths._replace(scratch=scratch.first_choice(spec.id))
        if spec.policy.home:
            from governor._store.homes import files_of

            self._home = files_of(spec.policy.home)
            paths = paths._replace(home=self._home)
        if spec.policy.bind_cow and host.landlock_abi:
            self._lay_out_on_copies(host, paths)
            self._take_home()
            return
        self.plan = plan_for(planned, host, paths)
        if paths.scratch and self.scratch() != paths.scratch:  # It had to be made in another place.
            self.plan = plan_for(planned, host, paths._replace(scratch=self.scratch()))
        self._take_home()
        if spec.policy.bind_cow or spec.snapshot or spec.image:
            self.new_volumes()

    def _take_home(self) -> None:
        if not self._spec.policy.home:
            return
        from governor._store.homes import HomeInUse

        home = HomeInUse(self._spec.policy.home, self.plan.owner_on_host())
        self._undo.append(home.release)
        home.prepare(self.plan.home_links)

    def _lay_out_on_copies(self, host: Host, paths: BoxPaths) -> None:
        """The working folder and git's settings depend on what the copies hold, so only the checks can come first."""
        from governor._keeper.box.copies import plan_copies

        assert paths.scratch
        copies = plan_copies(self._spec, self.stand_ins)
        planned = with_copies(self._spec, copies.paths)
        check_before_copying(planned, host, paths, copies.paths.values(), copies.owner)
        paths = paths._replace(scratch=self.scratch())
        self._site.loop.run(self.new_volumes().make_copies(copies))
        self.plan = dataclasses.replace(plan_for(planned, host, paths), copies=copies.paths)

    def open(self, spawner: SpawnerLink, rlimits: Rlimits) -> str | None:
        """Build the view and move the spawner into it. Return the path of a shell in the view."""
        loop = self._site.loop
        self._spawner = spawner
        self.isolation.open(spawner.make_init)
        if self.volumes:
            loop.run(self.volumes.open(self.isolation, self._scratch))
            if self.volumes.kinds:
                self.enforced["bind_cow"] = min(self.volumes.kinds)
            if self._spec.image:
                self.enforced["image"] = "overlay"
        shell = loop.run(spawner.enter(rlimits))
        loop.run(self.follow_mounts({}))
        return shell

    def follow_mounts(self, moves: Mapping[str, str]) -> Steps[None]:
        """Take up the view's mounts after a swap. `moves` has the paths of those that are not where the policy says."""
        spawner = self._spawner
        if not self.volumes or not spawner:
            return
        for point in self.isolation.points_to_follow():
            fd = yield from spawner.open_file(OpenMount(moved(point, moves)), [])
            self.isolation.follow(point, fd)
        if self._spec.is_lasting:
            for point in self.isolation.points_in_cow_folders():
                try:
                    fd = yield from spawner.open_file(OpenMount(moved(point, moves)), [])
                except OSError:  # The host has removed what was mounted there.
                    self.isolation.forget(point)
                else:
                    self.isolation.follow(point, fd)
        if not self._renames and self.volumes.has_overlay():
            yield from self._answer_renames(spawner, self.volumes)

    def new_volumes(self) -> Volumes:
        from governor._keeper.box.volumes import Volumes

        self._listing.description["store"] = self._spec.store
        self._listing.publish()
        volumes = Volumes(self._spec, self._site.peers.caller, self.stand_ins)
        self.volumes = volumes

        def close() -> None:
            self.kept_as, self.last_words = self._site.loop.run(volumes.close())

        self._undo.insert(0, close)  # It runs last, when no process and no mount is left.
        return volumes

    def opened_volumes(self) -> Steps[Volumes]:
        if self.volumes:
            return self.volumes
        volumes = self.new_volumes()
        yield from volumes.open(self.isolation, self._scratch)
        return volumes

    def scratch(self) -> str:
        """Return the box's private folder on disk, which is made on the first call."""
        if not self._scratch:
            self._listing.publish()
            self._undo.append(lambda: scratch.remove(self._spec.id))
            self._scratch = scratch.make(self._spec.id)
        return self._scratch

    def disks(self) -> Disks:
        """Return the disks that the commands can write to and read from. Without isolation, they can read them all."""
        spec = self._spec
        policy = spec.policy
        own = [folder for folder in (self._scratch, self._home) if folder]
        if self.plan.isolation == "none":
            return disks_behind(own or [spec.folder or spec.callers_folder or "/"], ["/"])
        if spec.store and (policy.bind_cow or policy.image):
            own.append(spec.store)
        return disks_behind([*policy.bind_rw, *own], (*policy.bind_ro, *policy.bind_cow))

    def warnings(self) -> dict[str, str]:
        notes = {note: note for note in self.volumes.notes} if self.volumes else {}
        return {**self.plan.warnings, **self._warnings, **notes}

    def _answer_renames(self, spawner: SpawnerLink, volumes: Volumes) -> Steps[None]:
        from governor._keeper.processes.renames import Renames

        try:
            fd = yield from spawner.open_file(ListenToRenames(), [])
        except OSError:
            self._go_without_renames()
            return
        self._renames = Renames(fd, self.isolation.namespaces, self._site.loop, self._site.peers.caller)
        self._undo.append(self._renames.close)
        volumes.before_work = self._renames.hold_off

    def _go_without_renames(self) -> None:
        cause = "Governor can't have a seccomp listener here, as when its own container has one."
        writable, _ = self.plan.writable_folders([], "/")
        for point in self.isolation.points_in_cow_folders():
            if point in writable.values():
                raise errors.SandboxNotAvailable(
                    f"{cause} So `mv` of a folder above {printable(point)} would empty that bind. "
                    "Leave it out of bind_rw, or put it elsewhere with bind_at."
                )
        self._warnings["renames"] = (
            f"{cause} So renaming a folder on an overlay may fail, and `mv` then copies and deletes it."
        )
