"""The results file: one JSON object a line, only ever appended to. It is all the state that a batch resumes from."""

from __future__ import annotations

import codecs
import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from io import FileIO

from governor._state.named_files import destination_of, open_destination, open_named
from governor._text.names import printable, quoted
from governor.batch.ids import Ids
from governor.batch.job import Job, JobId, checked_id
from governor.batch.lock import try_lock
from governor.batch.record import Record
from governor.errors import SandboxPolicyError
from governor.policy import SANDBOX_OFF, SandboxPolicy

_FIRST_KEY, _SECOND_KEY = b'{"id": ', b', "attempts": '
_ID_SO_FAR = re.compile(rb'"(?:[^"\\]|\\.?)*+"?|[-+.e0-9]*')
_PEEK_BYTES = 4096
_MOST_IDS_SHOWN = 20


@contextmanager
def open_results(
    path: str, on_stored: Callable[[Record], None] = lambda record: None, policy: SandboxPolicy = SANDBOX_OFF
) -> Iterator[ResultsFile]:
    """Take the file for this batch alone, and pass each result that it already holds to `on_stored`."""
    name = printable(path)
    if os.path.exists(path) and not os.path.isfile(path):
        raise SandboxPolicyError(f"{name} is not a regular file, which a batch needs to resume from. Name one.")
    with FileIO(path, "a+", opener=lambda path, flags: open_named(path, flags, policy)) as file, closing(Ids()) as ids:
        locked = try_lock(file.fileno())
        if locked is False:
            raise SandboxPolicyError(f"Another batch is writing to {name}. Wait for it to end, or name another file.")
        if locked is None:
            logging.getLogger("governor").warning("%s can't be locked here. Start no second batch on it.", name)
        results = ResultsFile(path, destination_of(path, policy) or os.path.realpath(path), file, ids)
        results.load(on_stored)
        try:
            yield results
        except BaseException:
            try:
                results.check_in_place()
            except OSError as error:
                # This error is only logged, so that it doesn't replace the exception that is under way.
                logging.getLogger("governor").error("%s", error)
            raise
        os.fsync(file.fileno())  # A network file system may report a full disk only now.
        results.check_in_place()


