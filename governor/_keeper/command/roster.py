"""The commands that a box has at present."""

from __future__ import annotations

from governor._keeper.command.command import Command
from governor._state.live import Description


class Roster:
    def __init__(self) -> None:
        # These commands are starting, are running, or have processes in the background. The key is the run's id.
        self.commands: dict[str, Command] = {}
        # A sandbox lists each command here from the request for it until its result, even while it waits to start.
        self.asked_for: dict[str, Description] = {}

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

    def note_refused(self, host: str, port: int) -> None:
        """Note a connection that the proxy refused. It can't tell whose that was, so each result will mention it."""
        for command in self.commands.values():
            if not command.is_in_background:
                command.findings.note_refused(host, port)
