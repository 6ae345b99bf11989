"""A one-off run: a box with one command, which ends with that command."""

from __future__ import annotations

import os

from governor._keeper.box.base import CALLER_GAVE_UP, RECORDS_COMMANDS, Box
from governor._keeper.box.sampler import Sampler
from governor._keeper.command import judgment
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

_LEAST_FILE_BYTES = max(journal.history_bytes() // 2, 16 << 20)  # What the keeper's own files can grow to.


class OneOffBox(Box):
    """`fds` are the command's descriptors, and then its folder's. The box takes out those that it closes."""

    def __init__(self, request: Run, site: Site, fds: list[int], keepers_swept: int | None) -> None:
        super().__init__(request.box, site, command_line(request.command.argv) if RECORDS_COMMANDS else None)
        self._request = request
        self._fds = fds
        self._keepers_swept = keepers_swept

    def carry_out(self, backend: Backend | Exception) -> Finished:
        """Raises one of EXPECTED only if the program never ran."""
        place = self.place
        try:
            command = self._open(backend)
            warnings = self.loop.run(self._launch(command, self._fds))
        except Exception as error:
            if place.census.unclaimed.root and not isinstance(error, EXPECTED):
                raise  # The program may be running, so this is for the template to clean up.
            error = place.give_up(error)
            self._vacate()
            raise error from None
        command.peer.tell(self._started(command, place.warnings() | warnings, place.fallback()))
        self._weigh_session(command)
        evidence = self._run(self._follow(command))
        place.has_survivors = bool(command.survivors)
        place.remove()
        evidence = evidence._replace(snapshot=place.kept_as, notes=evidence.notes + place.last_words)
        self.loop.add(self._attend())
        finished = self.loop.run(judgment.conclude(place, command, evidence, has_background=False))
        self._vacate()
        return finished._replace(keepers_swept=self._keepers_swept)

    def _open(self, backend: Backend | Exception) -> Command:
        place, spec, request, streams = self.place, self.spec, self._request, self._request.command.streams
        limits, kill_on = with_changes(spec.policy._asdict(), {}), spec.policy.kill_on
        plan = plan_command(limits, spec.rlimits, place.census.unclaimed.mark, streams, kill_on)
        place.lay_out(backend, plan)
        self._sampler = Sampler(place, self._ceilings)
        command = Command(
            request.command, self.site.peers.caller, place.description, plan, place.enclosure, kill_on, self._reports
        )
        if place.plan.isolation == "none":
            folder_fd = self._fds[-1] if request.has_folder_fd else None
            command.folder = "/" if folder_fd is None else f"/proc/self/fd/{folder_fd}"
            if request.may_keep_rlimits and not place.enclosure.needs_fork:
                spawn.keep_rlimits(plan.rlimits, _LEAST_FILE_BYTES)
            place.open_directly(folder_fd)
        else:
            command.folder = place.plan.workdir
            place.plan.check_program(request.command.argv[0], place.plan.env, command.folder)
            files = [
                fd for number, fd in zip(streams.numbers, self._fds, strict=False) if number in streams.file_numbers
            ]
            # Under the command's own limit on open files, the spawner might have no room for `pass_fds`.
            rlimits = plan.rlimits if max(streams.numbers, default=0) <= 2 else {}
            place.isolation.console_fd = next(filter(os.isatty, self._fds[: len(streams.numbers)]), None)
            place.open_with_spawner(rlimits, files, has_tty=streams.terminal_number is not None)
        return command

    def _follow(self, command: Command) -> Steps[Evidence]:
        if not command.peer.is_there:
            command.stop(CALLER_GAVE_UP, has_grace=False)
        yield from until(lambda: command.main_has_ended or command.is_ending)
        evidence, _ = yield from judgment.wind_up(self.place, command, lambda: self._steered)
        command.is_live = False
        return evidence._replace(notes=evidence.notes + (yield from self.place.git.check(is_last=True)))

    def _note_leaving(self, peer: Peer) -> None:
        if peer is self.site.peers.caller:
            self.place.commands[self.spec.id].stop(CALLER_GAVE_UP, has_grace=False)
        super()._note_leaving(peer)
