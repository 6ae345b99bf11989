"""Which runs this process is inside."""

from __future__ import annotations

import resource
import sys

from governor._kernel import mark
from governor._state import live


def enclosing_pools() -> set[str]:
    """The pools of the run whose mark we carry, of the run whose mark its keeper carries, and so on outwards."""
    found: set[str] = set()
    if sys.platform == "linux" and mark.inside_a_run():
        runs = {mark.mark_of(run["run_id"]): run for stem in live.stems() if (run := live.read_description(stem))}
        pid = 0
        try:
            while run := runs.pop(resource.prlimit(pid, mark.RLIMIT_LOCKS)[0], None):
                found.add(run["pool"])
                pid = run["keeper_pid"]
        except OSError:
            pass  # That keeper has just ended.
    return found
