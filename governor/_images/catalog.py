"""The stored images, by name. Each name is a holder in the store, so its layers last for as long as it does."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import time

from governor._files.trees import Tree, sync
from governor._linux.user_ids import callers_ids
from governor._policy.images import path_in, spellings_of
from governor._protocol.specs import Image
from governor._state.location import store_dir
from governor._store.holder import Holder
from governor._store.store import Store
from governor._text.names import quoted
from governor.errors import SandboxNotAvailable, SandboxPolicyError

SHARING = "images"  # A pull counts on the layers of the other images, so none may be removed meanwhile.


def find(name: str) -> Image | None:
    """The image, with its name spelled as it is here.

    None too if the file that it came from has changed, or if the caller's subordinate ids have.
    """
    fields = holder_of(Store(store_dir()), name).read("image")
    if not fields or fields["ids"] != list(callers_ids()):
        return None
    image = Image(**fields)._replace(name=name)
    return image if not path_in(name) or stamp_of(name) in (image.stamp, None) else None


def listed(store: Store) -> list[Image]:
    """Those that are damaged are left out."""
    found = []
    for holder in store.holders("images"):
        with contextlib.suppress(SandboxNotAvailable):
            found.append(holder.read("image"))
    return sorted((Image(**fields) for fields in found if fields), key=lambda image: image.name)


def holder_of(store: Store, name: str) -> Holder:
    """The holder that has an image under some spelling of this name, or else the one that would get it."""
    holders = [store.holder("images", _key_of(one)) for one in (name, *spellings_of(name))]
    return next((holder for holder in holders if os.path.exists(holder.path)), holders[1])


def turn_name_of(name: str) -> str:
    return _key_of(spellings_of(name)[0])


def save(store: Store, image: Image) -> Image:
    """In its name's turn, and while another holder has its layers."""
    (holder := holder_of(store, image.name)).make()
    for layer in image.layers:
        holder.take(layer)
    sync(f"{holder.path}/uses")
    image = image._replace(size_bytes=store.size_of(image.layers), stored_at=time.time())
    holder.write("image", image._asdict(), is_durable=True)
    holder.use_only(set(image.layers))
    return image


def remove(store: Store, name: str) -> None:
    """Sandboxes and snapshots that use the image keep its layers.

    So does a pull or a build that is under way. The next removal, or a prune, then frees them.
    """
    holder = holder_of(store, name)
    if not os.path.exists(f"{holder.path}/image.json"):
        raise SandboxPolicyError(f"No stored image has the name {quoted(name)}. `governor image list` lists them.")
    with contextlib.suppress(FileNotFoundError):
        os.unlink(f"{holder.path}/image.json")
    with contextlib.suppress(BlockingIOError), store.turn_for(SHARING, waits=False):
        for each in store.holders("images"):
            if not os.path.exists(f"{each.path}/image.json"):
                each.remove()


def name_for_untagged(image_id: str) -> str:
    """An image that was given no name is stored under this one."""
    return f"build:{image_id.removeprefix('sha256:')[:16]}"


def is_untagged(name: str) -> bool:
    return bool(re.fullmatch("build:[0-9a-f]{16}", name))


def stamp_of(source: str) -> str | None:
    """It differs once anything in that file or folder has changed. None if there is no such path."""
    path = os.path.realpath((path_in(source) or "") + "/index.json" * source.startswith("oci:"))
    try:
        status = os.stat(path)
        times = [status.st_ctime_ns]
        if os.path.isdir(path):
            with Tree(path, may_unlock=False) as tree:
                times += (entry.ctime_ns for _, entry in tree.walk())
    except OSError:
        return None
    return f"{status.st_ino}-{status.st_size}-{len(times)}-{max(times)}"


def _key_of(name: str) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:32]
