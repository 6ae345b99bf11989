"""One entry in systemd's journal for each run that a limit ended. docs/operating.md lists the fields."""

from __future__ import annotations

import _socket  # Importing `socket` would add 5 ms to the start of every helper.
import os
from typing import Any

from governor._text.names import printable

MESSAGE_ID = "6f0b1c5d8e3a4b729d41a7c2e95f3b68"
_SOCKET = "/run/systemd/journal/socket"
_WARNING = 4
_NO_LIMIT = ("exited", "signaled", "cancelled", "lost")
_RECORD_KEYS = ("run_id", "agent", "pool", "sandbox", "backend", "outcome", "exit_code", "duration_s", "command")


def log_if_limited(record: dict[str, Any], unit: str | None, address: str = _SOCKET) -> None:
    """Log the run if a limit ended it. `record` is the run's description and report.

    If the journal is absent or full, the entry is dropped without waiting.
    """
    if record["outcome"] in _NO_LIMIT:
        return
    try:
        journal = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
        try:
            journal.setblocking(False)
            journal.sendto(b"".join(_field(*item) for item in _fields(record, unit).items()), address)
        finally:
            journal.close()
    except OSError:
        pass


def _fields(record: dict[str, Any], unit: str | None) -> dict[str, object]:
    fields = {
        "MESSAGE": printable(f"Run {record['run_id']} of {record['agent']}: {record['message']}"),
        "MESSAGE_ID": MESSAGE_ID,
        "PRIORITY": _WARNING,
        "SYSLOG_IDENTIFIER": "governor",
        "GOVERNOR_RETRYABLE": int(record["retryable"]),
        "GOVERNOR_UNIT": unit,
        # These are what `journalctl --unit` and `--user-unit` accept from a sender that is outside the unit.
        "OBJECT_SYSTEMD_UNIT" if os.geteuid() == 0 else "USER_UNIT": unit,
    }
    fields |= {f"GOVERNOR_{key.upper()}": record.get(key) for key in _RECORD_KEYS}
    fields |= {f"GOVERNOR_{key.upper()}": figure for key, figure in record["usage"].items()}
    return {name: value for name, value in fields.items() if value is not None}


def _field(name: str, value: object) -> bytes:
    """Encode a field with its length in front, so that a newline in a user's text can't start another field."""
    data = str(value).encode("utf-8", "backslashreplace")
    return b"%s\n%s%s\n" % (name.encode(), len(data).to_bytes(8, "little"), data)
