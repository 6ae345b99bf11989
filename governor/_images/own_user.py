"""Letting an image's own user, who isn't root, be the owner of the policy's writable binds.

Those files are the caller's on the host, and the caller's ids are normally those of the image's root. So in the box's
user namespace the two trade ids. That would also give the user all of root's files in the image, and the kernel lets
only the host's root remap a mount. So the box gets a copy of the layers in which the two have traded their files too.
"""

from __future__ import annotations

import hashlib
import itertools
import os
from functools import partial

from governor._files import attributes
from governor._files.attribute_ids import with_new_ids
from governor._files.copying import Copier
from governor._files.trees import Entry, Tree
from governor._images import catalog, pulling
from governor._images.users import MOST_TABLE_BYTES, user_named
from governor._linux.user_ids import IdMap, callers_ids
from governor._protocol.specs import Image
from governor._state.location import store_dir
from governor._store import samples
from governor._store.all_ids import with_all_ids
from governor._store.holder import Holder
from governor._store.store import Store
from governor._text.names import printable
from governor.errors import NoSuchUser


def with_user_as_owner(image: Image, has_writable_binds: bool) -> Image:
    """The image as a box is to have it. The copy is made on first use, and lasts as long as the stored image does.

    A caller with no subordinate ids needs no copy, since every file has the same owner then.
    """
    store = Store(store_dir())
    others = IdMap(*image.ids).others
    if others and not has_writable_binds:
        return image
    try:
        user = user_named(image.user, partial(_read, store, image))
    except NoSuchUser:  # The spawner says so, unless it finds the user by way of a symlink.
        return image
    user_ids = [user.uid, user.gid]
    if not others:
        return image._replace(user_ids=user_ids) if user.uid else image
    if not user.uid or max(user_ids) > others:
        return image
    copies = {layer: hashlib.sha256(repr((layer, user_ids)).encode()).hexdigest()[:32] for layer in image.layers}
    stored = catalog.holder_of(store, image.name)
    if not set(copies.values()) <= set(stored.used_layers()):
        with (
            pulling.explaining(f"The image {printable(image.name)}", store),
            pulling.turn_of(store, image.name),
            pulling.workshop(store) as (holder, _),
        ):
            with_all_ids(copy_layers, holder, copies, user.uid, user.gid)
            for copy in copies.values():
                stored.take(copy)
    return image._replace(layers=list(copies.values()), user_ids=user_ids)


def copy_layers(holder: Holder, copies: dict[str, str], uid: int, gid: int) -> None:
    """`copies` has the name of each layer's copy. A layer that has just been removed is left for the keeper to miss."""
    store = holder.store
    for layer, copy in copies.items():
        with store.turn_for(copy):
            if not holder.take(copy) and holder.take(layer):
                folder = f"{holder.path}/{copy}/files"
                os.makedirs(folder, 0o700)
                with Tree(store.files_of(layer)) as source, Tree(folder) as target:
                    _copy_traded(source, target, uid, gid, store.path)
                holder.add_layer(copy, store.about(layer))


def _copy_traded(source: Tree, target: Tree, uid: int, gid: int, store_path: str) -> None:
    ids = callers_ids()
    users_uid, users_gid = ids.on_host(uid, gid)
    new_uids = {ids.uid: users_uid, users_uid: ids.uid}
    new_gids = {ids.gid: users_gid, users_gid: ids.gid}

    def traded(old_uid: int, old_gid: int) -> tuple[int, int]:
        return new_uids.get(old_uid, old_uid), new_gids.get(old_gid, old_gid)

    copier = Copier(target, is_layer=True)
    with_attributes = {}
    for path, entry in itertools.chain([("", Entry.of(os.stat(source.root)))], source.walk()):
        new_uid, new_gid = traded(entry.uid, entry.gid)
        like = entry._replace(uid=new_uid, gid=new_gid)
        if entry.is_folder:
            copier.folder(path, like, source.is_opaque(path))
        elif entry.is_whiteout:
            copier.whiteout(path)
            samples.add_device(store_path)
        else:
            copier.copy(source, path, like)
        values = source.attributes(path) if entry.is_folder or entry.is_file else {}
        if values:
            with_attributes[path] = values
    copier.finish()
    for path, values in with_attributes.items():
        fd, name = target.locate(path)
        attributes.write(f"/proc/self/fd/{fd}/{name}", with_new_ids(values, traded))


def _read(store: Store, image: Image, path: str) -> bytes:
    path = path.lstrip("/")
    try:
        for layer in reversed(image.layers):
            with Tree(store.files_of(layer), may_unlock=False) as tree:
                if tree.entry(path):
                    with tree.open(path) as file:
                        return file.read(MOST_TABLE_BYTES)
    except OSError:  # It is deleted, or is no regular file.
        pass
    return b""
