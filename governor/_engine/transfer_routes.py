"""Getting images into and out of the store: pull, import, load, save and commit."""

from __future__ import annotations

import asyncio
import os
import tarfile

from aiohttp import web

from governor._engine.calls import begin_stream, body_of, engine_of, send_json
from governor._engine.changes import with_changes
from governor._engine.config import config_from
from governor._engine.errors import ApiError, BadRequest, NotFound, refusal
from governor._engine.fields import Json
from governor._engine.images import Images, check_platform, name_from
from governor._engine.jobs import in_own_thread, receive_body, work_folder
from governor._images import catalog, composing, export, pulling
from governor._images.archives import read_saved
from governor._images.composing import Recipe
from governor._protocol.specs import Image
from governor._store.all_ids import with_all_ids
from governor._store.manifest import Manifest
from governor.errors import EXPECTED
from governor.snapshot import stored_snapshot

routes = web.RouteTableDef()

_CHUNK_BYTES = 1 << 20
_QUIET_S = 10  # Some clients give up on a request that has been silent for a minute.
_COMMITTED = (
    "Env",
    "Cmd",
    "Entrypoint",
    "WorkingDir",
    "User",
    "Labels",
    "ExposedPorts",
    "Volumes",
    "Healthcheck",
    "StopSignal",
)


@routes.post("/images/create")
async def pull_or_import(request: web.Request) -> web.StreamResponse:
    check_platform(request.query.get("platform", ""))
    return await (_pull if request.query.get("fromImage") else _import)(request)


async def _pull(request: web.Request) -> web.StreamResponse:
    """A failure that comes soon has an error's status. A later one is the last line of the progress."""
    images = engine_of(request).images
    name = name_from(request.query["fromImage"], request.query.get("tag", ""))
    progress = {"status": f"Pulling from {name}"}
    pull = asyncio.create_task(in_own_thread(_pull_into, images, name))
    try:
        await asyncio.wait([pull], timeout=_QUIET_S)
        if pull.done():
            pull.result()
        response = await begin_stream(request)
        await send_json(response, progress)
        while not (await asyncio.wait([pull], timeout=_QUIET_S))[0]:
            await send_json(response, progress)
    finally:
        pull.cancel()
        await asyncio.gather(pull, return_exceptions=True)
    try:
        image, is_new = pull.result()
    except (ApiError, *EXPECTED) as error:
        await send_json(response, {"error": str(error), "errorDetail": {"message": str(error)}})
        return response
    images.announce("pull", image.id, name)
    verdict = "Downloaded newer image" if is_new else "Image is up to date"
    await send_json(response, {"status": f"Status: {verdict} for {name}"})
    return response


def _pull_into(images: Images, name: str) -> tuple[Image, bool]:
    old = catalog.find(name)
    try:
        with images.replacing(name):
            image = pulling.obtain(name, should_refresh=True)
    except EXPECTED as error:
        if "Check its name" in str(error) or "Check the name" in str(error):
            raise NotFound(f"pull access denied for {name}, or the repository does not exist. {error}") from None
        raise
    return image, not old or old.id != image.id


async def _import(request: web.Request) -> web.StreamResponse:
    images = engine_of(request).images
    if request.query.get("fromSrc") != "-":
        raise refusal("An import from a URL")
    settings = with_changes({}, request.query.getall("changes", []))
    recipe = Recipe(_new_name(request), settings, comment=request.query.get("message") or "Imported from -")

    def import_root(path: str) -> Image:
        with (
            pulling.explaining("The archive", images.store),
            images.replacing(recipe.name),
            pulling.workshop(images.store) as (workshop, _),
        ):
            return composing.import_root(workshop, path, recipe)

    async with work_folder(images.store) as holder:
        image = await in_own_thread(import_root, await receive_body(request, holder))
    images.announce("import", image.id, image.name)
    response = await begin_stream(request)
    await send_json(response, {"status": f"sha256:{image.id}"})
    return response


def _new_name(request: web.Request) -> str | None:
    repository = request.query.get("repo", "")
    return name_from(repository, request.query.get("tag", "")) if repository else None


