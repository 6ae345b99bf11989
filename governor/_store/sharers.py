"""The other boxes that have a box's writable binds. The last of them to end gives the files there to their owner."""

from __future__ import annotations

import contextlib
import functools
import os

from governor._policy.binds import holds
from governor._store.holder import Holder
from governor.errors import SandboxNotAvailable

_ENDING = "ending"  # A box that has this file takes over from no other.
_SINCE = "since-"  # A file of this name and a time asks a box to give back what was changed from then on.


class Sharers:
    """Making one marks the box as ending. `since` is then the time from which its binds' files are its to give back."""

    def __init__(self, holder: Holder, created_at: float) -> None:
        self._holder = holder
        self._has_taken_over: dict[str, bool] = {}
        with contextlib.suppress(OSError):  # On a full disk, the worst is that some files keep their owners.
            _touch(f"{holder.path}/{_ENDING}")
        asked = [float(name.removeprefix(_SINCE)) for name in os.listdir(holder.path) if name.startswith(_SINCE)]
        self.since = min([created_at, *asked])

    def take_over(self, path: str) -> bool:
        """Whether another box still has this path, and so must find its owner unchanged. That box is then asked."""
        for folder, bind in self._binds:
            if holds(bind, path):
                if folder not in self._has_taken_over:
                    self._has_taken_over[folder] = self._ask(folder)
                if self._has_taken_over[folder]:
                    return True
        return False

    def _ask(self, folder: str) -> bool:
        try:
            _touch(f"{folder}/{_SINCE}{self.since}")
        except OSError:
            return False
        return os.path.exists(f"{folder}/manifest.json") and not os.path.exists(f"{folder}/{_ENDING}")

    @functools.cached_property
    def _binds(self) -> list[tuple[str, str]]:
        """Each other box's folder in the store, with each of its binds."""
        binds = []
        for other in self._holder.store.holders("boxes"):
            with contextlib.suppress(SandboxNotAvailable):
                manifest = other.load_if_there()
                if manifest and other.path != self._holder.path and not os.path.exists(f"{other.path}/{_ENDING}"):
                    binds += [(other.path, bind) for bind in manifest.bind_rw]
        return binds


def _touch(path: str) -> None:
    os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
