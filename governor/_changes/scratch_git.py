"""A bare repository whose settings are ours, in which git can work on an agent's files and objects."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO

from governor._changes.scratch import Scratch
from governor._git.packs import PackWriter
from governor._git.program import NO_PROGRAMS, NO_SETTINGS, GitError, command_for
from governor._store import cancelling
from governor._store.stack import Version

LARGEST_TEXT_BYTES = 16 << 20  # git holds a file in memory to compare it, so a larger one counts as binary.

_CHUNK_BYTES = 1 << 17  # Base 85 takes fifty times as much memory as the bytes that it encodes.
_PLAIN_PATH = re.compile(rb"[!#-\[\]-~]+")  # Printable ASCII with no space, quote or backslash.
_SETTINGS = """[core]
bare = true
compression = 0
protectNTFS = false
bigFileThreshold = 17m
packedGitWindowSize = 8m
packedGitLimit = 24m
commitGraph = false
multiPackIndex = false
[pack]
compression = 1
useBitmaps = false
windowMemory = 32m
[fastimport]
unpackLimit = 0
"""


@contextlib.contextmanager
def running_git(
    words: Sequence[str],
    git_folder: str,
    stdin: IO[bytes] | int,
    stdout: IO[bytes] | int,
    env: Mapping[str, str] = NO_SETTINGS,
    folder: str = "/",
    good_statuses: Sequence[int] = (0,),
    pass_fds: Sequence[int] = (),
) -> Iterator[subprocess.Popen[bytes]]:
    """Leaving the block waits for git, and raises GitError if it failed. A cancelled job kills it."""
    argv, variables = command_for([*NO_PROGRAMS, *words], git_folder, env)
    with tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(
            argv, stdin=stdin, stdout=stdout, stderr=errors, env=variables, cwd=folder, pass_fds=pass_fds
        )
        with contextlib.suppress(BrokenPipeError), process, cancelling.stopped_by(process.terminate):
            try:
                yield process
                if process.stdin:
                    process.stdin.close()
                process.wait()
            except BrokenPipeError:
                raise
            except BaseException:
                process.terminate()  # Unlike SIGKILL, this lets git remove its lock files.
                raise
        if process.returncode not in good_statuses:
            errors.seek(0)
            raise GitError.of(words, errors.read(4096))


def git_output(
    words: Sequence[str],
    git_folder: str,
    given: bytes = b"",
    env: Mapping[str, str] = NO_SETTINGS,
    folder: str = "/",
    good_statuses: Sequence[int] = (0,),
) -> bytes:
    pipe = subprocess.PIPE
    with running_git(words, git_folder, pipe, pipe, {"GIT_FLUSH": "0", **env}, folder, good_statuses) as process:
        return process.communicate(given)[0]


def as_lines(items: Iterable[str], end: str = "\n") -> bytes:
    return os.fsencode("".join(item + end for item in items))


def paths_in(output: bytes) -> list[str]:
    """From git's output under `-z`."""
    return os.fsdecode(output).split("\0")[:-1]


def quoted_path(path: str) -> bytes:
    """As git quotes a path in a patch, and reads one in an import."""
    raw = os.fsencode(path)
    if _PLAIN_PATH.fullmatch(raw):
        return raw
    escaped = (b"%c" % byte if 32 <= byte < 127 and byte not in b'"\\' else b"\\%03o" % byte for byte in raw)
    return b'"' + b"".join(escaped) + b'"'


def git_mode(version: Version) -> str:
    if version.entry.is_link:
        return "120000"
    return "100755" if version.entry.mode & 0o100 else "100644"


def is_blob(version: Version | None) -> bool:
    return version is not None and (version.entry.is_file or version.entry.is_link)


def chunks_of(version: Version) -> Iterator[bytes]:
    """Exactly as many bytes as its entry says, even if a live command is changing the file."""
    size_bytes = version.entry.size
    if version.entry.is_link:
        yield os.fsencode(version.tree.target(version.path))[:size_bytes].ljust(size_bytes, b"\0")
        return
    fd = version.tree.open_listed(version.path)[0]
    try:
        for offset in range(0, size_bytes, _CHUNK_BYTES):
            cancelling.check()
            wanted_bytes = min(size_bytes - offset, _CHUNK_BYTES)
            yield os.pread(fd, wanted_bytes, offset).ljust(wanted_bytes, b"\0")
    finally:
        os.close(fd)


class ScratchGit:
    def __init__(self, scratch: Scratch, hash_name: str = "sha1") -> None:
        self.path = scratch.new_folder()
        self.hash_name = hash_name
        self._numbers = itertools.count()
        for folder in ("objects/info", "objects/pack", "refs/heads", "info"):
            os.makedirs(f"{self.path}/{folder}")
        self.put("HEAD", b"ref: refs/heads/none\n")
        version = "[core]\nrepositoryformatversion = 1\n[extensions]\nobjectformat = sha256\n"
        self.put("config", (_SETTINGS + (version if hash_name == "sha256" else "")).encode())

    def put(self, name: str, content: bytes) -> None:
        with open(f"{self.path}/{name}", "wb") as file:
            file.write(content)

    def git(self, *words: str, given: bytes = b"", good_statuses: Sequence[int] = (0,)) -> bytes:
        return git_output(words, self.path, given, good_statuses=good_statuses)

    def new_ref(self) -> str:
        return f"refs/heads/{next(self._numbers)}"

    def commits_of(self, *sides: Mapping[str, Version | tuple[str, str]]) -> list[str]:
        """Make a commit of each set of files, and give their refs.

        A file is a version, or the mode and the id of a blob that is here already.
        """
        refs = [self.new_ref() for _ in sides]
        lines = []
        with PackWriter(f"{self.path}/objects", self.hash_name) as pack:
            for ref, side in zip(refs, sides, strict=True):
                # The ref is the message too, since git can't write the very same pack of trees and commits twice.
                lines.append(f"commit {ref}\ncommitter governor <> 0 +0000\ndata {len(ref)}\n{ref}".encode())
                for path, file in side.items():
                    if isinstance(file, Version):
                        mode = git_mode(file)
                        blob = pack.add(file.entry.size, chunks_of(file))
                    else:
                        mode, blob = file
                    lines.append(f"M {mode} {blob} ".encode() + quoted_path(path))
        self.git("fast-import", "--quiet", "--depth=0", given=b"\n".join(lines) + b"\n")
        return refs

    def renames(self, deleted: Mapping[str, Version], added: Mapping[str, Version]) -> dict[str, str]:
        """The added path that git takes each deleted one to have become."""
        sides = [{path: each for path, each in side.items() if _may_be_renamed(each)} for side in (deleted, added)]
        if not all(sides):
            return {}
        old, new = self.commits_of(*sides)
        fields = paths_in(self.git("diff-tree", "-r", "-z", "-M", "--name-status", "--diff-filter=R", old, new))
        return dict(zip(fields[1::3], fields[2::3], strict=True))


def _may_be_renamed(version: Version) -> bool:
    return version.entry.is_file and 0 < version.entry.size <= LARGEST_TEXT_BYTES
