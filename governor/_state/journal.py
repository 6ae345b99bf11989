"""Appending to the run history. `history` reads it, and docs/operating.md gives the format.

The history is a row of JSON-lines segments. Each is named by the number of lines before it, so a reader that comes
late knows how many records it missed. A full segment is made read-only, which tells other writers to move on.
"""

from __future__ import annotations

import errno
import fcntl
import json
import os
from typing import Any

from governor._linux.waiting import Steps, finish, polled
from governor._policy.quantities import parse_size
from governor._state.location import state_dir, subfolder
from governor._text.names import printable
from governor.errors import SandboxPolicyError

VERSION = 1
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False, default=str)
_SEGMENTS = 8
_DEFAULT_BYTES = 64 << 20
_LOCK_WAIT_S = 5  # If the lock is held for longer than this, its holder must have been stopped.


def history_bytes() -> int:
    text = os.environ.get("GOVERNOR_HISTORY_BYTES")
    try:
        return parse_size(text) if text else _DEFAULT_BYTES
    except SandboxPolicyError as error:
        raise SandboxPolicyError(f"GOVERNOR_HISTORY_BYTES: {error}") from None


def records_commands() -> bool:
    return os.environ.get("GOVERNOR_RECORD_COMMAND", "").strip().lower() not in ("0", "no", "false", "off")


def segments(folder: str) -> list[tuple[int, str]]:
    """(number of its first line, path) for each segment, oldest first."""
    try:
        names = os.listdir(folder)
    except FileNotFoundError:
        return []
    stems = (name.removesuffix(".jsonl") for name in names if name.endswith(".jsonl"))
    return sorted((int(stem), f"{folder}/{stem}.jsonl") for stem in stems if stem.isascii() and stem.isdigit())


def encode_line(record: dict[str, Any]) -> bytes:
    return (_ENCODER.encode(record) + "\n").encode("ascii")


def run_record(description: dict[str, Any], report: dict[str, Any]) -> dict[str, Any]:
    kept = {key: description[key] for key in ("started_at", "pool", "command", "limits")}
    if description.get("waited_s") is not None:
        kept["waited_s"] = description["waited_s"]
    if description.get("is_in_runs_usage"):
        kept["is_in_runs_usage"] = True
    return {"v": VERSION, "kind": "run", **report, **kept}


def sandbox_record(description: dict[str, Any], figures: dict[str, Any]) -> dict[str, Any]:
    kept = {key: description[key] for key in ("run_id", "agent", "backend", "started_at", "pool", "limits")}
    return {"v": VERSION, "kind": "sandbox", **kept, **figures}


def start_failure_record(description: dict[str, Any], error: Exception) -> dict[str, Any]:
    kept = {key: description[key] for key in ("run_id", "agent", "backend", "started_at", "pool")}
    # An error's text can name the program, so it is left out when commands are not recorded.
    text = str(error)[:1000] if description["command"] else type(error).__name__
    return {"v": VERSION, "kind": "start_failure", **kept, "error": text}


class Journal:
    """One process's writer of the history. It keeps the newest segment open between records."""

    def __init__(self) -> None:
        self._segment_bytes = history_bytes() // _SEGMENTS
        self._lock_fd = self._fd = -1
        self.failure: str | None = None  # This is a warning, if the last record could not be written.

    def append(self, record: dict[str, Any]) -> None:
        finish(self.appending(record))

    def appending(self, record: dict[str, Any]) -> Steps[None]:
        """Append a record. If the state folder is full or read-only, this sets `failure` and lets the run go on."""
        if not self._segment_bytes:
            return
        line, self.failure = encode_line(record), None
        try:
            locked = self._try_lock() or (yield from polled(self._try_lock, _LOCK_WAIT_S))
            try:
                size = self._open_newest(len(line) if locked else None)
                if size and os.pread(self._fd, 1, size - 1) != b"\n":
                    line = b"\n" + line  # This ends the line that a crash or a full disk cut short.
                if os.write(self._fd, line) < len(line):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            finally:
                fcntl.flock(self._lock_fd, fcntl.LOCK_UN)
        except OSError as error:
            self.close()
            self.failure = (
                f"The history in {printable(state_dir())} can't be written ({error.strerror}), so runs are neither "
                "recorded nor counted. Make room there, or set GOVERNOR_STATE_DIR to another folder."
            )

    def close(self) -> None:
        for fd in (self._lock_fd, self._fd):
            if fd >= 0:
                os.close(fd)
        self._lock_fd = self._fd = -1

    def _try_lock(self) -> bool:
        if self._lock_fd < 0 or not os.fstat(self._lock_fd).st_nlink:
            self.close()
            self._lock_fd = os.open(subfolder("history", create=True) + "/lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(self._lock_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _open_newest(self, room_bytes: int | None) -> int:
        """Open the segment to write to as `_fd`, and return its size.

        `room_bytes` is None when the lock could not be had. A segment is then not replaced for being full.
        """
        if self._fd >= 0:
            status = os.fstat(self._fd)
            if self._takes(status, room_bytes):
                return status.st_size
            os.close(self._fd)
            self._fd = -1
        folder = subfolder("history", create=True)
        existing = segments(folder)
        first, size = 0, 0
        if existing:
            first, path = existing[-1]
            status = os.stat(path)
            if self._takes(status, room_bytes):
                size = status.st_size
            else:
                os.chmod(path, 0o400)
                with open(path, "rb") as full:
                    first += max(1, sum(1 for _ in full))
                for _, old_path in existing[: 1 - _SEGMENTS]:
                    os.unlink(old_path)
        self._fd = os.open(f"{folder}/{first:012}.jsonl", os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        return size

    def _takes(self, status: os.stat_result, room_bytes: int | None) -> bool:
        fits = room_bytes is None or not status.st_size or status.st_size + room_bytes <= self._segment_bytes
        return bool(fits and status.st_nlink and status.st_mode & 0o200)


def has_record(run_id: str) -> bool:
    """Whether a run that ended lately got its record written."""
    return _line_of(run_id) is not None


def recorded_duration_s(run_id: str) -> float | None:
    try:
        return float((_line_of(run_id) or b"").partition(b'"duration_s":')[2].partition(b",")[0])
    except ValueError:
        return None


def _line_of(run_id: str) -> bytes | None:
    key = b'"run_id":"%s"' % run_id.encode()
    try:
        for _, path in segments(subfolder("history"))[::-1]:
            with open(path, "rb") as segment:
                for line in segment:
                    if key in line and line.endswith(b"}\n"):
                        return line
    except OSError:
        pass
    return None
