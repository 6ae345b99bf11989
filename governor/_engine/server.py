"""The HTTP application: every route with and without a version in front, and errors in Docker's form."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from aiohttp import web
from aiohttp.typedefs import Handler

from governor._engine import (
    archive_routes,
    build_routes,
    container_routes,
    exec_routes,
    image_routes,
    network_routes,
    stream_routes,
    system_routes,
    transfer_routes,
    usage_routes,
    volume_routes,
)
from governor._engine.calls import API_VERSION, ENGINE, OLDEST_API_VERSION, version_in, version_of
from governor._engine.errors import ApiError, BadRequest, NotServed, status_of
from governor._text.names import printable
from governor.errors import EXPECTED

if TYPE_CHECKING:
    from governor._engine.engine import Engine

_ROUTE_TABLES = (
    system_routes.routes,
    container_routes.routes,
    stream_routes.routes,
    exec_routes.routes,
    usage_routes.routes,
    archive_routes.routes,
    transfer_routes.routes,
    image_routes.routes,
    build_routes.routes,
    network_routes.routes,
    volume_routes.routes,
)
_MOST_JSON_BYTES = 4 << 20
_VERSION_PREFIX = r"/v{version:\d{1,4}\.\d{1,4}}"


def application(engine: Engine) -> web.Application:
    app = web.Application(middlewares=[_answer_errors], client_max_size=_MOST_JSON_BYTES)
    app[ENGINE] = engine
    app.on_response_prepare.append(_add_headers)
    for prefix in (_VERSION_PREFIX, ""):
        for table in _ROUTE_TABLES:
            for route in table:
                assert isinstance(route, web.RouteDef)
                app.router.add_route(route.method, prefix + route.path, route.handler)
    return app


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers["Api-Version"] = API_VERSION
    response.headers["Ostype"] = "linux"
    response.headers["Docker-Experimental"] = "false"
    if response.content_type == "application/json":
        # Docker's clients read an error's message only if the type has no charset after it.
        response.headers["Content-Type"] = "application/json"


@web.middleware
async def _answer_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        _check_served(request)
        return await handler(request)
    except web.HTTPException as error:
        return web.json_response({"message": error.text}, status=error.status)
    except Exception as error:
        message = str(error)
        if not isinstance(error, (ApiError, *EXPECTED)):
            logging.getLogger("governor").exception("The engine failed at %s.", printable(request.path))
            message = f"Governor itself failed, with {error!r}. Report this with the engine's output."
        if request.writer.output_size and request.transport:
            # The answer has begun, so only a broken connection can tell the client that it is not whole.
            request.transport.abort()
        return web.json_response({"message": message}, status=status_of(error))


def _check_served(request: web.Request) -> None:
    if request.match_info.http_exception:
        raise NotServed(f"Governor's engine does not serve {request.method} {printable(request.path)}.")
    if not version_in(OLDEST_API_VERSION) <= version_of(request) <= version_in(API_VERSION):
        raise BadRequest(
            f"client version {request.match_info['version']} is not supported. "
            f"Use an API version from {OLDEST_API_VERSION} to {API_VERSION}, or unset DOCKER_API_VERSION."
        )
