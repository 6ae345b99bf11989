"""Listing, naming and removing images."""

from __future__ import annotations

import contextlib
from fnmatch import fnmatchcase

from aiohttp import web

from governor._engine.calls import engine_of, filters_of, flag
from governor._engine.errors import BadRequest, Conflict, NotFound
from governor._engine.filters import Filters
from governor._engine.images import Images, created_at, description_of, history_of, name_from, names_among, summary_of
from governor._engine.jobs import in_own_thread
from governor._engine.times import NS_PER_S
from governor._images import catalog
from governor._policy.images import spellings_of
from governor._protocol.specs import Image

routes = web.RouteTableDef()


@routes.get("/images/json")
async def list_images(request: web.Request) -> web.Response:
    images = engine_of(request).images
    filters = filters_of(request, ("reference", "label", "dangling", "before", "since", "until"))
    patterns = [*filters.values("reference"), *filter(None, [request.query.get("filter")])]
    rows = []
    for stored in (await in_own_thread(images.all)).values():
        if patterns:
            stored = [image for image in stored if any(_matches(image, pattern) for pattern in patterns)]
        if stored and _is_wanted(images, stored, filters):
            rows.append(summary_of(stored))
    return web.json_response(sorted(rows, key=lambda row: -row["Created"]))


def _matches(image: Image, pattern: str) -> bool:
    """A pattern is for a whole name or for its repository, and its `*` matches no slash."""
    for name in spellings_of(image.name) if names_among([image]) else ():
        repository = name.partition("@")[0] if "@" in name else name.rpartition(":")[0]
        if name.count("/") == pattern.count("/") and (fnmatchcase(name, pattern) or fnmatchcase(repository, pattern)):
            return True
    return False


def _is_wanted(images: Images, stored: list[Image], filters: Filters) -> bool:
    made_at = created_at(stored[0])
    return (
        filters.accepts_labels(summary_of(stored)["Labels"] or {})
        and filters.agrees("dangling", not names_among(stored))
        and filters.is_before(int(made_at * NS_PER_S))
        and filters.passes("before", lambda name: made_at < created_at(images.get(name)))
        and filters.passes("since", lambda name: made_at > created_at(images.get(name)))
    )


@routes.get("/images/{name:.+}/json")
async def inspect(request: web.Request) -> web.Response:
    return web.json_response(description_of(await _under_each_name(request)))


@routes.get("/images/{name:.+}/history")
async def history(request: web.Request) -> web.Response:
    return web.json_response(history_of(await _under_each_name(request), engine_of(request).images.store))


async def _under_each_name(request: web.Request) -> list[Image]:
    images = engine_of(request).images
    image = images.get(request.match_info["name"])
    return (await in_own_thread(images.all)).get(image.id, [image])


@routes.post("/images/{name:.+}/tag")
async def tag(request: web.Request) -> web.Response:
    engine = engine_of(request)
    name = name_from(request.query.get("repo", ""), request.query.get("tag", ""))
    if "@" in name:
        raise BadRequest("refusing to create a tag with a digest reference. Give a tag such as `latest`.")
    image = engine.images.get(request.match_info["name"])
    await in_own_thread(engine.images.tag, image, name)
    engine.images.announce("tag", image.id, name)
    return web.Response(status=201)


@routes.delete("/images/{name:.+}")
async def remove(request: web.Request) -> web.Response:
    images = engine_of(request).images
    return web.json_response(await _remove(images, request.match_info["name"], flag(request, "force")))


async def _remove(images: Images, reference: str, is_forced: bool) -> list[dict[str, str]]:
    image = images.get(reference)
    report = await in_own_thread(images.remove, reference, is_forced)
    for row in report:
        images.announce("untag" if "Untagged" in row else "delete", image.id, row.get("Untagged", reference))
    return report


@routes.post("/images/prune")
async def prune(request: web.Request) -> web.Response:
    images = engine_of(request).images
    filters = filters_of(request, ("label", "label!", "dangling", "until"))
    takes_named = not filters.agrees("dangling", True)
    store = images.store
    report = []
    layers_before = {layer: store.about(layer).size_bytes for layer in store.listed("layers")}
    for image_id, stored in images.all().items():
        is_wanted = filters.accepts_labels(summary_of(stored)["Labels"] or {})
        is_old = filters.is_before(int(created_at(stored[0]) * NS_PER_S))
        is_untagged = all(catalog.is_untagged(image.name) for image in stored)
        if (takes_named or is_untagged) and is_wanted and is_old and not images.users_of(image_id):
            with contextlib.suppress(Conflict, NotFound):
                report += await _remove(images, f"sha256:{image_id}", is_forced=True)
    freed_bytes = sum(layers_before[layer] for layer in layers_before.keys() - set(store.listed("layers")))
    return web.json_response({"ImagesDeleted": report or None, "SpaceReclaimed": freed_bytes})
