"""From a source to a stored image. The work is done in a folder that a sweep takes for a dead box's, if we die."""

from __future__ import annotations

import contextlib
import errno
import os
import subprocess
from collections.abc import Iterator

from governor._images import catalog, skopeo
from governor._images.archives import extract_layout
from governor._images.oci import Blob, mentions_build_settings, read_layout, with_build_settings
from governor._images.unpacking import Allowance, digest_of, unpack_all
from governor._linux.user_ids import callers_ids
from governor._policy.binds import holds
from governor._policy.images import path_in
from governor._protocol.specs import Image
from governor._state.location import size_setting, store_bytes, store_dir
from governor._store.all_ids import with_all_ids
from governor._store.disk import new_id
from governor._store.holder import Holder
from governor._store.store import Store
from governor._text.names import printable
from governor.errors import SandboxNotAvailable, SandboxPolicyError

MOST_FILES = 2_000_000


def obtain(source: str, tag: str | None = None, should_refresh: bool = False) -> Image:
    """Of any number of callers that ask at once, one does the work. With `tag`, it is stored under that name."""
    (store := Store(store_dir())).create()
    name = tag or source
    with explaining(f"The image {printable(source)}", store), turn_of(store, name):
        if not should_refresh and (image := catalog.find(name)):
            return image
        if (path := path_in(source)) and not os.path.exists(path):
            raise SandboxPolicyError(f"{printable(path)} does not exist.")
        with workshop(store) as (holder, lock_fd):
            stamp = catalog.stamp_of(source) if path else None
            image, blobs = _fetch(source, name, holder, lock_fd)
            return add(holder, image._replace(stamp=stamp or ""), blobs, {})


def add(holder: Holder, image: Image, blobs: list[Blob], known: dict[str, str]) -> Image:
    ids = list(callers_ids())
    layers = with_all_ids(unpack_all, holder, blobs, ids, known, new_allowance())
    return catalog.save(holder.store, image._replace(layers=layers, ids=ids))


def stored_images(store: Store) -> list[Image]:
    """Those whose layers this caller can use."""
    ids = list(callers_ids())
    return [image for image in catalog.listed(store) if image.ids == ids]


def turn_of(store: Store, name: str) -> contextlib.AbstractContextManager[None]:
    return store.turn_for(catalog.turn_name_of(name))


@contextlib.contextmanager
def workshop(store: Store) -> Iterator[tuple[Holder, int]]:
    """A work folder, in which the layers of the stored images can be counted on."""
    with work_folder(store) as made, store.turn_for(catalog.SHARING, is_shared=True):
        yield made


@contextlib.contextmanager
def work_folder(store: Store) -> Iterator[tuple[Holder, int]]:
    """Gives its holder, and the descriptor of the lock that keeps a sweep away from it."""
    store.check_room(store_bytes())
    holder = store.holder("boxes", new_id())
    lock_fd = holder.make_locked()
    try:
        yield holder, lock_fd
    finally:
        try:
            holder.remove()
        finally:
            os.close(lock_fd)


@contextlib.contextmanager
def explaining(subject: str, store: Store) -> Iterator[None]:
    try:
        yield
    except (SandboxPolicyError, SandboxNotAvailable) as error:
        raise type(error)(f"{subject} can't be used. {error}") from None
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise SandboxNotAvailable(
                f"{subject} doesn't fit on the disk of {printable(store.path)}. "
                "Run `governor prune`, remove some of `governor image list`, or make room there."
            ) from None
        if error.errno == errno.ENAMETOOLONG:
            raise SandboxPolicyError(f"{subject} can't be used. It has a name that is too long for a file.") from None
        raise


def _fetch(source: str, name: str, holder: Holder, lock_fd: int) -> tuple[Image, list[Blob]]:
    kind, _, rest = source.partition(":")
    path, _, tag = rest.partition(":")
    if kind == "oci":
        return read_layout(path, tag, name)
    if kind == "oci-archive":
        if not os.path.isfile(path):
            raise SandboxPolicyError("It is not a file. For a folder, write oci: before its path.")
        extract_layout(path, f"{holder.path}/layout", new_allowance())
        return read_layout(f"{holder.path}/layout", tag, name)
    if not source.startswith("/"):
        return _copy(source, name, holder, lock_fd)
    if os.path.isdir(source):
        _pack(source, path := f"{holder.path}/root.tar")
        blob = Blob(path, digest_of(path), None, (os.geteuid(), os.getegid()))
    elif os.path.isfile(source):
        blob = Blob(source, digest_of(source), None)
    else:
        raise SandboxPolicyError("It is neither a file nor a folder.")
    return Image(name, blob.digest.removeprefix("sha256:"), [], [], [], "/", "", [], []), [blob]


def _copy(source: str, name: str, holder: Holder, lock_fd: int) -> tuple[Image, list[Blob]]:
    stored = [digest for image in stored_images(holder.store) for digest in image.blobs]
    layout = skopeo.copy(source, holder.path, stored, _most_bytes(), lock_fd)
    image, blobs = read_layout(layout, "", name)
    # A registry may count a second look as a second pull, so it is asked only if there is a reason.
    if path_in(source) or mentions_build_settings(layout, image):
        image = with_build_settings(image, blobs, skopeo.original_config(source, holder.path, _most_bytes(), lock_fd))
    return image, blobs


def _pack(folder: str, path: str) -> None:
    if holds(os.path.realpath(folder), os.path.realpath(path)):
        raise SandboxPolicyError("It holds the store itself. Name a folder that holds only a root.")
    options = ["--numeric-owner", "--one-file-system", "--xattrs"]
    argv = ["tar", "--create", *options, "--file", path, "--directory", folder, "."]
    done = subprocess.run(argv, capture_output=True, text=True, errors="replace", env=os.environ | {"LC_ALL": "C"})
    if "No space left" in done.stderr or "Wrote only" in done.stderr:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    if done.returncode:
        raise SandboxPolicyError(f"Not all of it can be read: {printable(done.stderr.partition(chr(10))[0])}.")


def new_allowance() -> Allowance:
    return Allowance(_most_bytes(), MOST_FILES)


def _most_bytes() -> int:
    return size_setting("GOVERNOR_IMAGE_BYTES", "32G")
