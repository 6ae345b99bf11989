"""The states of a command, and the moves between them.

    STARTING ── RUNNING ─┬─ (ENDING) ──── JUDGED ────────────┬─ GONE
                         └─ BACKGROUND ── BACKGROUND_ENDING ─┘

A frozen command keeps its state. `freezing.py` has the reasons for being frozen.
"""

from __future__ import annotations

import enum


class CommandState(enum.Enum):
    STARTING = enum.auto()  # Its main process has yet to start.
    RUNNING = enum.auto()  # It has started and has yet to be judged. Its main process may have just exited.
    ENDING = enum.auto()  # It has been told to end, and is in its grace or is being killed.
    JUDGED = enum.auto()  # Its evidence has been gathered, and none of its processes goes on.
    BACKGROUND = enum.auto()  # Its evidence has been gathered, and some of its processes go on in its sandbox.
    BACKGROUND_ENDING = enum.auto()  # Those processes have been told to end, or have all exited.
    GONE = enum.auto()  # It has left its sandbox's roster.


class CommandEvent(enum.Enum):
    BEGIN = enum.auto()
    END = enum.auto()
    JUDGE = enum.auto()
    GO_INTO_BACKGROUND = enum.auto()
    LEAVE = enum.auto()


_MOVES = {
    (CommandState.STARTING, CommandEvent.BEGIN): CommandState.RUNNING,
    (CommandState.RUNNING, CommandEvent.END): CommandState.ENDING,
    (CommandState.RUNNING, CommandEvent.JUDGE): CommandState.JUDGED,
    (CommandState.RUNNING, CommandEvent.GO_INTO_BACKGROUND): CommandState.BACKGROUND,
    (CommandState.ENDING, CommandEvent.JUDGE): CommandState.JUDGED,
    # Its sandbox can end between the decision that its processes go on and the result.
    (CommandState.ENDING, CommandEvent.GO_INTO_BACKGROUND): CommandState.BACKGROUND_ENDING,
    (CommandState.BACKGROUND, CommandEvent.END): CommandState.BACKGROUND_ENDING,
}


def state_after(state: CommandState, event: CommandEvent) -> CommandState:
    """An event with no move changes nothing. A command can be told to end many times, for example, or too late."""
    if event is CommandEvent.LEAVE:
        return CommandState.GONE
    return _MOVES.get((state, event), state)
