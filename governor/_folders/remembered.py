"""The state folders that the service has seen, so that a moved one is still found when nothing is using it."""

from __future__ import annotations

import os

from governor._folders.checkpoint import Checkpoint
from governor._folders.site import Site

_NAME = "folders"


def load() -> list[tuple[int, str]]:
    """(uid, path) of each."""
    try:
        return [(uid, path) for uid, path in (Checkpoint(_NAME).load() or {}).get("folders", ())]
    except OSError:
        return []


def update(before: list[tuple[int, str]], sites: list[Site]) -> list[tuple[int, str]]:
    """One that is reached through a process's own mount tree goes with that process, and is not kept."""
    now = sorted({(site.uid, os.path.normpath(site.path)) for site in sites if site.has_history and not site.view})
    if now != before:
        try:
            Checkpoint(_NAME).save({"folders": now})
        except OSError:
            pass  # The totals can't be saved either, and that is reported.
    return now
