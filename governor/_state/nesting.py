"""Which runs this process is inside."""

from __future__ import annotations

import sys

from governor._kernel import mark
from governor._state import live


def enclosing_pools() -> set[str]:
    """The pools of the run whose mark we carry, of the run whose mark its keeper carries, and so on outwards."""
    found: set[str] = set()
    if sys.platform == "linux" and mark.inside_a_run():
        described = filter(None, map(live.read_description, live.stems()))
        # The marks of a sandbox's commands differ from its own in their last bits.
        runs = {mark.mark_of(run["run_id"]) | mark.MOST_SLOTS: run for run in described}
        pid = 0
        while run := runs.pop((mark.mark_on(pid) or 0) | mark.MOST_SLOTS, None):
            found.add(run["pool"])
            pid = run["keeper_pid"]
    return found
