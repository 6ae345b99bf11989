"""Turning an image's tar files into layers of the store. A tar is not trusted: no link in it is ever followed."""

from __future__ import annotations

import errno
import functools
import hashlib
import os
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass

from governor._files import attributes
from governor._files.attribute_ids import with_new_ids
from governor._files.trees import Entry, Tree, ancestors, joined, split
from governor._images import tar_stream
from governor._images.oci import Blob, wrong_digest
from governor._linux import writeback
from governor._linux.user_ids import callers_ids
from governor._policy.quantities import format_size
from governor._store import cancelling, samples
from governor._store.holder import About, Holder
from governor._text.names import quoted
from governor.errors import SandboxNotAvailable, SandboxPolicyError

_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"
_ATTRIBUTE = "SCHILY.xattr."  # A pax header that starts with this holds an extended attribute.
_MOST_PATH_CHARACTERS = 4096
_LARGE_CHUNK_BYTES = 128 << 10
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


@dataclass
class Allowance:
    """What one image may come to. Its layers use it up."""

    most_bytes: int
    most_files: int
    size_bytes: int = 0
    files: int = 0

    def spend(self, size_bytes: int, files: int) -> None:
        self.size_bytes += size_bytes
        self.files += files
        if self.size_bytes > self.most_bytes:
            raise SandboxPolicyError(
                f"It is over {format_size(self.most_bytes)}, the most for one image. Raise GOVERNOR_IMAGE_BYTES."
            )
        if self.files > self.most_files:
            raise SandboxPolicyError(f"It has over {self.most_files:,} files, the most for one image.")


def unpack_all(
    holder: Holder, blobs: list[Blob], ids: list[int], known: dict[str, str], allowance: Allowance
) -> list[str]:
    """The image's layers, the lowest first, which the holder then uses. `known` has some by their tar's digest."""
    store, layers = holder.store, list[str]()
    for blob in blobs:
        key = repr((blob.content_digest or blob.digest, blob.root_ids, ids))
        layer = known.get(blob.content_digest or "") or hashlib.sha256(key.encode()).hexdigest()[:32]
        with store.turn_for(layer):
            if holder.take(layer):
                allowance.spend((about := store.about(layer)).size_bytes, about.entries)
            else:
                os.makedirs(folder := f"{holder.path}/{layer}/files", 0o700)
                holder.add_layer(layer, _unpack(blob, folder, allowance, store.path))
        with Tree(store.files_of(layer), may_unlock=False) as tree:
            # The overlay takes no layer twice, and ignores the mark on a layer's own root.
            layers = [*([] if tree.is_opaque("") else [one for one in layers if one != layer]), layer]
    return layers


def unpack_context(path: str, folder: str, allowance: Allowance) -> None:
    """Unpack a build's context. It is no layer, so all of its files are the caller's, and none is a whiteout."""
    with tar_stream.opened(path) as stream, Tree(folder) as tree:
        writer = _LayerWriter(tree, (0, 0), allowance, has_whiteouts=False)
        for member, chunks in stream.members():
            member.uid = 0
            member.gid = 0
            writer.add(member, chunks)
        stream.finish()
        writer.finish()


def digest_of(path: str) -> str:
    with open(path, "rb") as file:
        return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"


def _unpack(blob: Blob, folder: str, allowance: Allowance, store_path: str) -> About:
    if blob.content_digest and not (os.path.isfile(blob.path) and digest_of(blob.path) == blob.digest):
        raise wrong_digest(blob.digest)
    before = (allowance.size_bytes, allowance.files)
    with tar_stream.opened(blob.path, hashes=bool(blob.content_digest)) as stream, Tree(folder) as tree:
        writer = _LayerWriter(tree, blob.root_ids, allowance)
        for member, chunks in stream.members():
            writer.add(member, chunks)
        digest, is_ended = stream.finish()
        if blob.content_digest and digest != blob.content_digest:
            raise wrong_digest(blob.content_digest)
        if not blob.content_digest:
            _check_is_a_root(tree, is_ended)
        writer.finish()
    if writer.has_made_whiteout:
        samples.add_device(store_path)
    return About(allowance.size_bytes - before[0], allowance.files - before[1])


def _check_is_a_root(tree: Tree, is_ended: bool) -> None:
    if not is_ended:
        raise SandboxPolicyError("It is damaged: the tar file is cut short. Get a new copy.")
    if tree.entry("oci-layout") or tree.entry("manifest.json"):
        kinds = "oci: or oci-archive:" if tree.entry("oci-layout") else "docker-archive:"
        raise SandboxPolicyError(f"It is a saved image, and not a root. Write {kinds} before its path.")


