"""The files in which the service keeps its totals together with its place in the history."""

from __future__ import annotations

import fcntl
import json
import logging
import os
import zlib
from typing import Any

from governor._state.location import state_dir, subfolder
from governor.errors import SandboxNotAvailable

_VERSION = 1  # Raise this when the format changes, and also when the histograms' buckets do.
_log = logging.getLogger("governor")


class Claim:
    """Only one service at a time may keep checkpoints in a state folder."""

    def __init__(self) -> None:
        self._fd = os.open(subfolder("service", create=True) + "/lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise SandboxNotAvailable(
                f"Another `governor serve` reports the runs in {state_dir()} already. Scrape that one, or stop it."
            ) from None

    def close(self) -> None:
        os.close(self._fd)


class Checkpoint:
    def __init__(self, name: str) -> None:
        self._path = f"{subfolder('service')}/{name}"
        self._saved = b""

    def load(self) -> dict[str, Any] | None:
        try:
            with open(self._path, "rb") as file:
                header, body = file.readline(), file.read()
        except FileNotFoundError:
            return None
        if header != _header(body):
            _log.warning("%s is damaged, or of another version. Counting the history afresh.", self._path)
            return None
        saved: dict[str, Any] = json.loads(body)
        return saved

    def save(self, content: dict[str, Any]) -> None:
        body = json.dumps(content, separators=(",", ":")).encode()
        if body == self._saved:
            return
        subfolder("service", create=True)
        with open(os.open(self._path + ".new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(_header(body) + body)
        os.replace(self._path + ".new", self._path)
        self._saved = body


def _header(body: bytes) -> bytes:
    return b"governor totals %d %08x\n" % (_VERSION, zlib.crc32(body))
