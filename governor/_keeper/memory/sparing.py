"""Sparing an agent when one of its own commands runs out of memory, in a one-off run whose `kill_on` lacks `memory`.

The OOM killer takes the largest process, and an agent can be larger than each process of a parallel build. An agent
gives each of its commands a process group, so that it can end that command as a whole. So the main process's group is
taken for the agent, and any other process counts as larger by half of the ceiling.
"""

from __future__ import annotations

from governor._keeper.command.command import Command
from governor._linux import procfs
from governor._linux.spawn import FIRST_VICTIM
from governor._linux.waiting import NEVER, Steps, pause

_FASTEST_ALLOCATION = 4 << 30  # This is in bytes a second.
_SHORTEST_S = 0.02
_LONGEST_S = 0.25


def spared_pids(main: Command) -> set[int]:
    """Return the agent's own processes, by the last reading of its tree."""
    processes = main.tree.processes
    groups = {process.group for process in processes if process.pid == main.tree.root}
    return {process.live_task for process in processes if process.group in groups}


def expose_commands(main: Command) -> Steps[None]:
    """With a cgroup, the agent starts as a `LATER_VICTIM`. Make each process outside its group a `FIRST_VICTIM`.

    Nothing announces a new process, so the less room is left, the sooner this looks again. Children inherit the score.
    """
    exposed: set[int] = set()
    while main.is_live:
        room_bytes = main.limits.get("memory_bytes", NEVER) - (main.enclosure.current()[0] or 0)
        if room_bytes < 2 * _LONGEST_S * _FASTEST_ALLOCATION:
            others = {process.live_task for process in main.tree.last_members()} - spared_pids(main)
            for pid in others - exposed:
                procfs.set_oom_score(pid, FIRST_VICTIM)
            exposed = others
        wait_s = min(max(room_bytes / _FASTEST_ALLOCATION / 2, _SHORTEST_S), _LONGEST_S)
        yield from pause(wait_s)
