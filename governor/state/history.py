"""Reading the run history."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from governor.state.folder import subfolder
from governor.state.journal import VERSION, segments
from governor.verdict.evidence import UNKNOWN_USAGE

Record = dict[str, Any]

_NUMBER = (int, float)
_TEXT_OR_NONE = (str, type(None))
_COMMON = {"run_id": str, "agent": str, "backend": str, "pool": _TEXT_OR_NONE, "started_at": _NUMBER}
_SHAPES: dict[str, dict[str, Any]] = {
    "start_failure": {**_COMMON, "error": str},
    "run": {
        **_COMMON,
        **{"outcome": str, "message": str, "exit_code": int, "duration_s": _NUMBER, "retryable": bool},
        **{"command": _TEXT_OR_NONE, "hits": list, "usage": dict, "limits": dict, "enforced": dict},
    },
}
_HIT = {"limit": str, "owner": str, "count": int, "at_s": _NUMBER}
_USAGE = dict.fromkeys(UNKNOWN_USAGE, (*_NUMBER, type(None)))


class Cursor(NamedTuple):
    """A place in the history."""

    segment: int = 0  # the number of the segment's first line
    offset: int = 0  # bytes into that segment
    line: int = 0  # lines before this place, since the history began


class Reader:
    """Reads on from a cursor. Damaged lines and records of a later version are skipped, one by one."""

    def __init__(self, cursor: Cursor | None = None) -> None:
        self.cursor = cursor or Cursor()  # just after the last record given out
        self.missed = 0  # records that left the capped history before they were read
        self.damaged = 0

    def __iter__(self) -> Iterator[Record]:
        """Give each record that is new since the last pass, oldest first."""
        existing = segments(subfolder("history"))
        if existing and existing[-1][0] < self.cursor.segment:
            self.cursor = Cursor()  # the history was deleted, and has begun again
        for first, path in existing:
            if first < self.cursor.segment:
                continue
            try:
                segment = open(path, "rb")  # noqa: SIM115
            except FileNotFoundError:
                continue  # dropped since the listing: the next segment's name accounts for it
            with segment:
                if first > self.cursor.segment or segment.seek(0, 2) < self.cursor.offset:
                    self.missed += max(0, first - self.cursor.line)
                    self.cursor = Cursor(first, 0, first)
                segment.seek(self.cursor.offset)
                for line in segment:
                    if not line.endswith(b"\n") and first == existing[-1][0]:
                        return  # still being written
                    self.cursor = Cursor(first, self.cursor.offset + len(line), self.cursor.line + 1)
                    if (record := parse_record(line)) is not None:
                        yield record
                    else:
                        self.damaged += 1


def parse_record(line: bytes) -> Record | None:
    """The record on this line, if it is whole and every field has its type."""
    try:
        # After a power cut, a file can hold a stretch of zeros in place of the end of a record.
        record = json.loads(line.rpartition(b"\0")[2], parse_constant=str)
    except (ValueError, RecursionError):
        return None
    if not _fits(record, {"v": int, "kind": str}) or record["v"] != VERSION or record["kind"] not in _SHAPES:
        return None
    if not _fits(record, _SHAPES[record["kind"]]):
        return None
    if record["kind"] == "run" and not (
        _fits(record["usage"], _USAGE)
        and all(_fits(hit, _HIT) for hit in record["hits"])
        and all(isinstance(limit, _NUMBER) for limit in record["limits"].values())
    ):
        return None
    return record  # type: ignore[no-any-return]


def _fits(value: object, shape: dict[str, Any]) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key, ...), kind) for key, kind in shape.items())
