"""Setting up and taking down all that a box has on the host: its ceilings, its view, its network and its helpers.

The facilities are opened before the keeper's loop serves anyone, and removed after that. Those two phases may wait, for
systemd or for a pool's lock, since no command is alive then.

Only the box itself holds its `Facilities`. It hands each of the other modules the parts that they need.
"""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Callable

from governor import errors
from governor._isolation.choice import isolation_for, read_host
from governor._isolation.host import BoxPaths
from governor._keeper.box.git_watch import GitWatch
from governor._keeper.box.listing import BoxListing
from governor._keeper.box.network import BoxNetwork
from governor._keeper.box.stand_ins import with_stand_ins
from governor._keeper.box.stops import Stops
from governor._keeper.box.view import BoxView
from governor._keeper.command.plan import CommandPlan
from governor._keeper.command.roster import Roster
from governor._keeper.memory.borrowing import Borrower
from governor._keeper.memory.crowding import ContainerWatch
from governor._keeper.memory.tmpfs import TmpfsLedger
from governor._keeper.processes.site import Site
from governor._keeper.processes.starters import DirectStarter, SpawnerLink
from governor._limits.base import Backend, Enclosure, Order
from governor._limits.choice import remove_pool
from governor._linux import children
from governor._linux.census import Census
from governor._linux.process_tree import KILL_WAIT_S
from governor._linux.spawn import Rlimits
from governor._linux.waiting import Steps, until
from governor._policy.limits import CGROUP_LIMITS, RATES, Limits
from governor._policy.ports import published
from governor._pool.membership import Membership
from governor._protocol.messages import Progress
from governor._protocol.specs import BoxSpec
from governor._state import journal
from governor._text.names import printable


