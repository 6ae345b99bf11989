"""A file of jobs, one JSON object a line. It is read twice: to check all of it, and then to run it."""

from __future__ import annotations

import io
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import IO, Any

from governor._policy.quantities import format_size
from governor._state.named_files import destination_of, open_named
from governor._text.names import printable, quoted, syntax_fault
from governor.batch.ids import Ids
from governor.batch.job import Defaults, Job, JobId, job_from
from governor.errors import SandboxPolicyError

MOST_LINE_BYTES = 16 << 20
_MOST_DEPTH = 32
_MOST_FAULTS_SHOWN = 10
# The first bytes of a compressed file map to the format's name and the command that unpacks it.
_PACKED = {
    b"\x1f\x8b": ("gzip", "zcat"),
    b"(\xb5/\xfd": ("zstd", "zstdcat"),
    b"\xfd7zX": ("xz", "xzcat"),
    b"BZh": ("bzip2", "bzcat"),
    b"PK\3\4": ("zip", "unzip -p"),
}
# Files joined with cat have a BOM in the middle, and DOS's copy ends a file with Ctrl-Z.
_PADDING = " \t\n\f\xa0\ufeff\x1a"


@contextmanager
def open_jobs(path: str, defaults: Defaults, out: str | None = None) -> Iterator[JobFile]:
    """Open a job file and check all of it, or raise SandboxPolicyError.

    The path `-` means standard input. `out` is the path of the results file.
    """
    with ExitStack() as stack:
        opener = (lambda *_: os.dup(0)) if path == "-" else partial(open_named, grants=defaults.policy)
        source: IO[bytes] = stack.enter_context(open(path, "rb", opener=opener))
        if path == "-" or not source.seekable():
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(source, copy)
            source = copy
        source.seek(0)
        start = source.read(4)
        name = "standard input" if path == "-" else printable(path)
        for magic, (packer, unpacker) in _PACKED.items():
            if start.startswith(magic):
                raise SandboxPolicyError(
                    f"{name} is packed with {packer}. Unpack it, as in: {unpacker} FILE | governor batch - ..."
                )
        text = io.TextIOWrapper(source, json.detect_encoding(start))
        paths = [each for each in (path, out) if each and each != "-"]
        yield JobFile(name, stack.enter_context(text), defaults, stack.enter_context(closing(Ids())), paths)


class JobFile:
    def __init__(self, name: str, text: IO[str], defaults: Defaults, ids: Ids, paths: list[str]) -> None:
        self._name = name
        self._text = text
        self._defaults = defaults
        self._ids = ids
        self._paths = paths
        self.count = self._check()

    def __contains__(self, job_id: JobId) -> bool:
        return self._ids.position_of(job_id) is not None

    def __iter__(self) -> Iterator[Job]:
        """The jobs that were checked. Lines that were appended since then are left for the next start."""
        lines = self._lines()
        for _ in range(self.count):
            number, line = next(lines, (0, ""))
            try:
                job = job_from(_parsed(line), self._defaults)
            except SandboxPolicyError:
                job = None
            if job is None or self._ids.position_of(job.id) != number:
                raise SandboxPolicyError(f"{self._name} changed while the batch ran.")
            yield job

    def _check(self) -> int:
        count = 0
        faults: list[str] = []
        for number, line in self._lines():
            try:
                job = job_from(_parsed(line), self._defaults)
                if (first := self._ids.add(job.id, number)) is not None:
                    raise SandboxPolicyError(f"the id {quoted(job.id)} is on line {first} too. Give each job its own.")
                if job.policy.bind_rw != self._defaults.policy.bind_rw:
                    for path in self._paths:
                        destination_of(path, job.policy)
                count += 1
            except SandboxPolicyError as error:
                if len(faults) == _MOST_FAULTS_SHOWN:
                    faults.append(f"There are more, from line {number} on.")
                    break
                faults.append(f"{self._name}, line {number}: {error}")
                if len(line) > MOST_LINE_BYTES or (not count and (line == "{" or _opens_array(line))):
                    # The lines that follow are parts of the same JSON value, so their faults would only be noise.
                    break
        if faults:
            raise SandboxPolicyError("\n".join([*faults, "Nothing was run."]))
        return count

    def _lines(self) -> Iterator[tuple[int, str]]:
        """Yield each line that isn't blank, with its number. An overlong line is cut to just over the limit."""
        self._text.seek(0)
        for number in range(1, sys.maxsize):
            try:
                line = self._text.readline(MOST_LINE_BYTES + 1)
            except UnicodeError as error:  # The decoder reads ahead, so the fault may be in a later line.
                raise SandboxPolicyError(f"{self._name}, line {number} or later: {error}") from None
            if not line:
                return
            if len(line) <= MOST_LINE_BYTES or line.endswith("\n"):
                line = line.strip(_PADDING)
            if line:
                yield number, line


def _parsed(line: str) -> object:
    if len(line.encode()) > MOST_LINE_BYTES:
        raise SandboxPolicyError(
            f"the line is longer than {format_size(MOST_LINE_BYTES)}. Keep large inputs in files, and bind those."
        )
    if _opens_array(line):
        raise SandboxPolicyError("this is a JSON array. Write one job a line: jq -c '.[]' converts it.")
    try:
        return json.loads(line, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise SandboxPolicyError(syntax_fault(error.msg.removesuffix(" at"), line, error.colno)) from None
    except ValueError as error:
        raise SandboxPolicyError(str(error)) from None
    except RecursionError:
        raise SandboxPolicyError(f"nesting too deep: over {_MOST_DEPTH} levels, where a job needs 4.") from None


def _opens_array(line: str) -> bool:
    return line.startswith("[") and line[1:].lstrip()[:1] in ("", "{")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise SandboxPolicyError(f"the key {quoted(key)} is there twice. Keep one.")
        found[key] = value
    return found
