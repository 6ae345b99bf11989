"""The store's images, as Docker names and describes them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from governor._engine.errors import NotFound
from governor._engine.fields import Json
from governor._images import catalog
from governor._protocol.specs import Image
from governor._state.location import store_dir
from governor._store.store import Store
from governor.snapshot import Snapshot

if TYPE_CHECKING:
    from governor._engine.engine import Engine


class Images:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def get(self, name_or_id: str) -> Image:
        image = catalog.find(name_or_id)
        if image is None:
            raise NotFound(f"No such image: {name_or_id}")
        return image

    def name_to_open(self, image_id: str, snapshot: Snapshot | None) -> str:
        return next(image.name for image in catalog.listed(Store(store_dir())) if image.id == image_id)


def config_of(image: Image) -> Json:
    program = {"Entrypoint": image.entrypoint, "Cmd": image.command}
    return program | {"Env": image.env, "WorkingDir": image.workdir, "User": image.user}