@routes.post("/images/load")
async def load(request: web.Request) -> web.StreamResponse:
    images = engine_of(request).images
    async with work_folder(images.store) as holder:
        loaded = await in_own_thread(_load, images, await receive_body(request, holder))
    response = await begin_stream(request)
    for image in loaded:
        images.announce("load", image.id, image.name)
        what = f"image ID: sha256:{image.id}" if catalog.is_untagged(image.name) else f"image: {image.name}"
        await send_json(response, {"stream": f"Loaded {what}\n"})
    return response


def _load(images: Images, path: str) -> list[Image]:
    store = images.store
    loaded = []
    with pulling.explaining("The archive", store), pulling.workshop(store) as (workshop, _):
        for image, blobs, given_names in read_saved(path, workshop.path, pulling.new_allowance()):
            names = [name_from(name, "") for name in given_names]
            if not names:
                names = [one.name for one in images.all().get(image.id, [])[:1]]
            for name in names or [catalog.name_for_untagged(image.id)]:
                with images.replacing(name), pulling.turn_of(store, name):
                    loaded.append(pulling.add(workshop, image._replace(name=name), blobs, {}))
    return loaded


@routes.get("/images/get")
@routes.get("/images/{name:.+}/get")
async def save(request: web.Request) -> web.StreamResponse:
    images = engine_of(request).images
    references = [request.match_info["name"]] if "name" in request.match_info else request.query.getall("names", [])
    if not references:
        raise BadRequest("names must name at least one image.")
    chosen: dict[str, tuple[Image, list[str]]] = {}
    for reference in references:
        image = images.get(reference)
        _, names = chosen.setdefault(image.id, (image, []))
        if not image.id.startswith(reference.removeprefix("sha256:")) and "@" not in reference:
            names.append(name_from(reference, ""))
    response = await begin_stream(request, "application/x-tar")
    async with work_folder(images.store) as holder:
        for image, _ in chosen.values():
            if not all(map(holder.take, image.layers)):
                raise NotFound(f"No such image: {image.name}")
        folder = f"{holder.path}/saved"
        await in_own_thread(with_all_ids, export.save, images.store, list(chosen.values()), folder)
        await _send_folder(response, folder)
    for image, _ in chosen.values():
        images.announce("save", image.id, image.name)
    return response


async def _send_folder(response: web.StreamResponse, folder: str) -> None:
    """Send it as a tar file. It holds only folders and regular files."""
    for parent, _, names in os.walk(folder):
        for name in sorted(names):
            path = f"{parent}/{name}"
            member = tarfile.TarInfo(os.path.relpath(path, folder))
            member.size = os.path.getsize(path)
            await response.write(member.tobuf())
            with open(path, "rb") as file:
                while file.tell() < member.size:
                    await response.write(await asyncio.to_thread(file.read, _CHUNK_BYTES))
            await response.write(bytes(-member.size % tarfile.BLOCKSIZE))
    await response.write(bytes(2 * tarfile.BLOCKSIZE))


@routes.post("/commit")
async def commit(request: web.Request) -> web.Response:
    engine = engine_of(request)
    images = engine.images
    container = engine.containers.get(request.query.get("container", ""))
    base = images.get(f"sha256:{container.image_id}")
    settings = _committed_settings(base, container.record.config, await body_of(request))
    settings = with_changes(settings, request.query.getall("changes", []))
    recipe = Recipe(_new_name(request), settings, request.query.get("author", ""), request.query.get("comment", ""))

    def compose(snapshot: Manifest) -> Image:
        with (
            pulling.explaining(f"The image of {container.name}", images.store),
            images.replacing(recipe.name),
            pulling.workshop(images.store) as (workshop, _),
        ):
            return composing.commit(workshop, base, snapshot, recipe)

    async def make_image() -> Image:
        async with container.files(writes=False) as sandbox:
            snapshot = await container.take_snapshot(sandbox)
        try:
            return await in_own_thread(compose, stored_snapshot(snapshot).manifest())
        finally:
            await in_own_thread(snapshot.remove)

    image = await engine.finish(make_image())
    container.announce("commit", imageID=f"sha256:{image.id}")
    return web.json_response({"Id": f"sha256:{image.id}"}, status=201)


def _committed_settings(base: Image, config: Json, given: Json) -> Json:
    """The container's settings, with those that the client gave laid over them."""
    merged = config_from(given | {"Image": config["Image"]}, config, "")
    return export.settings_of(base) | {name: merged.get(name) for name in _COMMITTED}
