"""A one-off run: a box with one command, which the keeper starts itself and whose end is the box's."""

from __future__ import annotations

import os

from governor._keeper import judgment
from governor._keeper.box import RECORDS_COMMANDS, Box
from governor._keeper.command import Command
from governor._keeper.plan import Plan
from governor._kernel import mark, program, spawn
from governor._kernel.waiting import until
from governor._protocol.messages import Finished, Started
from governor._state import journal
from governor._values.names import command_line
from governor.errors import EXPECTED

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal

    from governor._keeper.site import Site
    from governor._kernel.waiting import Steps
    from governor._limits.base import Backend
    from governor._protocol.messages import Run
    from governor._verdict.evidence import Evidence
else:
    import _signal as signal

_EXIT_STATUS_WAIT_S = 30
_LEAST_FILE_BYTES = max(journal.history_bytes() // 2, 16 << 20)  # What the keeper's own files can grow to.


class OnlyCommand(Command):
    def _has_main_ended(self) -> bool:
        if self.tree.root_status is None and not self.box.isolation.has_main_ended():
            return False
        self.box.loop.forget(self.box.isolation.main_ended_fd or -1)
        return True


class OneOffBox(Box):
    def __init__(self, request: Run, site: Site, fds: list[int], keepers_swept: int | None) -> None:
        super().__init__(request.box, site, command_line(request.command.argv) if RECORDS_COMMANDS else None)
        self._request = request
        self._fds = fds
        self._keepers_swept = keepers_swept
        self._only = self.commands[request.box.id] = OnlyCommand(
            self, request.command, site.peers.caller, self.description
        )

    def carry_out(self, backend: Backend | Exception) -> Finished:
        """Raises one of EXPECTED only if the program never ran."""
        try:
            self._plan(backend, kill_all_on_oom="memory" in self.spec.policy.kill_on)
            has_started = self._launch()
        except EXPECTED as error:
            self._give_up(error)
            raise
        except Exception as error:
            if self.tree.root:  # The program may be running, so this is for the template to clean up.
                raise
            raise self._give_up_unexpectedly(error) from None
        evidence: Evidence | None = self._run(self._follow(has_started))
        self.has_survivors = bool(self._only.survivors)
        if evidence is None:
            self._give_up(failure := self.isolation.failure())
            raise failure
        self._only.is_live = False
        self._remove()
        self.loop.add(self._attend())
        report = self.loop.run(judgment.conclude(self._only, evidence))
        self._vacate()
        return Finished(report, False, self._keepers_swept, self.site.history.failure)

    def _launch(self) -> bool:
        """False if the isolation gave up before the program's start."""
        request, command, isolation, spec = self._request, self._only, self.isolation, self.spec
        streams = request.command.streams
        command.tree, command.enclosure = self.tree, self.enclosure
        fds = dict(zip(streams.numbers, self._fds, strict=False))
        child = isolation.child(request.command, fds, self._fds[-1] if request.has_folder_fd else None)
        command.folder = isolation.workdir
        command.plan = plan = Plan(self.limits, spec.rlimits, mark.mark_of(spec.id))
        plan.note_output(self.limits, streams, command.kill_on)
        plan.check_logs(self.limits, streams, fds)
        isolation.hand_over(fds, streams.terminal_number)
        child.umask, child.rlimits = spec.umask, plan.rlimits
        if not spec.policy.new_session and streams.terminal_number is None:
            child.process_group = spec.process_group
        # The git guard copies packs of any size, so its keeper can't take on the command's limits.
        if request.may_keep_rlimits and not self.enclosure.needs_fork and not spec.policy.protect_git:
            spawn.keep_rlimits(plan.rlimits, _LEAST_FILE_BYTES)
        command.container_times = self.container.times_enforced()
        self._commit()
        try:
            self.tree.plant(self.enclosure.start(child))
        except FileNotFoundError as error:
            raise program.explained(error, child.path, child.cwd_fd) from None
        for number, fd in fds.items():  # Close its pipes, so that their other ends see it close them.
            if number in streams.file_numbers:
                command.files[number] = fd
            else:
                self._fds.remove(fd)
                os.close(fd)
        has_started = isolation.attach(self.tree, self._before_start)
        command.begin(isolation.main_pid or self.tree.root, isolation.released_at or child.released_at)
        return has_started

    def _before_start(self, inner_pid: int) -> None:
        try:
            self._listen_inside(inner_pid)
        except EXPECTED:
            self.loop.run(self._only.kill_all())  # Closing the isolation would let the program go.
            raise

    def _follow(self, has_started: bool) -> Steps[Evidence | None]:
        """None if the program never ran, and no limit explains that."""
        command, isolation, enclosure = self._only, self.isolation, self.enclosure
        if has_started:
            place = (enclosure.unit, enclosure.cgroup, isolation.name)
            warnings = self._warnings() | command.plan.unenforced
            command.peer.tell(Started(command.main_pid, *place, command.enforced(), warnings, self._fallback()))
            if isolation.main_ended_fd is not None:
                self.loop.watch(isolation.main_ended_fd, command.notice_end)
            yield from command.watch()
            self.loop.forget(isolation.main_ended_fd or -1)
        orphans_killed = yield from self._clear_away()
        childs = judgment.returncode_of(self.tree.root_status)
        returncode = isolation.returncode(childs)
        evidence = yield from judgment.gather(command, 1 if returncode is None else returncode)
        if (returncode is None or not has_started) and not (evidence.hits.touches or evidence.stopped_for):
            return None
        evidence = evidence._replace(notes=(yield from self.git.check(is_last=True)))
        may_be_exit_code = isolation.hides_signals and childs > 128
        if orphans_killed or may_be_exit_code:
            return evidence._replace(orphans_killed=orphans_killed, may_be_exit_code=may_be_exit_code)
        return evidence

    def _clear_away(self) -> Steps[int]:
        """Kill all that is left. Returns how many processes had outlived the main one."""
        tree, orphans = self.tree, 0
        if tree.is_empty():
            return 0
        is_deserted = self.isolation.is_deserted()
        if not is_deserted:
            tree.written_bytes()  # Now, since a PID namespace that is torn down takes its figures with it.
            self.enclosure.cpu_s()
        if self._only.main_has_ended:
            orphans = 0 if is_deserted else len(tree.agent_members())
            if self.isolation.holds_exit_status() and tree.root_status is None:
                if orphans:
                    tree.signal(signal.SIGKILL)
                    self.enclosure.thaw()
                self.isolation.release()
                yield from until(lambda: tree.is_empty() or tree.root_status is not None, _EXIT_STATUS_WAIT_S)
        yield from self._only.kill_all()
        return orphans
