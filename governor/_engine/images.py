"""The store's images as Docker sees them. The store keeps one for each name, and Docker one for each id."""

from __future__ import annotations

import contextlib
import datetime
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from governor._engine.errors import BadRequest, Conflict, NotFound
from governor._engine.times import NS_PER_S, rfc3339
from governor._images import catalog, pulling
from governor._images.export import history_for, settings_of
from governor._images.oci import ARCHITECTURE
from governor._policy.images import checked_name, path_in, spellings_of
from governor._protocol.specs import Image
from governor._state.location import store_dir
from governor._store.store import Store
from governor._text.names import printable
from governor.errors import SandboxPolicyError
from governor.snapshot import Snapshot, stored_snapshot

if TYPE_CHECKING:
    from governor._engine.engine import Engine


class Images:
    """The methods that change the store may wait for another process, so they are for a thread."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._last_names: dict[str, str] = {}  # The name that each id was last found under, which saves a search.

    @property
    def store(self) -> Store:
        return Store(store_dir())

    def users_of(self, image_id: str) -> dict[str, bool]:
        """The names of the containers that have this image, each with whether it runs."""
        return {one.name: one.is_live for one in self._engine.containers if one.image_id == image_id}

    def announce(self, action: str, image_id: str, name: str) -> None:
        self._engine.events.add("image", action, f"sha256:{image_id}", {"name": name})

    def all(self) -> dict[str, list[Image]]:
        """For each id, the image under each of its names."""
        by_id: dict[str, list[Image]] = {}
        for image in pulling.stored_images(self.store):
            by_id.setdefault(image.id, []).append(image)
        return by_id

    def get(self, reference: str) -> Image:
        """It takes a name, an id, or the start of an id."""
        image = self._named(reference)
        if image:
            self._last_names[image.id] = image.name
            return image
        start = reference.removeprefix("sha256:")
        image = self._named(self._last_names.get(start, ""))
        if image and image.id == start:
            return image
        if re.fullmatch("[0-9a-f]{4,64}", start):
            found = [images[0] for image_id, images in self.all().items() if image_id.startswith(start)]
            if len(found) == 1:
                return found[0]
        with contextlib.suppress(SandboxPolicyError):
            reference = reference if re.fullmatch("[0-9a-f]{64}", start) else checked_name(reference)
        raise NotFound(f"No such image: {printable(reference)}")

    def name_to_open(self, image_id: str, snapshot: Snapshot | str | None) -> str:
        """The `image` for a container's policy. The name that it was created with may mean another image by now."""
        stored = stored_snapshot(snapshot).manifest().image if snapshot else None
        return str(stored["name"]) if stored else self.get(f"sha256:{image_id}").name

    def names_of(self, image: Image) -> list[str]:
        return names_among(self.all().get(image.id, []))

    def tag(self, image: Image, name: str) -> None:
        with (
            self.replacing(name),
            self.store.turn_for(catalog.SHARING, is_shared=True),
            pulling.turn_of(self.store, name),
        ):
            catalog.save(self.store, self.get(f"sha256:{image.id}")._replace(name=name))
        if catalog.is_untagged(image.name) and image.name != name:
            self._drop(image.name)

    @contextlib.contextmanager
    def replacing(self, name: str | None) -> Iterator[None]:
        """Put this around whatever gives the name to an image. The one that had it lasts if a container needs it."""
        old = self._named(name) if name else None
        if not (old and self.users_of(old.id)):
            yield
            return
        spare_name = self._keep_untagged(old)
        try:
            yield
        finally:
            if self.names_of(old):
                self._drop(spare_name)

    def remove(self, reference: str, is_forced: bool) -> list[dict[str, str]]:
        """Remove a name, or with an id all of the image's names. Gives what Docker reports of that."""
        image = self.get(reference)
        stored = self.all().get(image.id, [image])
        is_by_name = self._named(reference) is not None
        doomed = [one for one in stored if not is_by_name or spellings_of(one.name)[0] == spellings_of(image.name)[0]]
        is_last = len(doomed) == len(stored)
        users = self.users_of(image.id) if is_last else {}
        if users and (not is_forced or (not is_by_name and any(users.values()))):
            raise Conflict(
                f"conflict: unable to remove {printable(reference)}, since the container {min(users)} is using it. "
                "Remove that container first."
            )
        if len({name.rpartition(":")[0] for name in names_among(doomed)}) > 1 and not is_forced:
            raise Conflict(
                f"conflict: unable to delete {image.id[:12]} (must be forced): it is in several repositories. "
                "Remove it by its names, or force it."
            )
        kept_name = self._keep_untagged(image) if users else None
        for one in doomed:
            if one.name != kept_name:
                self._drop(one.name)
        report = [{"Untagged": name} for name in names_among(doomed)]
        if is_last and not users:
            report.append({"Deleted": f"sha256:{image.id}"})
        return report

    def _named(self, reference: str) -> Image | None:
        try:
            name = checked_name(reference)
        except SandboxPolicyError:
            return None
        return catalog.find(name)

    def _keep_untagged(self, image: Image) -> str:
        name = catalog.name_for_untagged(image.id)
        with self.store.turn_for(catalog.SHARING, is_shared=True), pulling.turn_of(self.store, name):
            catalog.save(self.store, image._replace(name=name))
        return name

    def _drop(self, name: str) -> None:
        with contextlib.suppress(SandboxPolicyError):  # Another client has just removed it.
            catalog.remove(self.store, name)


