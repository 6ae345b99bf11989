"""The commands that a box has at present."""

from __future__ import annotations

from governor._keeper.command.command import Command
from governor._keeper.command.refusals import Refusals
from governor._protocol.messages import FirstRefusal
from governor._protocol.proxying import Refused, Unreached
from governor._state.live import Description


class Roster:
    def __init__(self) -> None:
        # These commands are starting, are running, or have processes in the background. The key is the run's id.
        self.commands: dict[str, Command] = {}
        # A sandbox lists each command here from the request for it until its result, even while it waits to start.
        self.asked_for: dict[str, Description] = {}
        self.refusals = Refusals()

    def started(self) -> list[Command]:
        """Return the commands that may have processes."""
        return [command for command in self.commands.values() if command.is_live or command.is_in_background]

    def has_agent_processes(self) -> bool:
        """Return whether any of the agent's processes may be alive. A command that is about to start counts too."""
        if any(run_id not in self.commands for run_id in self.asked_for):
            return True
        return any(
            command.is_in_background or not command.main_has_ended or command.has_processes()
            for command in self.commands.values()
        )

    def note_report(self, report: Refused | Unreached) -> None:
        """Note a connection that has failed. The proxy can't tell whose that was, so each result will mention it."""
        running = [command for command in self.commands.values() if not command.is_in_background]
        if isinstance(report, Unreached):
            for command in running:
                command.findings.note_unreached(report.why)
            return
        self.refusals.note(report.host, report.port)
        for command in running:
            command.findings.note_refused(report.host, report.port)
        # The commands share one `on_event`, so only the latest of them is told.
        listening = [command for command in running if command.spec.wants_events]
        if listening and self.refusals.is_news(report.host, report.port):
            listening[-1].tell_event(FirstRefusal(report.host, report.port))
