"""What every route needs to read a request and to stream an answer."""

from __future__ import annotations

import json
from collections.abc import Collection
from typing import TYPE_CHECKING

from aiohttp import web

from governor._engine.errors import BadRequest
from governor._engine.fields import Json
from governor._engine.filters import Filters
from governor._engine.program import checked_size
from governor._text.names import quoted

if TYPE_CHECKING:
    from governor._engine.container import Container
    from governor._engine.engine import Engine

API_VERSION = "1.45"
OLDEST_API_VERSION = "1.24"
ENGINE: web.AppKey[Engine] = web.AppKey("engine")


def engine_of(request: web.Request) -> Engine:
    return request.app[ENGINE]


def container_of(request: web.Request) -> Container:
    """The container that the route's `{name}` names."""
    return engine_of(request).containers.get(request.match_info["name"])


def version_of(request: web.Request) -> tuple[int, ...]:
    """The version of the API that the client speaks, such as (1, 45)."""
    return version_in(request.match_info.get("version", API_VERSION))


def version_in(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(".")))


def flag(request: web.Request, name: str, default: bool = False) -> bool:
    if name not in request.query:
        return default
    return request.query[name].strip().lower() not in ("", "0", "no", "false", "none")


def number(request: web.Request, name: str) -> int | None:
    text = request.query.get(name)
    try:
        return int(text) if text else None
    except ValueError:
        raise BadRequest(f"{name} must be a whole number, not {quoted(text)}.") from None


def terminal_size_of(request: web.Request) -> tuple[int, int] | None:
    return checked_size([number(request, "h"), number(request, "w")])


def filters_of(request: web.Request, known: Collection[str]) -> Filters:
    return Filters(request.query.get("filters", ""), known)


async def body_of(request: web.Request) -> Json:
    """The request's JSON object. The server bounds its size."""
    data = await request.read()
    try:
        body = json.loads(data or b"{}")
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"The request's body is not valid JSON: {error}.") from None
    if body is not None and not isinstance(body, dict):
        raise BadRequest(f"The request's body must be a JSON object, not {quoted(body)}.")
    return body or {}


def no_content() -> web.Response:
    return web.Response(status=204)


async def begin_stream(request: web.Request, content_type: str = "application/json") -> web.StreamResponse:
    """Send the headers at once. Clients wait for them before they do what the stream is to report."""
    response = web.StreamResponse(headers={"Content-Type": content_type})
    await response.prepare(request)
    return response


async def send_json(response: web.StreamResponse, value: object) -> None:
    await response.write(json.dumps(value).encode() + b"\n")