def name_from(repository: str, tag: str) -> str:
    """Docker's clients send a name whole, or in two parts, of which the second may be a digest."""
    separator = "@" if tag.startswith("sha256:") else ":"
    try:
        return spellings_of(checked_name(f"{repository}{separator}{tag}" if tag else repository, "The name"))[0]
    except SandboxPolicyError as error:
        raise BadRequest(f"invalid reference format. {error}") from None


def check_platform(platform: str) -> None:
    own = ("", ARCHITECTURE, os.uname().machine)
    system, _, rest = platform.lower().partition("/")
    if system not in ("linux", *own) or rest.partition("/")[0] not in own:
        raise BadRequest(f"This host is linux/{ARCHITECTURE}, and can't run an image for {printable(platform)}.")


def names_among(images: list[Image]) -> list[str]:
    """An image that a policy has named by its path has no name that Docker's clients could use."""
    names = (image.name for image in images if not (catalog.is_untagged(image.name) or path_in(image.name)))
    return sorted(spellings_of(name)[0] for name in names)


def config_of(image: Image) -> dict[str, Any]:
    return {"Labels": None, **settings_of(image)}


def created_at(image: Image) -> float:
    """An image that doesn't say when it was made counts from when it was stored."""
    return seconds_in(image.details.get("created")) or image.stored_at


def seconds_in(text: object) -> float:
    try:
        return max(datetime.datetime.fromisoformat(str(text)).timestamp(), 0)
    except (ValueError, OverflowError):
        return 0


def summary_of(images: list[Image]) -> dict[str, Any]:
    """These are one image under each of its names."""
    image = images[0]
    names = names_among(images)
    return {
        "Id": f"sha256:{image.id}",
        "ParentId": "",
        "RepoTags": [name for name in names if "@" not in name],
        "RepoDigests": [name for name in names if "@" in name],
        "Created": int(created_at(image)),
        "Size": image.size_bytes,
        "SharedSize": -1,
        "Labels": config_of(image)["Labels"],
        "Containers": -1,
    }


def description_of(images: list[Image]) -> dict[str, Any]:
    image = images[0]
    summary = summary_of(images)
    return {
        **{key: summary[key] for key in ("Id", "RepoTags", "RepoDigests", "Size")},
        "Parent": "",
        "Comment": image.details.get("comment", ""),
        "Author": image.details.get("author", ""),
        "Created": rfc3339(int(created_at(image) * NS_PER_S)),
        "Config": config_of(image),
        "Architecture": ARCHITECTURE,
        "Os": "linux",
        "RootFS": {"Type": "layers"},
        "Metadata": {"LastTagTime": rfc3339(int(image.stored_at * NS_PER_S))},
    }


def history_of(images: list[Image], store: Store) -> list[dict[str, Any]]:
    """The newest step comes first."""
    image = images[0]
    sizes = [store.about(layer).size_bytes for layer in image.layers]
    steps = []
    for step in history_for(image.details, len(sizes)):
        steps.append(
            {
                "Id": "<missing>",
                "Created": int(seconds_in(step.get("created"))),
                "CreatedBy": str(step.get("created_by") or ""),
                "Comment": str(step.get("comment") or ""),
                "Tags": None,
                "Size": 0 if step.get("empty_layer") else sizes.pop(0),
            }
        )
    if steps:
        steps[-1].update(Id=f"sha256:{image.id}", Tags=summary_of(images)["RepoTags"])
    return steps[::-1]
