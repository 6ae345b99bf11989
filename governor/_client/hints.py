"""Sentences for a result's message that come from what the command printed.

Only the caller has the output, so they are added here, after the verdict. The output is the agent's own text: it can
suggest a cause, and never changes an outcome.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from governor._protocol.messages import Finished

if TYPE_CHECKING:
    from governor._isolation.base import Plan


def hints_for(finished: Finished, tail: bytes) -> list[str]:
    pickled_plan, folder, nofile = finished.clues or (None, "/", None)
    # "Too many open files in system" is the host's limit, and not the run's.
    said = tail.lower().replace(b"too many open files in system", b"")
    hints = []
    if nofile and (b"too many open files" in said or b"emfile" in said):
        from governor._verdict import advice

        hints.append(advice.on_open_files("Its output says that it had", nofile))
    if "protect_git" in finished.report["enforced"] and b"could not " in said:
        from governor._git.hints import unsaved_settings

        found = unsaved_settings(tail)  # git reports this, and often exits with 0 all the same.
        if found:
            return hints + found
    if pickled_plan and tail.strip():
        import pickle

        plan: Plan = pickle.loads(pickled_plan)
        hints += plan.explain_copies(tail) or _about_git(plan, tail, folder) or plan.explain(tail, folder)
    return hints


def _about_git(plan: Plan, tail: bytes, folder: str) -> list[str]:
    from governor._git.hints import borrowed_objects, out_of_view

    policy = plan.policy
    for path, place in policy.bind_at:
        if (folder + "/").startswith(place.rstrip("/") + "/"):
            folder = path + folder[len(place.rstrip("/")) :]
            break
    binds = [os.path.realpath(path) for path in (*policy.bind_ro, *policy.writable)]
    folder = os.path.realpath(folder)
    hints = out_of_view(tail, folder, binds) if policy.protect_git else []
    return hints or borrowed_objects(tail, folder, binds)
