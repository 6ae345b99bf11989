"""Making, listing, steering and removing containers."""

from __future__ import annotations

import asyncio
import signal

from aiohttp import web

from governor._engine import views
from governor._engine.calls import (
    begin_stream,
    body_of,
    container_of,
    engine_of,
    filters_of,
    flag,
    no_content,
    number,
    send_json,
)
from governor._engine.config import signal_number
from governor._engine.container import Container
from governor._engine.errors import BadRequest, NotFound, NotServed
from governor._engine.fields import field
from governor._engine.filters import Filters
from governor._engine.images import check_platform
from governor._engine.record import State
from governor._text.names import quoted

routes = web.RouteTableDef()

_LIST_FILTERS = (
    "id",
    "name",
    "label",
    "status",
    "exited",
    "health",
    "ancestor",
    "before",
    "since",
    "network",
    "volume",
)
_CONDITIONS = ("not-running", "next-exit", "removed")
_NOT_MODIFIED = 304


@routes.post("/containers/create")
async def create(request: web.Request) -> web.Response:
    engine = engine_of(request)
    body = await body_of(request)
    check_platform(request.query.get("platform", ""))
    container, warnings = await engine.finish(engine.containers.create(request.query.get("name", ""), body))
    return web.json_response({"Id": container.id, "Warnings": warnings}, status=201)


@routes.get("/containers/json")
async def list_containers(request: web.Request) -> web.Response:
    filters = filters_of(request, _LIST_FILTERS)
    limit = max(number(request, "limit") or 0, 0)
    shows_stopped = flag(request, "all") or limit or filters.values("status")
    rows = [
        views.listed(container)
        for container in engine_of(request).containers
        if (shows_stopped or container.is_live or container.state is State.RESTARTING)
        and _is_wanted(container, filters)
    ]
    rows.reverse()
    return web.json_response(rows[: limit or None])


def _is_wanted(container: Container, filters: Filters) -> bool:
    record = container.record
    engine = container.engine

    def has_image(name: str) -> bool:
        try:
            return engine.images.get(name).id == record.image_id
        except NotFound:
            return False

    def is_on_network(wanted: str) -> bool:
        networks = views.listed(container)["NetworkSettings"]["Networks"]
        return wanted in networks or any(one.get("NetworkID", "").startswith(wanted) for one in networks.values())

    def has_volume(wanted: str) -> bool:
        return any(wanted in (mount.get("Name"), mount["Destination"]) for mount in views.listed(container)["Mounts"])

    return (
        filters.accepts_labels(container.labels)
        and filters.passes("id", record.id.startswith)
        and filters.is_found_in("name", record.name, f"/{record.name}")
        and filters.is_among("status", record.state)
        and filters.passes("exited", lambda code: record.state is State.EXITED and code == str(record.exit_code))
        and filters.is_among("health", container.health.status if container.health else "none")
        and filters.passes("ancestor", has_image)
        and filters.passes("before", lambda name: record.created_ns < engine.containers.get(name).record.created_ns)
        and filters.passes("since", lambda name: record.created_ns > engine.containers.get(name).record.created_ns)
        and filters.passes("network", is_on_network)
        and filters.passes("volume", has_volume)
    )


# `docker inspect` tries an image's name here first, and that may have slashes.
@routes.get("/containers/{name:.+}/json")
async def inspect(request: web.Request) -> web.Response:
    return web.json_response(views.inspected(container_of(request)))


@routes.post("/containers/{name}/start")
async def start(request: web.Request) -> web.Response:
    engine = engine_of(request)
    container = container_of(request)
    try:
        has_started = await engine.finish(container.start())
    except asyncio.CancelledError:
        # The client has stopped waiting, and takes the start for failed. So it must fail, and be in the report.
        engine.waiting_room.give_up(container.id)
        raise
    return no_content() if has_started else web.Response(status=_NOT_MODIFIED)


