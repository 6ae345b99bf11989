"""Which runs this process is inside."""

from __future__ import annotations

import sys

from governor._linux import mark
from governor._state import live


def enclosing_pools() -> set[str]:
    """Return the pools of all the runs that this process is inside.

    This process's mark names the innermost run. The mark on that run's keeper names the next, and so on outwards.
    """
    found: set[str] = set()
    if sys.platform == "linux" and mark.inside_a_run():
        boxes = [box for stem in live.stems() if (box := live.read_description(stem))]
        number = mark.mark_on(0)
        while box := next((box for box in boxes if mark.is_of(number, box["run_id"], bool(box.get("sandbox")))), None):
            boxes.remove(box)
            found.add(box["pool"])
            number = mark.mark_on(box["keeper_pid"])
    return found
