"""Making, listing and removing volumes."""

from __future__ import annotations

import contextlib

from aiohttp import web

from governor._changes.pruning import size_on_disk
from governor._engine import fields
from governor._engine.calls import body_of, engine_of, filters_of, flag, no_content, version_of
from governor._engine.errors import Conflict, NotFound
from governor._engine.fields import field
from governor._engine.jobs import in_own_thread
from governor._engine.mounts import check_driver
from governor._engine.volumes import ANONYMOUS
from governor._store.all_ids import with_all_ids

routes = web.RouteTableDef()


@routes.get("/volumes")
async def list_volumes(request: web.Request) -> web.Response:
    volumes = engine_of(request).volumes
    filters = filters_of(request, ("name", "label", "driver", "dangling"))
    rows = [
        volume
        for volume in volumes.all()
        if filters.accepts_labels(volume["Labels"] or {})
        and filters.is_found_in("name", volume["Name"])
        and filters.is_among("driver", "local")
        and filters.agrees("dangling", not volumes.is_used(volume["Name"]))
    ]
    return web.json_response({"Volumes": rows, "Warnings": None})


@routes.post("/volumes/create")
async def create(request: web.Request) -> web.Response:
    volumes = engine_of(request).volumes
    body = await body_of(request)
    check_driver(field(body, "Driver", str), field(body, "DriverOpts", dict))
    name = volumes.create(field(body, "Name", str), fields.labels(body) or None)
    return web.json_response(volumes.get(name), status=201)


@routes.post("/volumes/prune")
async def prune(request: web.Request) -> web.Response:
    volumes = engine_of(request).volumes
    filters = filters_of(request, ("label", "label!", "all"))
    takes_named = version_of(request) < (1, 42) or not filters.agrees("all", False)
    removed = []
    freed_bytes = 0
    for volume in volumes.all():
        name = volume["Name"]
        labels = volume["Labels"] or {}
        if (takes_named or ANONYMOUS in labels) and filters.accepts_labels(labels) and not volumes.is_used(name):
            with contextlib.suppress(Conflict, NotFound, FileNotFoundError):
                size_bytes = await in_own_thread(with_all_ids, size_on_disk, volume["Mountpoint"])
                await volumes.remove(name)
                removed.append(name)
                freed_bytes += size_bytes
    return web.json_response({"VolumesDeleted": removed, "SpaceReclaimed": freed_bytes})


@routes.get("/volumes/{name:.+}")
async def inspect(request: web.Request) -> web.Response:
    return web.json_response(engine_of(request).volumes.get(request.match_info["name"]))


@routes.delete("/volumes/{name}")
async def remove(request: web.Request) -> web.Response:
    engine = engine_of(request)
    try:
        await engine.finish(engine.volumes.remove(request.match_info["name"]))
    except NotFound:
        if not flag(request, "force"):
            raise
    return no_content()