@routes.post("/containers/{name}/stop")
async def stop(request: web.Request) -> web.Response:
    has_stopped = await engine_of(request).finish(container_of(request).stop(number(request, "t"), _signal_of(request)))
    return no_content() if has_stopped else web.Response(status=_NOT_MODIFIED)


@routes.post("/containers/{name}/restart")
async def restart(request: web.Request) -> web.Response:
    await engine_of(request).finish(container_of(request).restart(number(request, "t"), _signal_of(request)))
    return no_content()


@routes.post("/containers/{name}/kill")
async def kill(request: web.Request) -> web.Response:
    await engine_of(request).finish(container_of(request).kill(_signal_of(request) or signal.SIGKILL))
    return no_content()


def _signal_of(request: web.Request) -> int | None:
    text = request.query.get("signal")
    return signal_number(text) if text else None


@routes.post("/containers/{name}/pause")
async def pause(request: web.Request) -> web.Response:
    await engine_of(request).finish(container_of(request).pause())
    return no_content()


@routes.post("/containers/{name}/unpause")
async def unpause(request: web.Request) -> web.Response:
    await engine_of(request).finish(container_of(request).unpause())
    return no_content()


@routes.post("/containers/{name}/rename")
async def rename(request: web.Request) -> web.Response:
    engine_of(request).containers.rename(container_of(request), request.query.get("name", ""))
    return no_content()


@routes.post("/containers/{name}/update")
async def update(request: web.Request) -> web.Response:
    body = await body_of(request)
    # Clients send every field, with an empty value for those that are to stay.
    changes = {name: value for name, value in body.items() if value and name != "RestartPolicy"}
    for name in changes:
        if not name.startswith(("Memory", "Cpu", "NanoCpus", "PidsLimit", "Blkio")):
            raise BadRequest(f"{quoted(name)} can't be updated. Only the limits and the restart policy can.")
    if field(body, "RestartPolicy", dict).get("Name"):
        changes["RestartPolicy"] = body["RestartPolicy"]
    warnings = await engine_of(request).finish(container_of(request).update(changes))
    return web.json_response({"Warnings": warnings})


@routes.post("/containers/{name}/wait")
async def wait(request: web.Request) -> web.StreamResponse:
    container = container_of(request)
    condition = request.query.get("condition") or "not-running"
    if condition not in _CONDITIONS:
        raise BadRequest(f"invalid condition: {quoted(condition)}. Use {', '.join(_CONDITIONS)}.")
    awaits_exit = condition == "next-exit" or container.is_live or container.state is State.RESTARTING
    next_exit = container.next_exit()
    try:
        response = await begin_stream(request)
        if condition == "removed":
            await container.removed.wait()
        exit_code = await next_exit if awaits_exit and condition != "removed" else container.record.exit_code
    finally:
        next_exit.cancel()
    error = container.record.error if container.result and container.result.retryable else ""
    await send_json(response, {"StatusCode": exit_code, "Error": {"Message": error} if error else None})
    return response


@routes.delete("/containers/{name}")
async def remove(request: web.Request) -> web.Response:
    if flag(request, "link"):
        raise NotServed("Governor's engine does not remove a link. Disconnect the container from its network.")
    await engine_of(request).finish(container_of(request).remove(flag(request, "force"), flag(request, "v")))
    return no_content()


@routes.post("/containers/prune")
async def prune(request: web.Request) -> web.Response:
    engine = engine_of(request)
    filters = filters_of(request, ("label", "label!", "until"))
    removed = []
    freed_bytes = 0
    for container in engine.containers:
        is_old = filters.is_before(container.record.created_ns)
        if container.state in (State.CREATED, State.EXITED) and is_old and filters.accepts_labels(container.labels):
            freed_bytes += container.stored_bytes()
            await engine.finish(container.remove(force=False, with_volumes=False))
            removed.append(container.id)
    return web.json_response({"ContainersDeleted": removed, "SpaceReclaimed": freed_bytes})
