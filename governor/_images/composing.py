"""Making a new image of a stored one and a snapshot's changes to it, or of the tar of a root."""

from __future__ import annotations

import datetime
import hashlib
import json
from typing import Any, NamedTuple

from governor._images import catalog, pulling
from governor._images.export import history_for, pack
from governor._images.oci import MOST_LAYERS, Blob, image_of
from governor._images.unpacking import digest_of
from governor._linux.user_ids import IdMap
from governor._protocol.specs import Image
from governor._store.all_ids import with_all_ids
from governor._store.holder import Holder
from governor._store.manifest import Manifest
from governor._store.volume import IMAGE_KEY
from governor.errors import SandboxPolicyError


class Recipe(NamedTuple):
    name: str | None
    settings: dict[str, Any]  # This is the `config` part of the new image's config.
    author: str = ""
    comment: str = ""


def commit(workshop: Holder, base: Image, snapshot: Manifest, recipe: Recipe) -> Image:
    """The new image shares the layers of `base`, which is the image that the snapshot's sandbox had."""
    own_layers = snapshot.volumes[IMAGE_KEY].layers
    if len(base.layers) + len(own_layers) > MOST_LAYERS:
        raise SandboxPolicyError(f"It would have over {MOST_LAYERS} layers. Export the container, and import that.")
    traded_ids = snapshot.user_ids if IdMap(*base.ids).others else None
    known = {layer: layer for layer in base.layers}
    blobs = [Blob("", layer, layer) for layer in base.layers]
    for layer in own_layers:  # By way of a tar, its files get the ids that they have in every stored image.
        path = f"{workshop.path}/{layer}.tar"
        with_all_ids(pack, workshop.store.files_of(layer), path, traded_ids)
        digest = digest_of(path)
        blobs.append(Blob(path, digest, digest))
    image = _described(recipe, blobs, history_for(base.details, len(base.layers)), len(own_layers))
    with pulling.turn_of(workshop.store, image.name):
        return pulling.add(workshop, image._replace(blobs=base.blobs), blobs, known)


def import_root(workshop: Holder, path: str, recipe: Recipe) -> Image:
    blobs = [Blob(path, digest_of(path), None)]
    image = _described(recipe, blobs, [], 1)
    with pulling.turn_of(workshop.store, image.name):
        return pulling.add(workshop, image, blobs, {})


def _described(recipe: Recipe, blobs: list[Blob], history: list[dict[str, Any]], new_layers: int) -> Image:
    now = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    about: dict[str, Any] = {"created": now, "author": recipe.author, "comment": recipe.comment}
    steps = [about] * new_layers or [about | {"empty_layer": True}]
    config = {**about, "config": recipe.settings, "history": history + steps}
    image_id = hashlib.sha256(json.dumps([config, [blob.digest for blob in blobs]]).encode()).hexdigest()
    try:
        return image_of(recipe.name or catalog.name_for_untagged(image_id), image_id, config)
    except (TypeError, ValueError) as error:
        raise SandboxPolicyError(f"Its settings can't be read: {error}.") from None
