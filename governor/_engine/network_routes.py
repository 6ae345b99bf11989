"""Making, listing and removing networks, and putting containers on them."""

from __future__ import annotations

from aiohttp import web

from governor._engine.calls import body_of, engine_of, filters_of, no_content
from governor._engine.errors import NotFound
from governor._engine.fields import field
from governor._engine.times import moment_ns

routes = web.RouteTableDef()


@routes.get("/networks")
async def list_networks(request: web.Request) -> web.Response:
    networks = engine_of(request).networks
    filters = filters_of(request, ("id", "name", "label", "driver", "scope", "type", "dangling"))
    rows = []
    for network in networks:
        is_dangling = bool(network.private and not network.addresses)
        if (
            filters.accepts_labels(network.settings["Labels"])
            and filters.is_found_in("id", network.id)
            and filters.is_found_in("name", network.name)
            and filters.is_among("driver", network.settings["Driver"])
            and filters.is_among("scope", "local")
            and filters.is_among("type", "custom" if network.private else "builtin")
            and filters.agrees("dangling", is_dangling)
        ):
            rows.append(networks.description_of(network))
    return web.json_response(rows)


@routes.post("/networks/create")
async def create(request: web.Request) -> web.Response:
    network = engine_of(request).networks.create(await body_of(request))
    return web.json_response({"Id": network.id, "Warning": ""}, status=201)


@routes.post("/networks/prune")
async def prune(request: web.Request) -> web.Response:
    networks = engine_of(request).networks
    filters = filters_of(request, ("label", "label!", "until"))
    removed = []
    for network in networks:
        is_wanted = filters.accepts_labels(network.settings["Labels"])
        is_old = filters.is_before(moment_ns(network.settings["Created"]))
        if network.private and not network.addresses and is_wanted and is_old:
            await networks.remove(network)
            removed.append(network.name)
    return web.json_response({"NetworksDeleted": removed or None})


@routes.get("/networks/{name:.+}")
async def inspect(request: web.Request) -> web.Response:
    networks = engine_of(request).networks
    network = networks.get(request.match_info["name"])
    if request.query.get("scope") not in (None, "", "local"):
        raise NotFound(f"network {network.name} not found in that scope")
    return web.json_response(networks.description_of(network))


@routes.delete("/networks/{name}")
async def remove(request: web.Request) -> web.Response:
    networks = engine_of(request).networks
    await networks.remove(networks.get(request.match_info["name"]))
    return no_content()


@routes.post("/networks/{name}/{action:connect|disconnect}")
async def connect_or_disconnect(request: web.Request) -> web.Response:
    engine = engine_of(request)
    body = await body_of(request)
    container = engine.containers.get(field(body, "Container", str))

    async def change() -> None:
        async with container.unchanging():
            network = engine.networks.get(request.match_info["name"])
            if request.match_info["action"] == "connect":
                await engine.networks.connect(container, network, field(body, "EndpointConfig", dict))
            else:
                await engine.networks.disconnect(container, network)

    await engine.finish(change())
    return web.Response()
