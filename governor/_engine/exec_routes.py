"""Making, starting and inspecting execs."""

from __future__ import annotations

from aiohttp import web

from governor._engine.calls import body_of, container_of, engine_of, terminal_size_of
from governor._engine.errors import Conflict
from governor._engine.execs import Exec
from governor._engine.fields import field
from governor._engine.hijack import hijacked
from governor._engine.program import checked_size

routes = web.RouteTableDef()


def _exec_of(request: web.Request) -> Exec:
    return engine_of(request).containers.get_exec(request.match_info["id"])


@routes.post("/containers/{name}/exec")
async def create(request: web.Request) -> web.Response:
    body = await body_of(request)
    container = container_of(request)
    container.check_takes_commands()
    command = Exec(container, body)
    engine_of(request).containers.add_exec(command)
    command.announce("exec_create")
    return web.json_response({"Id": command.id}, status=201)


@routes.post("/exec/{id}/start")
async def start(request: web.Request) -> web.Response:
    body = await body_of(request)
    engine = engine_of(request)
    command = _exec_of(request)
    command.container.check_takes_commands()
    if command.was_started:
        raise Conflict(f"exec command {command.id} has already run. Create another.")
    command.size = checked_size(field(body, "ConsoleSize", list)) or command.size
    if field(body, "Detach", bool):
        command.was_started = True
        await engine.finish(command.start_detached())
    else:
        async with hijacked(request, field(body, "Tty", bool), command.streams) as client:
            command.was_started = True
            await engine.finish(command.run_attached(client))
    return web.Response()


@routes.post("/exec/{id}/resize")
async def resize(request: web.Request) -> web.Response:
    _exec_of(request).resize(terminal_size_of(request))
    return web.Response()


@routes.get("/exec/{id}/json")
async def inspect(request: web.Request) -> web.Response:
    return web.json_response(_exec_of(request).shown())
