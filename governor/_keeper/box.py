"""What every box has: its ceilings, its view, its entry in the state folder, and the requests that come for it.

A box is opened before the keeper's loop runs, and removed after it. Those two phases may wait, for systemd or for a
pool's lock, since no command is alive then.
"""

from __future__ import annotations

import os
import sys
import time

from governor import errors
from governor._isolation.choice import isolation_for
from governor._keeper.crowding import ContainerWatch
from governor._keeper.git_watch import GitWatch
from governor._keeper.network import Network
from governor._keeper.night_watch import WAKE_SIGNAL
from governor._keeper.stops import Stops
from governor._kernel.tree import Tree, note_reaped_writes
from governor._kernel.waiting import NEVER, pause
from governor._limits.base import Order
from governor._limits.choice import remove_pool
from governor._protocol.messages import (
    Control,
    Error,
    Kill,
    OutputSeen,
    Signal,
    Status,
    Stop,
    Terminate,
    Value,
)
from governor._state import journal, live, scratch
from governor._state.pools import Membership
from governor._values.limits import CGROUP_LIMITS, in_force
from governor._values.names import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from collections.abc import Callable
    from typing import Any

    from governor._isolation.base import Isolation
    from governor._keeper.command import Command
    from governor._keeper.peers import Peer
    from governor._keeper.site import Site
    from governor._kernel.waiting import Steps
    from governor._limits.base import Backend, Enclosure
    from governor._protocol.connection import Message
    from governor._protocol.specs import BoxSpec
else:
    import _signal as signal

RECORDS_COMMANDS = journal.records_commands()
_REST_AFTER_S = 0.25
_REPUBLISH_AFTER_S = 0.5  # Sooner would get in the way of the `rm -r` that is still at work.


