"""A set of ids that takes the same memory for a thousand jobs as for ten million."""

from __future__ import annotations

import sqlite3

from governor.batch.job import JobId


class Ids:
    """Job ids, each with its line or position.

    7, 7.0 and "7" are the same id, because tools that handle JSON turn one into another.
    """

    def __init__(self) -> None:
        # With no name, SQLite keeps what outgrows its cache in a temporary file that it has already unlinked.
        self._database = sqlite3.connect("", check_same_thread=False)
        self._execute("PRAGMA cache_size = -1024")
        self._execute("PRAGMA journal_mode = OFF")
        self._execute("CREATE TABLE ids (id BLOB PRIMARY KEY, place INTEGER, checksum TEXT) WITHOUT ROWID")
        self._is_empty = True

    def add(self, job_id: JobId, position: int, checksum: str | None = None) -> int | None:
        """Add an id. Return None if it is new, and otherwise the place where it first appeared."""
        self._is_empty = False
        added = self._execute("INSERT OR IGNORE INTO ids VALUES (?, ?, ?)", _key(job_id), position, checksum).rowcount
        return None if added else self.position_of(job_id)

    def position_of(self, job_id: JobId) -> int | None:
        if self._is_empty:
            return None
        row = self._execute("SELECT place FROM ids WHERE id = ?", _key(job_id)).fetchone()
        return None if row is None else int(row[0])

    def checksum_of(self, job_id: JobId) -> str | None:
        if self._is_empty:
            return None
        row = self._execute("SELECT checksum FROM ids WHERE id = ?", _key(job_id)).fetchone()
        return None if row is None else row[0]

    def close(self) -> None:
        self._database.close()

    def _execute(self, statement: str, *values: object) -> sqlite3.Cursor:
        try:
            return self._database.execute(statement, values)
        except sqlite3.OperationalError as error:
            raise OSError(f"The list of ids can't be stored: {error}. Set TMPDIR to a folder with room.") from None


def _key(job_id: JobId) -> bytes:
    whole = isinstance(job_id, float) and job_id.is_integer()
    return str(int(job_id) if whole else job_id).encode("utf-8", "surrogatepass")
