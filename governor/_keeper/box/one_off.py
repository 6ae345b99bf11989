"""A one-off run: a box with one command, which ends with that command."""

from __future__ import annotations

import os

from governor._keeper.box.base import RECORDS_COMMANDS, Box
from governor._keeper.box.stops import CALLER_GAVE_UP
from governor._keeper.command.command import Command
from governor._keeper.command.plan import plan_command
from governor._keeper.processes.peers import Peer
from governor._keeper.processes.site import Site
from governor._limits.base import Backend
from governor._linux import spawn
from governor._linux.waiting import Steps, until
from governor._policy.limits import with_changes
from governor._protocol.messages import Finished, Run
from governor._state import journal
from governor._text.names import command_line
from governor._verdict.evidence import Evidence
from governor.errors import EXPECTED

_LEAST_FILE_BYTES = max(journal.history_bytes() // 2, 16 << 20)  # The keeper's own files can grow to this size.


class OneOffBox(Box):
    """`fds` are the command's descriptors, and then its folder's. The box takes out those that it closes."""

    def __init__(self, request: Run, site: Site, fds: list[int], keepers_swept: int | None) -> None:
        super().__init__(request.box, site, command_line(request.command.argv) if RECORDS_COMMANDS else None)
        self._request = request
        self._fds = fds
        self._keepers_swept = keepers_swept

    def carry_out(self, backend: Backend | Exception) -> Finished:
        """This raises one of EXPECTED only if the program never ran."""
        facilities = self.facilities
        try:
            command = self._open(backend)
            warnings = self.loop.run(self._launch(command, self._fds))
        except Exception as error:
            if facilities.census.unclaimed.root and not isinstance(error, EXPECTED):
                raise  # The program may be running, so this is for the template to clean up.
            error = facilities.give_up(error)
            self._vacate()
            raise error from None
        command.peer.tell(self._started(command, facilities.warnings() | warnings, facilities.fallback()))
        self._weigh_session(command)
        evidence = self._run(self._follow(command))
        facilities.has_survivors = bool(command.findings.survivors)
        facilities.remove()
        evidence = evidence._replace(
            snapshot=facilities.view.kept_as, notes=evidence.notes + facilities.view.last_words
        )
        self.loop.add(self._attend())
        finished = self.loop.run(self._conclude(command, evidence))
        self._vacate()
        return finished._replace(keepers_swept=self._keepers_swept)

    def _open(self, backend: Backend | Exception) -> Command:
        facilities = self.facilities
        spec = self._request.command
        kill_on = self.spec.policy.kill_on
        limits = with_changes(self.spec.policy._asdict(), {})
        plan = plan_command(limits, self.spec.rlimits, facilities.census.unclaimed.mark, spec.streams, kill_on)
        facilities.lay_out(backend, plan)
        caller = self.site.peers.caller
        command = Command(spec, caller, self.listing.description, plan, facilities.enclosure, kill_on, self._reports)
        if facilities.view.plan.isolation == "none":
            self._open_directly(command)
        else:
            self._open_with_spawner(command)
        self._equip()
        return command

    def _open_directly(self, command: Command) -> None:
        folder_fd = self._fds[-1] if self._request.has_folder_fd else None
        command.folder = "/" if folder_fd is None else f"/proc/self/fd/{folder_fd}"
        if self._request.may_keep_rlimits and not command.enclosure.needs_fork:
            spawn.keep_rlimits(command.plan.rlimits, _LEAST_FILE_BYTES)
        self.facilities.open_directly(folder_fd)

    def _open_with_spawner(self, command: Command) -> None:
        view = self.facilities.view
        streams = command.spec.streams
        command.folder = view.plan.workdir
        view.plan.check_program(command.spec.argv[0], view.plan.env, command.folder)
        by_number = dict(zip(streams.numbers, self._fds, strict=False))
        files = [fd for number, fd in by_number.items() if number in streams.file_numbers]
        # Under the command's own limit on open files, the spawner might have no room for `pass_fds`.
        rlimits = command.plan.rlimits if max(streams.numbers, default=0) <= 2 else {}
        view.isolation.console_fd = next(filter(os.isatty, by_number.values()), None)
        self.facilities.open_with_spawner(rlimits, files, has_tty=streams.terminal_number is not None)

    def _follow(self, command: Command) -> Steps[Evidence]:
        if not command.peer.is_there:
            command.stop(CALLER_GAVE_UP, has_grace=False)
        yield from until(lambda: command.main_has_ended or command.is_ending)
        evidence, _ = yield from self._inquest.wind_up(command, lambda: self._steered)
        yield from self.facilities.network.catch_up()
        command.note_judged()
        git_notes = yield from self.facilities.git.check(is_last=True)
        return evidence._replace(notes=evidence.notes + git_notes)

    def _note_leaving(self, peer: Peer) -> None:
        if peer is self.site.peers.caller:
            self.roster.commands[self.spec.id].stop(CALLER_GAVE_UP, has_grace=False)
        super()._note_leaving(peer)
