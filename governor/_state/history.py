"""Reading the run history."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from governor._state.journal import VERSION, segments
from governor._state.location import subfolder
from governor._verdict.evidence import UNKNOWN_USAGE

Record = dict[str, Any]

_NUMBER = (int, float)
_TEXT = (str,)
_TEXT_OR_NONE = (str, type(None))
_COMMON = {"run_id": _TEXT, "agent": _TEXT, "backend": _TEXT, "pool": _TEXT_OR_NONE, "started_at": _NUMBER}
_SHAPES: dict[str, dict[str, Any]] = {
    "start_failure": {**_COMMON, "error": _TEXT},
    "sandbox": {**_COMMON, "duration_s": _NUMBER, "limits": (dict,), "memory_peak_bytes": (int,)},
    "run": {
        **_COMMON,
        "outcome": _TEXT,
        "message": _TEXT,
        "exit_code": (int,),
        "duration_s": _NUMBER,
        "retryable": (bool,),
        "command": _TEXT_OR_NONE,
        "hits": (list,),
        "usage": (dict,),
        "limits": (dict,),
        "enforced": (dict,),
    },
}
# Records of earlier releases lack these.
_OPTIONAL = {"sandbox": _TEXT_OR_NONE, "isolation": _TEXT, "denied": (list,)}
_LATER_FIGURES = ("waited_s", "memory_usual_bytes")
_DENIAL = {"host": _TEXT, "port": (int,), "count": (int,)}
_HIT = {"limit": _TEXT, "owner": _TEXT, "count": (int,), "at_s": _NUMBER}
_USAGE = dict.fromkeys(UNKNOWN_USAGE, (*_NUMBER, type(None)))
MOST_LINE_BYTES = 1 << 20  # A real record is about a thousandth of this size.
_LATEST_TIME = 1e11  # This is in the year 5138, which every calendar function still accepts.


class HistoryCursor(NamedTuple):
    """A place in the history."""

    segment: int = 0  # A segment is named by the number of its first line.
    offset: int = 0  # The offset is in bytes from the start of that segment.
    line: int = 0  # This counts the lines before this place, since the history began.
    # The checksum of the segment's first line shows when a history was deleted and a new one uses the same names.
    checksum: int = 0


class HistoryReader:
    """Reads on from a cursor. Damaged lines and records of a later version are skipped, one by one."""

    def __init__(self, cursor: HistoryCursor | None = None) -> None:
        self.cursor = cursor or HistoryCursor()  # The cursor is just after the last record given out.
        self.missed = 0  # This counts the records that left the capped history before they were read.
        self.damaged = 0

    def __iter__(self) -> Iterator[Record]:
        """Give each record that is new since the last pass, oldest first."""
        existing = segments(subfolder("history"))
        # Segments are deleted oldest first. So if the cursor's segment is gone while an older one exists, the whole
        # history was deleted and has begun again.
        if existing and existing[0][0] < self.cursor.segment and self.cursor.segment not in dict(existing):
            self.cursor = HistoryCursor()
        for first, path in existing:
            if first < self.cursor.segment:
                continue
            try:
                segment = open(path, "rb")  # noqa: SIM115
            except FileNotFoundError:
                # It was deleted after the listing. The next segment's name shows how many records were missed.
                continue
            with segment:
                checksum = zlib.crc32(segment.readline(MOST_LINE_BYTES))
                if (first, checksum) != (self.cursor.segment, self.cursor.checksum):
                    self.missed += max(0, first - self.cursor.line)
                    self.cursor = HistoryCursor(first, 0, first, checksum)
                elif (size := segment.seek(0, 2)) < self.cursor.offset:
                    # A power cut has removed lines that were already read.
                    self.cursor = self.cursor._replace(offset=size)
                segment.seek(self.cursor.offset)
                for line, size_bytes in _lines(segment):
                    if not line.endswith(b"\n") and first == existing[-1][0]:
                        return  # The last line is still being written.
                    if not self.cursor.offset and size_bytes <= MOST_LINE_BYTES:
                        # The first line may have been only half written when its checksum was taken above.
                        checksum = zlib.crc32(line)
                    self.cursor = HistoryCursor(first, self.cursor.offset + size_bytes, self.cursor.line + 1, checksum)
                    if (record := parse_record(line)) is not None:
                        yield record
                    else:
                        self.damaged += 1


def _lines(segment: IO[bytes]) -> Iterator[tuple[bytes, int]]:
    """Yield each line and its size.

    Only the end of an overlong line is given, because after a power cut a whole record may follow a stretch of zeros.
    """
    while piece := segment.readline(MOST_LINE_BYTES):
        line, size_bytes = piece, len(piece)
        while len(piece) == MOST_LINE_BYTES and not piece.endswith(b"\n"):
            piece = segment.readline(MOST_LINE_BYTES)
            line, size_bytes = (line + piece)[-MOST_LINE_BYTES:], size_bytes + len(piece)
        yield line if size_bytes == len(line) or b"\0" in line else line[-1:], size_bytes


def parse_record(line: bytes) -> Record | None:
    """The record on this line, if it is whole and every field has its type and a possible value."""
    try:
        # After a power cut, a file can hold a stretch of zeros in place of the end of a record.
        record: Record = json.loads(line.rpartition(b"\0")[2].decode())
    except (ValueError, RecursionError):
        return None
    if not _fits(record, {"v": (int,), "kind": _TEXT}) or record["v"] != VERSION or record["kind"] not in _SHAPES:
        return None
    if not _fits(record, _SHAPES[record["kind"]]) or not 0 <= record["started_at"] < _LATEST_TIME:
        return None
    if not _fits(record, {key: kinds for key, kinds in _OPTIONAL.items() if key in record}):
        return None
    if record["kind"] == "start_failure":
        return record
    figures = [record["duration_s"], *record["limits"].values(), record.get("memory_peak_bytes", 0)]
    figures += [record[name] for name in _LATER_FIGURES if record.get(name) is not None]
    return record if _are_sound(figures) and (record["kind"] != "run" or _has_sound_figures(record)) else None


def _has_sound_figures(record: Record) -> bool:
    usage = {"held_s": None} | record["usage"]  # Records of earlier releases lack `held_s`.
    if not _fits(usage, _USAGE) or not all(_fits(hit, _HIT) for hit in record["hits"]):
        return False
    denied = record.get("denied", ())
    if not all(_fits(denial, _DENIAL) for denial in denied):
        return False
    figures = [denial["count"] for denial in denied]
    figures += [figure for name in _USAGE if (figure := usage[name]) is not None]
    return _are_sound(figures + [hit[name] for hit in record["hits"] for name in ("count", "at_s")])


def _are_sound(figures: list[Any]) -> bool:
    return all(type(figure) in _NUMBER and 0 <= figure < 1 << 64 for figure in figures)


def _fits(value: object, shape: dict[str, Any]) -> bool:
    return isinstance(value, dict) and all(type(value.get(key, ...)) in kinds for key, kinds in shape.items())
