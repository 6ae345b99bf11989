"""What a box is on the host: its view, its ceilings, its helpers and its entry in the state folder.

A place is opened before the keeper's loop serves anyone, and removed after that. Those two phases may wait, for systemd
or for a pool's lock, since no command is alive then.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import signal
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from governor import errors
from governor._isolation.base import Isolation, Plan
from governor._isolation.choice import isolation_for, needs_scratch, plan_for, read_host
from governor._isolation.host import Places
from governor._keeper.box.git_watch import GitWatch
from governor._keeper.box.stand_ins import stand_ins_for, with_copies, with_stand_ins
from governor._keeper.box.stops import Stops
from governor._keeper.command.command import Command
from governor._keeper.command.plan import CommandPlan
from governor._keeper.memory.borrowing import Borrower
from governor._keeper.memory.crowding import ContainerWatch
from governor._keeper.memory.levels import Levels
from governor._keeper.memory.tmpfs import TmpfsLedger
from governor._keeper.processes.site import Site
from governor._keeper.processes.starters import LOST, DirectStarter, SpawnerLink
from governor._limits.base import Backend, Enclosure, Order
from governor._limits.choice import remove_pool
from governor._linux import children
from governor._linux.census import Census
from governor._linux.disks import Disks, disks_behind
from governor._linux.process_tree import KILL_WAIT_S
from governor._linux.spawn import Rlimits
from governor._linux.waiting import Steps, until
from governor._policy.binds import moved
from governor._policy.limits import CGROUP_LIMITS, RATES, Limits, in_force
from governor._pool.membership import Membership
from governor._protocol.spawning import ListenToRenames, OpenMount
from governor._protocol.specs import BoxSpec
from governor._state import journal, live, scratch
from governor._text.names import printable

if TYPE_CHECKING:
    from governor._keeper.box.network import Network
    from governor._keeper.box.volumes import Volumes
    from governor._keeper.processes.renames import Renames


class Place:
    backend: Backend
    plan: Plan
    isolation: Isolation
    enclosure: Enclosure
    starter: DirectStarter | SpawnerLink
    container: ContainerWatch
    stops: Stops
    git: GitWatch
    tmpfs: TmpfsLedger

    def __init__(self, spec: BoxSpec, site: Site, command_text: str | None) -> None:
        self.spec = spec
        self.site = site
        self.loop = site.loop
        self.census = Census(spec.id, spec.is_lasting)
        self.commands: dict[str, Command] = {}  # Those that are starting or running, or have background processes.
        self.asked_for: dict[str, live.Description] = {}  # A lasting box's commands that have no result yet.
        self.network: Network | None = None  # Only a box with an opening has one.
        self.membership: Membership | None = None
        self.borrower: Borrower | None = None
        self.volumes: Volumes | None = None  # Only with `bind_cow` or an image, or once it has met a snapshot.
        self.kept_as: str | None = None  # Once it is removed: the snapshot that holds its changes,
        self.last_words: tuple[str, ...] = ()  # or why there is none yet.
        self.levels = Levels()
        self.enforced: dict[str, str] = {}  # By the view and the proxy.
        self.has_survivors = False
        self.description: live.Description = {
            "run_id": spec.id,
            "agent": spec.agent,
            "pool": spec.pool and spec.pool["name"],
            "backend": spec.backend,
            "started_at": time.time(),
            "command": command_text,
            "limits": in_force(spec.policy._asdict()),
            "unit": None,
            "cgroup": None,
            "keeper_pid": os.getpid(),
            "sandbox": spec.id if spec.is_lasting else None,
            "isolation": "none",
            "waited_s": spec.waited_s,
            "store": None,
        }
        self._undo: list[Callable[[], object]] = []
        self._warnings: dict[str, str] = {}
        self._scratch: str | None = None
        self._stand_ins: dict[str, str] = {}
        self._renames: Renames | None = None  # Only once the view has an overlay.
        self.loop.on_signal[signal.SIGCHLD] = self.census.reap  # It stays for the helpers that outlive this box.

    def lay_out(self, backend: Backend | Exception, limits: CommandPlan) -> None:
        """Choose the backend's place and plan the view. Of the host, only the pool and the private folders change."""
        if isinstance(backend, Exception):
            raise backend
        spec, description, policy = self.spec, self.description, self.spec.policy
        self.backend, description["backend"] = backend, backend.name
        self._stand_ins = stand_ins_for(spec)
        planned = with_stand_ins(spec, self._stand_ins)
        host = read_host(planned)
        has_spawner = spec.is_lasting or bool(host.bwrap or host.landlock_abi)
        order = Order(
            run_id=spec.id,
            limits=limits.limits,
            title=printable(spec.agent) + (f": {description['command']}" if description["command"] else ""),
            pool=backend.pool_place(spec.pool["name"]) if spec.pool else None,
            helper_tasks=has_spawner + bool(host.bwrap),
            has_parts=spec.is_lasting,
            kill_all_on_oom="memory" in policy.kill_on and not spec.is_lasting,
            require_cgroup=policy.require_cgroup,
            priority=policy.priority,
        )
        self.enclosure = enclosure = backend.enclose(order, self.census.unclaimed)
        own_cgroup = enclosure.cgroup if spec.is_lasting else enclosure.commands_cgroup
        places = Places(self.scratch() if needs_scratch(spec, host) else None, enclosure.cgroup, own_cgroup)
        copies = self.loop.run(self._new_volumes().make_copies()) if policy.bind_cow and host.landlock_abi else {}
        self.plan = plan_for(with_copies(spec, copies) if copies else planned, host, places)
        self.plan = dataclasses.replace(self.plan, copies=copies) if copies else self.plan
        if (policy.bind_cow or spec.snapshot or spec.image) and not self.volumes:
            self._new_volumes()
        if enclosure.cgroup and limits.limits.keys() & RATES:
            enclosure.order = order._replace(disks=self._disks())
        self.isolation = isolation_for(self.plan, spec)
        self._undo.append(self.isolation.close)
        self.enforced = dict(self.plan.enforced)
        self.tmpfs = TmpfsLedger(self.isolation.tmpfs_fds)
        self._join_pool()
        self.stops = Stops(self.site, enclosure, self.note_stop)
        self.container = ContainerWatch(backend.guards())
        description.update(unit=enclosure.unit, cgroup=enclosure.cgroup, isolation=self.plan.isolation)
        description["limits"] = enclosure.limits_in_force()
        if policy.reachable or policy.host_ports:
            self.loop.run(self.opened_network().connect())

    def open_directly(self, folder_fd: int | None) -> None:
        self._commit()
        self.starter = DirectStarter(self.spec, self.enclosure, self.census, folder_fd)

    def open_with_spawner(self, rlimits: Rlimits, streams: list[int], has_tty: bool) -> tuple[SpawnerLink, str | None]:
        """Gives the spawner, which takes on `rlimits`, and the path of a shell in the view."""
        self._commit()
        self.starter = link = SpawnerLink(self.spec, self.isolation, self.loop, self.census, streams, has_tty)
        self._undo.append(lambda: self._end_helpers(link))
        # Without isolation a command can stop its parent, and then nothing would start or be reaped.
        self.loop.on_signal[signal.SIGCHLD] = lambda: self._reap(stopped=link.pid)
        self.enclosure.open(link.pid)
        self.isolation.open(link.make_init)
        if self.volumes:
            self.loop.run(self.volumes.open(self.isolation, self._scratch))
            self.enforced |= {"bind_cow": min(self.volumes.kinds)} if self.volumes.kinds else {}
            self.enforced |= {"image": "overlay"} if self.spec.image else {}
        shell = self.loop.run(link.enter(rlimits))
        self.loop.run(self.follow_mounts({}))
        if self.network:
            self.loop.run(self.network.listen())
            self.enforced |= {
                name: "proxy" for name in ("allow_hosts", "host_ports", "secrets") if getattr(self.spec.policy, name)
            }
        return link, shell

    def follow_mounts(self, places: Mapping[str, str]) -> Steps[None]:
        """Take up the view's mounts after a swap. `places` says which of them are not where the policy put them."""
        if not self.volumes or not isinstance(self.starter, SpawnerLink):
            return
        for point in self.isolation.points_to_follow():
            fd = yield from self.starter.open_file(OpenMount(moved(point, places)), [])
            self.isolation.follow(point, fd)
        for point in self.isolation.points_in_cow_folders() if self.spec.is_lasting else ():
            try:
                fd = yield from self.starter.open_file(OpenMount(moved(point, places)), [])
            except OSError:  # The host has removed what was mounted there.
                self.isolation.forget(point)
            else:
                self.isolation.follow(point, fd)
        if not self._renames and self.volumes.has_overlay():
            yield from self._answer_renames(self.starter, self.volumes)

    def opened_volumes(self) -> Steps[Volumes]:
        if not self.volumes:
            yield from self._new_volumes().open(self.isolation, self._scratch)
        assert self.volumes
        return self.volumes

    def opened_network(self) -> Network:
        if not self.network:
            from governor._keeper.box.network import Network

            self.network = Network(self.spec, self.site, self.isolation.namespaces, self._note_refused)
            self._undo.append(self.network.close)
        return self.network

    def scratch(self) -> str:
        """The box's private folders on disk, which are made on the first call."""
        if not self._scratch:
            self.publish()
            self._undo.append(lambda: scratch.remove(self.spec.id))
            self._scratch = scratch.make(self.spec.id)
        return self._scratch

    def warnings(self) -> dict[str, str]:
        notes = {note: note for note in self.volumes.notes} if self.volumes else {}
        return {**self.enclosure.unenforced, **self.plan.warnings, **self._warnings, **notes}

    def fallback(self) -> str | None:
        return self.backend.reason if self.backend.is_fallback else None

    @functools.cached_property
    def pickled_plan(self) -> bytes | None:
        """For a caller, who looks in it for the reason why a command failed. Of the variables, it needs only PATH."""
        import pickle

        env = {name: value for name, value in self.plan.env.items() if name == b"PATH"}
        if self.plan.isolation == "none":
            return None
        return pickle.dumps(dataclasses.replace(self.plan, env=env, files={}))

    def started(self) -> list[Command]:
        return [command for command in self.commands.values() if command.is_live or command.is_in_background]

    def publish(self) -> None:
        listed = {"commands": list(self.asked_for.values())} if self.spec.is_lasting else {}
        self.site.entry.publish(self.description | listed)

    def change_limits(self, limits: Limits) -> Steps[None]:
        """Put the box's new limits in force, if its pool allows them."""
        change = self.enclosure.change(limits)
        return self.borrower.change(limits, change) if self.borrower else change

    def note_stop(self, who: str) -> None:
        """If the keeper is killed from here on, a sweep records its runs as cancelled and not as lost."""
        self.description.setdefault("stopped_by", who)
        self.publish()

    def interruption(self, final: bool) -> Steps[tuple[str, str] | None]:
        """The outcome that something outside Governor calls for, and who that is."""
        if is_lost := self.starter.is_lost:  # The stop of a unit may be what ended a helper.
            yield from self.stops.await_signal()
        outcome = (
            "cancelled" if self.stops.is_stopping() else (yield from self.enclosure.interruption(final or is_lost))
        )
        return (outcome, "systemd") if outcome else ("lost", LOST) if self.starter.is_lost else None

    def remove(self) -> None:
        while self._undo:
            self._undo.pop()()

    def give_up(self, error: Exception) -> Exception:
        """For a box in which nothing ever ran. Returns the error for the caller."""
        if not isinstance(error, errors.EXPECTED):  # A retry would meet the same failure, so the run is not `lost`.
            trace, where = error.__traceback__, ""
            while trace:
                where, trace = f"{trace.tb_frame.f_code.co_filename}:{trace.tb_lineno}", trace.tb_next
            error = errors.SandboxNotAvailable(
                f"Governor itself failed before the start: {error!r} at {where}. "
                "Run `governor doctor`, and report this with its output."
            )
        self.remove()
        if isinstance(error, errors.SandboxNotAvailable):
            self.site.history.append(journal.start_failure_record(self.description, error))
        return error

    def _commit(self) -> None:
        """Call it just before the cgroup is made, so that a sweep can find whatever we go on to make."""
        self.publish()
        self.git = GitWatch(self.spec, self._has_agent_processes)
        self._undo += [self.git.close, self.enclosure.remove]

    def _reap(self, stopped: int) -> None:
        self.census.reap()
        if stopped in children.helpers:
            children.kill(stopped, signal.SIGCONT)

    def _new_volumes(self) -> Volumes:
        from governor._keeper.box.volumes import Volumes  # It is slow to import, and many keepers never need it.

        self.description["store"] = self.spec.store
        self.publish()
        self.volumes = volumes = Volumes(self.spec, self.site.peers.caller, self._stand_ins)

        def close() -> None:
            self.kept_as, self.last_words = self.loop.run(volumes.close())

        self._undo.insert(0, close)  # It comes last, when no process and no mount is left.
        return volumes

    def _answer_renames(self, link: SpawnerLink, volumes: Volumes) -> Steps[None]:
        from governor._keeper.processes.renames import Renames

        try:
            fd = yield from link.open_file(ListenToRenames(), [])
        except OSError:
            self._go_without_renames()
            return
        self._renames = Renames(fd, self.isolation.namespaces, self.loop)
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

    def _disks(self) -> Disks:
        """Without isolation, every disk is within reach."""
        policy, own = self.spec.policy, [self._scratch] if self._scratch else []
        if self.plan.isolation == "none":
            return disks_behind(own or [self.spec.folder or self.spec.callers_folder or "/"], ["/"])
        own += [self.spec.store] if self.spec.store and (policy.bind_cow or policy.image) else []
        return disks_behind([*policy.bind_rw, *own], (*policy.bind_ro, *policy.bind_cow))

    def _join_pool(self) -> None:
        backend, ceiling = self.backend, self.spec.pool
        if not ceiling:
            return
        self.membership = membership = Membership.join(ceiling, remove_pool)
        self._undo.append(membership.leave)
        if self.enclosure.order.pool:
            membership.provide(self.enclosure.order.pool, lambda: backend.build_pool(membership.ceiling))
        if self.spec.max_hold_seconds is not None:
            with contextlib.suppress(OSError):  # With no ledger, only its caller counts the box, and it is never held.
                self.borrower = Borrower(
                    self.spec, membership, self.enclosure, self.tmpfs, self.started, self.commands.values()
                )
                self._undo.append(self.borrower.close)
        whys = (backend.unenforceable(name) for name in CGROUP_LIMITS if ceiling.get(name) is not None)
        if why := next(filter(None, whys), None):
            self._warnings["pool"] = f"A pool queues its runs, but its {why}"

    def _note_refused(self, host: str, port: int) -> None:
        for command in self.commands.values():
            if not command.is_in_background:
                command.note_refused(host, port)

    def _has_agent_processes(self) -> bool:
        """A command that is about to start counts too."""
        commands = self.commands.values()
        is_starting = not self.asked_for.keys() <= self.commands.keys()
        return is_starting or any(
            one.is_in_background or not one.main_has_ended or one.has_processes() for one in commands
        )

    def _end_helpers(self, link: SpawnerLink) -> None:
        """A one-off run has no process left by now, so its result needn't wait for its helpers to exit."""
        link.close()
        if self.spec.is_lasting or self.enclosure.unit or not self.census.unclaimed.root:
            self.loop.run(until(link.have_gone, KILL_WAIT_S))
            rest = Census(self.spec.id, self.spec.is_lasting).unclaimed  # Those that no command could be found for.
            rest.kill()
            self.has_survivors |= bool(self.loop.run(rest.until_killed()))
