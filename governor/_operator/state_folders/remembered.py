"""The state folders that the service has seen, so that one in an unusual place is found even while unused."""

from __future__ import annotations

import os

from governor._operator.state_folders.checkpoint import Checkpoint
from governor._operator.state_folders.location import StateLocation

_NAME = "folders"


def load() -> list[tuple[int, str]]:
    """Return the uid and the path of each remembered folder."""
    try:
        return [(uid, path) for uid, path in (Checkpoint(_NAME).load() or {}).get("folders", ())]
    except OSError:
        return []


def update(before: list[tuple[int, str]], sites: list[StateLocation]) -> list[tuple[int, str]]:
    """Remember these folders, and return the new list.

    A folder that is reached through a process's own mount tree is left out, because that path ends with the process.
    """
    now = sorted({(site.uid, os.path.normpath(site.path)) for site in sites if site.has_history and not site.view})
    if now != before:
        try:
            Checkpoint(_NAME).save({"folders": now})
        except OSError:
            pass  # Saving the totals fails in the same way, and that failure is reported.
    return now