class Facilities:
    # `lay_out` sets these.
    backend: Backend
    enclosure: Enclosure
    container: ContainerWatch
    stops: Stops
    tmpfs: TmpfsLedger
    # `open_directly` or `open_with_spawner` sets these.
    starter: DirectStarter | SpawnerLink
    git: GitWatch

    def __init__(self, spec: BoxSpec, site: Site, roster: Roster, listing: BoxListing) -> None:
        self._spec = spec
        self._site = site
        self._loop = site.loop
        self._roster = roster
        self._listing = listing
        self._undo: list[Callable[[], object]] = []  # `remove` runs these from the last to the first.
        self._warnings: dict[str, str] = {}
        self.census = Census(spec.id, spec.is_lasting)
        self.view = BoxView(spec, site, listing, self._undo)
        self.network = BoxNetwork(spec, site, roster)
        self.membership: Membership | None = None
        self.borrower: Borrower | None = None
        self.has_survivors = False  # This is true if some of the box's processes could not be killed.
        # The handler stays after the box has gone, for the helpers that outlive it.
        self._loop.on_signal[signal.SIGCHLD] = self.census.reap

    @property
    def enforced(self) -> dict[str, str]:
        """The fields of the policy that the view and the proxy enforce, and how."""
        return self.view.enforced | self.network.enforced

    def lay_out(self, backend: Backend | Exception, limits: CommandPlan, has_job_control: bool = False) -> None:
        """Choose the enclosure and plan the view. Only then make the box's folders and join its pool."""
        if isinstance(backend, Exception):
            raise backend
        spec = self._spec
        view = self.view
        description = self._listing.description
        self.backend = backend
        description["backend"] = backend.name

        planned = with_stand_ins(spec, view.stand_ins)
        host = read_host(planned)
        has_spawner = spec.is_lasting or has_job_control or bool(host.bwrap or host.landlock_abi)
        order = self._order(limits.limits, has_spawner, has_init=bool(host.bwrap))
        enclosure = backend.enclose(order, self.census.unclaimed)
        self.enclosure = enclosure

        own_cgroup = enclosure.cgroup if spec.is_lasting else enclosure.commands_cgroup
        view.lay_out(planned, host, BoxPaths(cgroup=enclosure.cgroup, own_cgroup=own_cgroup))
        if enclosure.cgroup and limits.limits.keys() & RATES:
            enclosure.order = order._replace(disks=view.disks())
        view.isolation = isolation_for(view.plan, spec)
        self._undo.append(view.isolation.close)
        view.enforced.update(view.plan.enforced)

        self.tmpfs = TmpfsLedger(view.isolation.tmpfs_fds)
        self._join_pool()
        self.stops = Stops(self._site, enclosure, self._listing.note_stop)
        self.container = ContainerWatch(backend.guards())
        description.update(unit=enclosure.unit, cgroup=enclosure.cgroup, isolation=view.plan.isolation)
        description["limits"] = enclosure.limits_in_force()
        self._undo.append(self.network.close)
        self._loop.run(self.network.prepare())

    def open_directly(self, folder_fd: int | None) -> None:
        """Open a box whose only command the keeper starts itself."""
        self._commit()
        self.starter = DirectStarter(self._spec, self.enclosure, self.census, folder_fd)

    def open_with_spawner(self, rlimits: Rlimits, streams: list[int], has_tty: bool) -> tuple[SpawnerLink, str | None]:
        """Return the spawner, which takes on `rlimits`, and the path of a shell in the view."""
        self._commit()
        self.enclosure.open()
        # The view is built while we fork the spawner. But it shows the box's cgroup, and a scope has none until then.
        starts_view_first = not self.enclosure.unit
        if starts_view_first:
            self.view.isolation.start()
        caller = self._site.peers.caller
        spawner = SpawnerLink(self._spec, self.view.isolation, self._loop, caller, self.census, streams, has_tty)
        self.starter = spawner
        self._undo.append(lambda: self._end_helpers(spawner))
        # Without isolation a command can stop its parent, and then nothing would start or be reaped.
        self._loop.on_signal[signal.SIGCHLD] = lambda: self._reap(stopped=spawner.pid)
        self.enclosure.take_spawner(spawner.pid)
        if not starts_view_first:
            self.view.isolation.start()
        shell = self.view.open(spawner, rlimits)
        self._loop.run(self.network.open(self.view.isolation.namespaces))
        for port, host_port in self._spec.published:
            actual = self._loop.run(self.network.link_for("publish").publish(port, host_port))
            caller.tell(Progress(published(port, actual)))
        return spawner, shell

    def warnings(self) -> dict[str, str]:
        return {**self.enclosure.unenforced, **self.view.warnings(), **self._warnings}

    def fallback(self) -> str | None:
        """Return why no better backend was available, or None if this one was wanted."""
        return self.backend.reason if self.backend.is_fallback else None

    def change_limits(self, limits: Limits) -> Steps[None]:
        """Put the box's new limits in force, if its pool allows them."""
        change = self.enclosure.change(limits)
        return self.borrower.change(limits, change) if self.borrower else change

    def remove(self) -> None:
        while self._undo:
            step = self._undo.pop()
            step()

    def give_up(self, error: Exception) -> Exception:
        """Remove a box in which nothing ever ran, and return the error for its caller."""
        if not isinstance(error, errors.EXPECTED):  # A retry would meet the same failure, so the run is not `lost`.
            error = errors.own_failure(errors.traceback_of(error))
        self.remove()
        if isinstance(error, errors.SandboxNotAvailable):
            self._site.history.append(journal.start_failure_record(self._listing.description, error))
        return error

    def _order(self, limits: Limits, has_spawner: bool, has_init: bool) -> Order:
        spec = self._spec
        title = printable(spec.agent)
        command_text = self._listing.description["command"]
        if command_text:
            title += f": {command_text}"
        return Order(
            run_id=spec.id,
            limits=limits,
            title=title,
            pool=self.backend.pool_cgroup(spec.pool["name"]) if spec.pool else None,
            helper_tasks=int(has_spawner) + int(has_init),
            has_parts=spec.is_lasting,
            kill_all_on_oom="memory" in spec.policy.kill_on and not spec.is_lasting,
            require_cgroup=spec.policy.require_cgroup,
            priority=spec.policy.priority,
        )

    def _commit(self) -> None:
        """Publish the box just before its cgroup is made, so that a sweep can find whatever we go on to make."""
        self._listing.publish()
        self.git = GitWatch(self._spec, self._roster.has_agent_processes)
        self._undo.append(self.git.close)
        self._undo.append(self.enclosure.remove)

    def _reap(self, stopped: int) -> None:
        self.census.reap()
        if stopped in children.helpers:
            children.kill(stopped, signal.SIGCONT)

    def _join_pool(self) -> None:
        ceiling = self._spec.pool
        if not ceiling:
            return
        membership = Membership.join(ceiling, remove_pool)
        self.membership = membership
        self._undo.append(membership.leave)
        if self.enclosure.order.pool:
            membership.provide(self.enclosure.order.pool, lambda: self.backend.build_pool(membership.ceiling))
        if self._spec.max_hold_seconds is not None:
            roster = self._roster
            with contextlib.suppress(OSError):  # With no ledger, only its caller counts the box, and it is never held.
                self.borrower = Borrower(
                    self._spec, membership, self.enclosure, self.tmpfs, roster.started, roster.commands.values()
                )
                self._undo.append(self.borrower.close)
        for name in CGROUP_LIMITS:
            why = None if ceiling.get(name) is None else self.backend.unenforceable(name)
            if why:
                self._warnings["pool"] = f"A pool queues its runs, but its {why}"
                break

    def _end_helpers(self, spawner: SpawnerLink) -> None:
        """A one-off run has no process left by now, so its result needn't wait for its helpers to exit."""
        spawner.close()
        if self._spec.is_lasting or self.enclosure.unit or not self.census.unclaimed.root:
            self._loop.run(until(spawner.have_gone, KILL_WAIT_S))
            # A fresh census finds the processes that belong to no command.
            strays = Census(self._spec.id, self._spec.is_lasting).unclaimed
            strays.kill()
            if self._loop.run(strays.until_killed()):
                self.has_survivors = True