class Box:
    backend: Backend
    isolation: Isolation
    enclosure: Enclosure
    container: ContainerWatch
    stops: Stops
    git: GitWatch

    def __init__(self, spec: BoxSpec, site: Site, command_text: str | None) -> None:
        self.spec = spec
        self.site = site
        self.loop = site.loop
        self.tree = _new_tree()
        self.limits = in_force(spec.policy._asdict())
        self.commands: dict[str, Command] = {}  # Those that have yet to get their verdict.
        self.network: Network | None = None  # Only a box with an opening has one.
        self.unenforced: dict[str, str] = {}
        self.has_survivors = False
        self.is_paused = False  # As a whole. A command can also be paused alone.
        self.description: live.Description = {
            "run_id": spec.id,
            "agent": spec.agent,
            "pool": spec.pool and spec.pool["name"],
            "backend": spec.backend,
            "started_at": time.time(),
            "command": command_text,
            "limits": self.limits,
            "unit": None,
            "cgroup": None,
            "keeper_pid": os.getpid(),
            "sandbox": spec.id if spec.is_lasting else None,
            "isolation": "none",
            "waited_s": spec.waited_s,
        }
        self._undo: list[Callable[[], object]] = []
        self._awaiting_end: list[tuple[Peer, str]] = []
        self.membership: Membership | None = None
        self._is_stirred = False

    def publish(self) -> None:
        self.site.entry.publish(self.description)

    def answer_those_awaiting(self, run_id: str) -> None:
        """That run is gone and recorded."""
        for peer, awaited in self._awaiting_end:
            if awaited == run_id:
                peer.tell(Value())
        self._awaiting_end = [pair for pair in self._awaiting_end if pair[1] != run_id]

    def interruption(self, final: bool) -> Steps[tuple[str, str] | None]:
        """The outcome that something outside Governor calls for, and who that is."""
        outcome = "cancelled" if self.stops.is_stopping() else (yield from self.enclosure.interruption(final))
        return (outcome, "systemd") if outcome else None

    def _plan(self, backend: Backend | Exception, kill_all_on_oom: bool) -> None:
        """Choose the view and the place. Of the host, only the pool and the private folders are changed."""
        if isinstance(backend, Exception):
            raise backend
        spec, description = self.spec, self.description
        self.backend, description["backend"] = backend, backend.name
        self.isolation = isolation = isolation_for(spec, self._make_scratch)
        self._undo.append(isolation.close)
        title = printable(spec.agent) + (f": {description['command']}" if description["command"] else "")
        helper_tasks = 0 if spec.is_lasting else isolation.helper_tasks
        order = Order(
            spec.id, title, self.limits, self._join_pool(), helper_tasks, kill_all_on_oom, spec.policy.require_cgroup
        )
        self.enclosure = enclosure = backend.enclose(order, self.tree)
        self.stops = Stops(self.site, enclosure, self._note_stop)
        self.container = ContainerWatch(backend.guards(), enclosure)
        enclosure.tmpfs_bytes = isolation.tmpfs_bytes
        isolation.cgroup, isolation.commands_cgroup = enclosure.cgroup, enclosure.commands_cgroup
        description.update(unit=enclosure.unit, cgroup=enclosure.cgroup, isolation=isolation.name)
        if spec.policy.allow_hosts or spec.policy.host_ports:
            self.loop.run(self._opened_network().connect())

    def _opened_network(self) -> Network:
        if not self.network:
            self.network = Network(self.spec, self.site, self.tree, self.commands)
            self._undo.append(self.network.close)
        return self.network

    def _listen_inside(self, pid: int) -> None:
        """That process is in the box's network namespace, where no command has started yet."""
        if self.network:
            self.loop.run(self.network.listen(pid))
            policy = self.spec.policy
            self.isolation.enforced |= {
                name: "proxy" for name in ("allow_hosts", "host_ports") if getattr(policy, name)
            }

    def _commit(self) -> None:
        """Call it just before the place is made, so that a sweep can find whatever we go on to make."""
        self.publish()
        self.git = GitWatch(self.isolation, self.tree, self._has_agent_processes)
        self._undo += [self.git.close, self.enclosure.remove]

    def _join_pool(self) -> tuple[str, str] | None:
        backend, ceiling = self.backend, self.spec.pool
        if not ceiling:
            return None
        self.membership = membership = Membership.join(ceiling, remove_pool)
        self._undo.append(membership.leave)
        if place := backend.pool_place(ceiling["name"]):
            membership.provide(place, lambda: backend.build_pool(membership.ceiling))
        whys = (backend.unenforceable(name) for name in CGROUP_LIMITS if ceiling.get(name) is not None)
        if why := next(filter(None, whys), None):
            self.unenforced["pool"] = f"A pool queues its runs, but its {why}"
        return place

    def _make_scratch(self) -> str:
        self.publish()
        # What removes the folders is our child too, and its writes are not the next box's.
        self._undo += [note_reaped_writes, lambda: scratch.remove(self.spec.id)]
        return scratch.make(self.spec.id)

    def _warnings(self) -> dict[str, str]:
        return self.enclosure.unenforced | self.isolation.unenforced | self.unenforced

    def _fallback(self) -> str | None:
        return self.backend.reason if self.backend.is_fallback else None

    def _run(self, main: Steps[Any]) -> Any:
        """Run the loop for as long as the box's place exists."""
        events = self.enclosure.events()
        for fd, mask in events.items():
            self.loop.watch(fd, lambda fd=fd: self._take_event(fd), mask)  # type: ignore[misc]
        self.loop.on_signal[signal.SIGIO] = self._take_sigio
        self.loop.add(self._attend())
        self.loop.add(self.stops.watch(lambda: self._interrupt("cancelled", "systemd"), lambda: self.commands))
        for task in self.container.tasks(self._with_processes):
            self.loop.add(task)
        self.loop.on_signal[WAKE_SIGNAL] = self._wake
        self.loop.add(self._settle_down())
        if self.enclosure.unit:
            self.loop.add(self._watch_unit(events))
        try:
            return self.loop.run(main)
        except errors.EXPECTED as error:  # It must not reach the caller as "never started".
            raise RuntimeError("The keeper failed in mid-run.") from error
        finally:
            self.loop.on_signal.clear()
            self.loop.lend_watch = None
            for fd in events:
                self.loop.forget(fd)

    def _with_processes(self) -> list[Command]:
        return [command for command in self.commands.values() if command.is_live]

    def _has_agent_processes(self) -> bool:
        """A command that is about to start counts too."""
        commands = (*self.commands.values(), *self._with_processes())
        return any(command.tree.root_status is None or not command.tree.is_empty() for command in commands)

    def _take_sigio(self) -> None:
        self.loop.add(self._republish())
        self.loop.add(self.git.save_leased())

    def _note_stop(self, who: str) -> None:
        """If the keeper is killed from here on, a sweep records its runs as cancelled and not as lost."""
        self.description.setdefault("stopped_by", who)
        self.publish()

    def _take_event(self, fd: int) -> None:
        self.enclosure.rearm(fd)
        self._stir()

    def _stir(self) -> None:
        """One of the place's event files has changed."""
        self._is_stirred = True
        for command in self.commands.values():
            command.must_look = True

    def _watch_unit(self, events: dict[int, int]) -> Steps[None]:
        while True:
            if self._is_stirred:
                self._is_stirred = False
                if interruption := (yield from Box.interruption(self, final=False)):
                    if interruption[0] == "cancelled":
                        self._note_stop("systemd")
                    self._interrupt(*interruption)
                    if interruption[0] == "lost":  # A dead anchor's socket stays readable.
                        self.loop.forget(list(events)[-1])
                self.loop.stir()
            yield NEVER

    def _settle_down(self) -> Steps[None]:
        """For a box that is no mere flash: let go of what only a launch needs, and sleep while its processes do."""
        yield from pause(_REST_AFTER_S)
        self.backend.rest()
        self.site.sleeper.note_wake()
        self.loop.lend_watch = lambda every_s, sampled_at: self.site.sleeper.lend_watch(self.tree, every_s, sampled_at)

    def _wake(self) -> None:
        self.site.sleeper.note_wake()
        self._stir()

    def _interrupt(self, outcome: str, who: str) -> None:
        for command in self.commands.values():
            command.interrupt(outcome, who)

    def _republish(self) -> Steps[None]:
        """Something in the state folder was deleted, and perhaps our entry with it."""
        yield from pause(_REPUBLISH_AFTER_S)
        self.publish()

    def _attend(self) -> Steps[None]:
        peers = self.site.peers
        while True:
            while peers.inbox and (letter := peers.take()):
                self._handle(*letter)
            while peers.have_left:
                self._note_leaving(peers.have_left.pop())
            yield NEVER

    def _note_leaving(self, peer: Peer) -> None:
        self.site.peers.close(peer)

    def _handle(self, peer: Peer, message: Message) -> None:
        if isinstance(message, Control):
            self.loop.add(self._answer(peer, message))
        elif isinstance(message, (Stop, Signal, OutputSeen)) and (command := self.commands.get(message.run_id)):
            command.hear(message)

    def _answer(self, peer: Peer, request: Control) -> Steps[None]:
        try:
            if isinstance(request, (Terminate, Kill)):
                self._stop(request.run_id, request.argument or "the caller", isinstance(request, Terminate))
                self._awaiting_end.append((peer, request.run_id))
            elif isinstance(request, Status):
                peer.tell(Value(self._status(request.run_id)))
            else:
                yield from self._steer(request)
                peer.tell(Value())
        except errors.EXPECTED as error:
            peer.tell(Error.of(error))

    def _stop(self, run_id: str, who: str, has_grace: bool) -> None:
        self._command(run_id).cancel(who, has_grace)

    def _status(self, run_id: str) -> dict[str, Any]:
        return self._command(run_id).status()

    def _steer(self, request: Control) -> Steps[None]:
        return self._command(request.run_id).steer(request)

    def _command(self, run_id: str) -> Command:
        command = self.commands.get(run_id)
        if command is None or not command.is_live:
            raise ProcessLookupError(3, f"Run {run_id} has ended")
        return command

    def _remove(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _give_up(self, error: Exception) -> None:
        """For a box in which nothing ever ran."""
        self._remove()
        if isinstance(error, errors.SandboxNotAvailable):
            self.site.history.append(journal.start_failure_record(self.description, error))
        self._vacate()

    def _give_up_unexpectedly(self, error: Exception) -> errors.SandboxNotAvailable:
        """A retry would meet the same failure, so the caller gets an error and not a lost run."""
        trace, where = error.__traceback__, ""
        while trace:
            where, trace = f"{trace.tb_frame.f_code.co_filename}:{trace.tb_lineno}", trace.tb_next
        failure = errors.SandboxNotAvailable(
            f"Governor itself failed before the start: {error!r} at {where}. "
            "Run `governor doctor`, and report this with its output."
        )
        self._give_up(failure)
        return failure

    def _vacate(self) -> None:
        self.site.entry.clear()
        self.answer_those_awaiting(self.spec.id)
        self.site.peers.close_others()


def _new_tree() -> Tree:
    if sys.platform == "linux":
        return Tree()
    from governor._kernel.psutil_tree import PsutilTree

    return PsutilTree()
