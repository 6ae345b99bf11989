"""A list of differences as a patch. git makes it, except for the files that are too large for git to hold in memory."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import os
import string
import subprocess
import zlib
from collections.abc import Iterable, Iterator
from typing import IO

from governor._changes.comparing import Difference, worth_listing
from governor._changes.ignoring import outer_checkout
from governor._changes.scratch import Scratch
from governor._changes.scratch_git import (
    LARGEST_TEXT_BYTES,
    ScratchGit,
    chunks_of,
    git_mode,
    is_blob,
    paths_in,
    quoted_path,
    running_git,
)
from governor._changes.users_git import UsersGit, git_folder_of
from governor._files.trees import joined, split, with_ancestors
from governor._git.program import GitError
from governor._store.stack import Version, is_folder
from governor._text.names import printable

_LINE_BYTES = 52
_LINE_CHARACTERS = 65
_LENGTH_LETTERS = (string.ascii_uppercase + string.ascii_lowercase).encode()


class Patch:
    """`folder` is the user's, or None if it can't be found. `hash_name` is that of its own repository, if any."""

    def __init__(
        self, differences: list[Difference], folder: str | None, hash_name: str | None, scratch: Scratch
    ) -> None:
        self._differences = differences
        top = outer_checkout(folder) if folder else None
        git_folder = git_folder_of(top) if top else None
        users = UsersGit(scratch, git_folder) if git_folder else None
        # In a folder below the top of a repository, `git apply` takes paths from that top.
        self._prefix = os.path.relpath(folder, top) if folder and top and top != folder else ""
        hash_name = hash_name or (users and users.setting("extensions.objectFormat")) or "sha1"
        self._repository = ScratchGit(scratch, hash_name)
        blobs = [self._as_blobs(each) for each in differences if is_blob(each.old) or is_blob(each.new)]
        self._large = [each for each in blobs if _is_large(each.old) or _is_large(each.new)]
        small = [each for each in blobs if not (_is_large(each.old) or _is_large(each.new))]
        old = {each.path: each.old for each in small if each.old}
        new = {each.path: each.new for each in small if each.new}
        converted: list[dict[str, tuple[str, str]]] = [{}, {}]
        if users and top and small:  # `git apply` expects each file as a commit would have it.
            with contextlib.suppress(GitError):  # As when the program of a filter is not installed.
                converted = users.converted(top, [old, new], self._repository)
        self._converted = converted[0].keys() | converted[1].keys()
        self._commits = self._repository.commits_of({**old, **converted[0]}, {**new, **converted[1]}) if small else []

    def write(self, output: IO[bytes]) -> None:
        self._diff(output, "-p", "--binary")
        for text in self._large_patches():
            output.write(text)

    def write_summary(self, output: IO[bytes]) -> None:
        for each in self._large:
            sizes = " -> ".join(str(side.entry.size if side else 0) for side in (each.old, each.new))
            output.write(b" %s | Bin %s bytes\n" % (quoted_path(each.path), sizes.encode()))
        self._diff(output, "--stat=120")

    def uncarried(self) -> list[str]:
        """A few words on each difference that the patch doesn't show, or doesn't show whole."""
        found = []
        for each in worth_listing(self._differences):
            detail = _uncarried_detail(each)
            if detail:
                found.append(f"{printable(each.path)} ({detail})")
        if self._converted:
            shown = set(paths_in(self._repository.git("diff-tree", "-r", "-z", "--name-only", *self._commits)))
            for path in sorted(self._converted):
                detail = "as your git's filters leave it" if path in shown else "changed, but not once it is filtered"
                found.append(f"{printable(path)} ({detail})")
        return found

    def _as_blobs(self, difference: Difference) -> Difference:
        old, new = (side if is_blob(side) else None for side in (difference.old, difference.new))
        return Difference(joined(self._prefix, difference.path), old, new)

    def _diff(self, output: IO[bytes], *options: str) -> None:
        if self._commits:
            output.flush()
            words = ("diff-tree", "-r", "-M", *options, *self._commits)
            with running_git(words, self._repository.path, subprocess.DEVNULL, output):
                pass

    def _large_patches(self) -> Iterator[bytes]:
        ids = {side: self._id_of(side) for each in self._large for side in (each.old, each.new) if side}
        deleted = {(ids[each.old], git_mode(each.old)): each for each in self._large if each.old and not each.new}
        changed = []
        for each in self._large:
            if each.new and not each.old and (ids[each.new], git_mode(each.new)) in deleted:
                source = deleted.pop((ids[each.new], git_mode(each.new)))
                yield _header(source.path, each.path) + b"similarity index 100%\n"
                yield b"rename from %s\nrename to %s\n" % (quoted_path(source.path), quoted_path(each.path))
                changed.append(source)
                changed.append(each)
        for each in self._large:
            if each in changed:
                continue
            if each.old and each.new and each.old.entry.is_link != each.new.entry.is_link:
                yield from _binary_patch(each._replace(new=None), ids)
                yield from _binary_patch(each._replace(old=None), ids)
            else:
                yield from _binary_patch(each, ids)

    def _id_of(self, version: Version) -> str:
        digest = hashlib.new(self._repository.hash_name, b"blob %d\0" % version.entry.size)
        for chunk in chunks_of(version):
            digest.update(chunk)
        return digest.hexdigest()


def unusual_folders(differences: list[Difference], shown: list[Difference]) -> list[str]:
    """A few words on each new folder that a patch implies, if `git apply` would give it another mode."""
    implied = with_ancestors(split(each.path)[0] for each in shown if each.new)
    return [
        f"{printable(each.path)} (a new folder, with the mode {each.new.mode:o})"
        for each in differences
        if each.path in implied and each.new and not is_folder(each.old)
        if each.new.mode & 0o777 not in (0o755, 0o775)
    ]


def _is_large(version: Version | None) -> bool:
    return version is not None and version.entry.size > LARGEST_TEXT_BYTES


def _uncarried_detail(difference: Difference) -> str | None:
    old = difference.old
    new = difference.new
    if old and new and old.entry.is_folder and new.entry.is_folder:
        return f"a folder's mode, now {new.mode:o}"
    for side, verb in ((new, "new"), (old, "deleted")):
        if side and not is_blob(side):
            return f"a {verb} {'folder' if side.entry.is_folder else 'FIFO'}"
    if not (new and new.entry.is_file):
        return None
    if old and old.entry.is_file:
        is_carried = not (old.mode ^ new.mode) & ~0o111 and (old.mode == new.mode or git_mode(old) != git_mode(new))
    else:
        is_carried = new.mode in (0o644, 0o755, 0o664, 0o775)
    return None if is_carried else f"its mode, now {new.mode:o}"


def _header(old_path: str, new_path: str) -> bytes:
    return b"diff --git %s %s\n" % (quoted_path(f"a/{old_path}"), quoted_path(f"b/{new_path}"))


def _binary_patch(difference: Difference, ids: dict[Version, str]) -> Iterator[bytes]:
    """It has the new content whole, and no way back to the old."""
    path, old, new = difference
    none = "0" * len(next(iter(ids.values())))
    old_id, new_id = (ids[side] if side else none for side in (old, new))
    old_mode, new_mode = (git_mode(side) if side else None for side in (old, new))
    if not old:
        modes = f"new file mode {new_mode}\n"
    elif not new:
        modes = f"deleted file mode {old_mode}\n"
    else:
        modes = "" if old_mode == new_mode else f"old mode {old_mode}\nnew mode {new_mode}\n"
    if old_id == new_id and not modes:
        return
    yield _header(path, path) + modes.encode()
    if old_id != new_id:
        yield f"index {old_id}..{new_id}\nGIT binary patch\nliteral {new.entry.size if new else 0}\n".encode()
        yield from _encoded(_deflated(chunks_of(new) if new else ()))
        yield b"\n"


def _deflated(chunks: Iterable[bytes]) -> Iterator[bytes]:
    deflater = zlib.compressobj(1)
    for chunk in chunks:
        yield deflater.compress(chunk)
    yield deflater.flush()


def _encoded(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Lines of base 85, each led by a letter that says how many bytes it holds."""
    rest = b""
    for chunk in chunks:
        data = rest + chunk
        whole_bytes = len(data) - len(data) % _LINE_BYTES
        text = base64.b85encode(data[:whole_bytes])
        rest = data[whole_bytes:]
        yield b"".join(b"z%s\n" % text[at : at + _LINE_CHARACTERS] for at in range(0, len(text), _LINE_CHARACTERS))
    if rest:
        yield b"%c%s\n" % (_LENGTH_LETTERS[len(rest) - 1], base64.b85encode(rest, pad=True))