class ResultsFile:
    def __init__(self, path: str, destination: str, file: FileIO, ids: Ids) -> None:
        self._real_folder = os.path.dirname(destination)
        self._path = path
        self._name = printable(path)
        self._file = file
        self._ids = ids
        self._whole_path = os.path.abspath(path)  # The caller may change its working folder between two results.
        self._is_watched = self._is_at_its_path()  # Some FUSE mounts give a file no lasting identity.
        self._size_bytes = 0

    def had(self, job_id: JobId) -> bool:
        """Whether the file held this job's result when it was opened."""
        return self._ids.position_of(job_id) is not None

    def refuse_edited(self, jobs: Iterable[Job]) -> None:
        """Raise if a job differs from the one whose result is stored under its id.

        A result with no checksum always fits.
        """
        count, shown = 0, []
        for job in jobs:
            if self._ids.checksum_of(job.id) not in (None, job.checksum):
                count += 1
                if count <= _MOST_IDS_SHOWN:
                    shown.append(quoted(job.id))
        if count:
            more = f" and {count - len(shown):,} more" if count > len(shown) else ""
            raise SandboxPolicyError(
                f"These jobs were edited after {self._name} got their results: {', '.join(shown)}{more}. "
                "Remove their results to run them again, give them new ids, or name another file for the results."
            )

    def append(self, record: Record) -> None:
        was_cut = self._file.seek(0, os.SEEK_END) < self._size_bytes
        self._write(json.dumps(record).encode() + b"\n")
        self.check_in_place(was_cut)

    def check_in_place(self, was_cut: bool = False) -> None:
        """Raise OSError, once, if the results file was deleted, replaced or cut short.

        If it was deleted or replaced, the results are first copied from the open descriptor to a new file.
        """
        if not self._is_watched:
            return
        if not self._is_at_its_path():
            self._is_watched = False
            raise OSError(
                f"{self._name} was deleted or replaced while the batch ran. The results are kept in "
                f"{printable(self._copy())}. To resume from them, move that file back."
            )
        if was_cut or self._file.seek(0, os.SEEK_END) < self._size_bytes:
            self._is_watched = False
            raise OSError(
                f"Another program cut {self._name} short while the batch ran. Run the batch again to fill it."
            )

    def _is_at_its_path(self) -> bool:
        try:
            return os.path.samestat(os.stat(self._whole_path), os.fstat(self._file.fileno()))
        except (FileNotFoundError, NotADirectoryError):
            return False

    def _copy(self) -> str:
        """Copy the results to a new file, and return its path.

        It goes in the results file's folder, or in the temporary folder if that one is gone, full or now a link.
        """
        try:
            return self._copy_into(self._real_folder)
        except OSError:
            return self._copy_into(os.path.realpath(tempfile.gettempdir()))

    def _copy_into(self, folder: str) -> str:
        path = os.path.join(folder, f"kept-results-{os.urandom(6).hex()}.jsonl")
        fd = open_destination(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0), 0o600)
        try:
            with open(fd, "wb") as copy:
                self._file.seek(0)
                shutil.copyfileobj(self._file, copy)
                copy.flush()
                os.fsync(fd)
        except OSError as error:
            os.unlink(path)
            raise OSError(f"{self._name} is gone, and its results can't be kept in {folder}: {error}") from None
        return path

    def load(self, on_stored: Callable[[Record], None]) -> None:
        """Load the stored results.

        Nothing is changed until all is read, because this may not be a results file at all.
        """
        number, line, any_result = 0, b"\n", False
        with open(self._file.fileno(), "rb", closefd=False) as reader:
            reader.seek(0)
            while start := reader.readline(_PEEK_BYTES):
                number += 1
                line = start
                # A long line is read in full only if it may be a result. Another kind of file may have gigabytes on one
                # line.
                if not line.endswith(b"\n") and (any_result or _bare(line).startswith(b"{")):
                    line += reader.readline()
                if not _bare(line):
                    continue
                if (record := _record_in(line)) is None:
                    if not _is_torn(line, after_results=any_result):
                        raise SandboxPolicyError(
                            f"{self._name}, line {number}: this is not a batch's result, so the file was left as it "
                            "is. Name another file for the results, or remove the line if it is a damaged one."
                        )
                    self._size_bytes = self._file.truncate(reader.tell() - len(line))
                    return
                checksum = record.get("job_checksum")
                if (first := self._ids.add(record["id"], number, str(checksum) if checksum else None)) is not None:
                    raise SandboxPolicyError(
                        f"{self._name}, line {number}: the id {quoted(record['id'])} has a result on line {first} too. "
                        "Remove one of them."
                    )
                any_result = True
                on_stored(record)
            self._size_bytes = reader.tell()
        if not line.endswith(b"\n"):
            self._write(b"\n")

    def _write(self, data: bytes) -> None:
        """Append all of the data or none of it. Only SIGKILL can leave a part behind."""
        size_bytes = self._file.seek(0, os.SEEK_END)
        try:
            rest = memoryview(data)
            while rest:
                rest = rest[os.write(self._file.fileno(), rest) :]
            self._size_bytes = size_bytes + len(data)
        except BaseException as error:
            try:
                self._file.truncate(size_bytes)
            except OSError:
                pass  # The next start of the batch cuts the half-written line off.
            if isinstance(error, OSError):
                error.filename = self._path
            raise


def _bare(line: bytes) -> bytes:
    return line.removeprefix(codecs.BOM_UTF8).strip()


def _record_in(line: bytes) -> Record | None:
    try:
        record: Record = json.loads(_bare(line).decode())
        checked_id(record["id"])
        return record if isinstance(record["attempts"], int) and isinstance(record["outcome"], str | None) else None
    except (ValueError, RecursionError, LookupError, TypeError):
        return None


def _is_torn(line: bytes, after_results: bool) -> bool:
    """Whether this is the start of a line that `append` wrote. After a power cut, zeros may stand for the rest."""
    if line.endswith(b"\n"):
        return False
    written = line.rstrip(b"\0")
    if not written:
        return after_results
    if not written.startswith(_FIRST_KEY):
        return _FIRST_KEY.startswith(written)
    job_id = _ID_SO_FAR.match(written, len(_FIRST_KEY))
    if job_id is None or not _SECOND_KEY.startswith(written[job_id.end() :][: len(_SECOND_KEY)]):
        return False
    try:
        json.loads(written)
    except (ValueError, RecursionError):
        return True
    return False