class _LayerWriter:
    def __init__(self, tree: Tree, root_ids: tuple[int, int], allowance: Allowance, has_whiteouts: bool = True) -> None:
        self.has_made_whiteout = False
        self._tree = tree
        self._has_whiteouts = has_whiteouts
        self._root_ids = root_ids
        self._allowance = allowance
        self._ids = callers_ids()
        self._on_host = functools.lru_cache(self._ids.on_host)
        self._folders: dict[str, tarfile.TarInfo | None] = {"": None}  # None for one that the tar doesn't list.
        self._deleted: list[str] = []
        self._opaque: list[str] = []

    def add(self, member: tarfile.TarInfo, chunks: Iterator[bytes]) -> None:
        cancelling.check()
        self._allowance.spend(max(member.size, 0), 1)
        folder, name = split(path := _inside(member.name))
        if member.ischr() or member.isblk() or (not path and not member.isdir()):
            return
        if folder not in self._folders:
            self._make_parents(path)
        if self._has_whiteouts and name == _OPAQUE:
            self._opaque.append(folder)
        elif self._has_whiteouts and name.startswith(_WHITEOUT):
            self._deleted += [joined(folder, _inside(name.removeprefix(_WHITEOUT)) or name)] * (name[4:8] != _WHITEOUT)
        elif member.isdir() and path in self._folders:
            self._folders[path] = member
        else:
            try:
                self._make(member, chunks, path)
            except FileExistsError:  # Of two entries with one name, the later one counts.
                self._tree.remove(path)
                if path in self._folders:
                    self._folders = {
                        one: info for one, info in self._folders.items() if not f"{one}/".startswith(f"{path}/")
                    }
                self._make(member, chunks, path)

    def finish(self) -> None:
        """A deletion is of what the lower layers have. It spares this layer's own files, whichever comes first."""
        tree = self._tree
        try:
            for path in (path for path in self._deleted if split(path)[0] in self._folders):
                if path in self._folders:
                    tree.make_opaque(path)
                elif not tree.entry(path):
                    tree.make_whiteout(path)
                    self.has_made_whiteout = True
            for path in self._folders.keys() & self._opaque:
                tree.make_opaque(path)
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.EOPNOTSUPP):
                raise
            raise SandboxNotAvailable(
                "The store's file system can't hold an overlay's layers. "
                "Set GOVERNOR_STORE_DIR to a folder on a local disk, which is no overlay itself."
            ) from None
        for path, member in reversed(self._folders.items()):
            uid, gid = self._owner(member) if member else (self._ids.uid, self._ids.gid)
            mode, time_ns = (member.mode, int(member.mtime) * 10**9) if member else (0o755, 0)
            entry = Entry(mode & 0o7777, 0, time_ns, 0, 0, 0, uid, gid, 0, False)
            tree.set_folder(path, entry, bool(member), self._attributes_of(member) if member else None)

    def _make_parents(self, path: str) -> None:
        for folder in reversed(list(ancestors(path))):
            if folder not in self._folders:
                if self._tree.entry(folder):
                    raise SandboxPolicyError(
                        f"It would write {quoted(path)} through a link or a file, which is refused."
                    )
                self._allowance.spend(0, 1)
                self._tree.make_folder(folder)
                self._folders[folder] = None

    def _make(self, member: tarfile.TarInfo, chunks: Iterator[bytes], path: str) -> None:
        if member.islnk():
            self._link(_inside(member.linkname), path)
            return
        fd, name = self._tree.locate(path)
        if member.isdir():
            os.mkdir(name, 0o700, dir_fd=fd)
            self._folders[path] = member
            return
        if member.issym():
            os.symlink(member.linkname.partition("\0")[0] or ".", name, dir_fd=fd)
        elif member.isfifo():
            os.mkfifo(name, 0o600, dir_fd=fd)
        else:
            _write_new(fd, name, chunks)
        if (owner := self._owner(member)) != (self._ids.uid, self._ids.gid):
            os.chown(name, *owner, dir_fd=fd, follow_symlinks=False)
        if not member.issym():
            if member.pax_headers:
                attributes.write(f"/proc/self/fd/{fd}/{name}", self._attributes_of(member))
            os.chmod(name, member.mode & 0o7777, dir_fd=fd)
        os.utime(name, (member.mtime, member.mtime), dir_fd=fd, follow_symlinks=False)

    def _link(self, old_path: str, path: str) -> None:
        if not (old := self._tree.entry(old_path)) or old.is_folder or f"{old_path}/".startswith(f"{path}/"):
            raise SandboxPolicyError(
                f"Its {quoted(path)} is a hard link to {quoted(old_path)}, which that layer lacks."
            )
        old_fd, old_name = self._tree.locate(old_path)
        old_fd = os.dup(old_fd)
        try:
            fd, name = self._tree.locate(path)
            os.link(old_name, name, src_dir_fd=old_fd, dst_dir_fd=fd, follow_symlinks=False)
        finally:
            os.close(old_fd)

    def _owner(self, member: tarfile.TarInfo) -> tuple[int, int]:
        uid, gid = self._root_ids
        return self._on_host(member.uid * (member.uid != uid), member.gid * (member.gid != gid))

    def _attributes_of(self, member: tarfile.TarInfo) -> dict[str, bytes]:
        values = {
            key.removeprefix(_ATTRIBUTE): value.encode(errors="surrogateescape")
            for key, value in member.pax_headers.items()
            if key.startswith(_ATTRIBUTE) and "\0" not in key
        }
        return with_new_ids(values, self._ids.on_host)


def _write_new(folder_fd: int, name: str, chunks: Iterator[bytes]) -> None:
    fd = os.open(name, _CREATE, 0o600, dir_fd=folder_fd)
    try:
        for chunk in chunks:
            written = 0
            while written < len(chunk):
                written += os.write(fd, chunk[written:])
            if written >= _LARGE_CHUNK_BYTES:  # The layer's sync then has little more than the small files to wait for.
                writeback.start_writing(fd)
    finally:
        os.close(fd)


def _inside(name: str) -> str:
    """The path below the layer's root. One that starts with a slash is taken from there too."""
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if ".." in parts or "\0" in name or len(name) > _MOST_PATH_CHARACTERS:
        raise SandboxPolicyError(
            f"It has an entry named {quoted(name)}, which is no path inside a root. That is refused."
        )
    return "/".join(parts)
