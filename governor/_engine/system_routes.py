"""What the engine says about itself, and its events."""

from __future__ import annotations

import os
import time
from collections import Counter

import psutil
from aiohttp import web

from governor._engine.calls import API_VERSION, OLDEST_API_VERSION, begin_stream, engine_of, filters_of, send_json
from governor._engine.fields import Json
from governor._engine.filters import Filters
from governor._engine.record import State
from governor._engine.times import rfc3339, timestamp_ns
from governor._state.location import store_dir
from governor._version import VERSION

routes = web.RouteTableDef()

# Clients choose features by this number, so it is that of the Docker release whose API is served.
_DOCKER_VERSION = "26.1.0"
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_EVENT_KINDS = ("container", "image", "network", "volume")
# A read-only bind is read-only all the way down, which a runtime announces as the mount option `rro`.
_RUNTIME = {"path": "governor", "status": {"org.opencontainers.runtime-spec.features": '{"mountOptions":["rro"]}'}}


@routes.head("/_ping")
@routes.get("/_ping")
async def ping(request: web.Request) -> web.Response:
    # Builder 1 is the plain /build endpoint, as opposed to BuildKit.
    return web.Response(text="OK", headers={"Builder-Version": "1", "Swarm": "inactive"})


@routes.get("/version")
async def version(request: web.Request) -> web.Response:
    host = os.uname()
    details = {
        "ApiVersion": API_VERSION,
        "MinAPIVersion": OLDEST_API_VERSION,
        "Os": "linux",
        "Arch": _ARCHITECTURES.get(host.machine, host.machine),
        "KernelVersion": host.release,
        "GitCommit": "",
        "GoVersion": "",
    }
    components = [
        {"Name": "Engine", "Version": _DOCKER_VERSION, "Details": details},
        {"Name": "Governor", "Version": VERSION},
    ]
    names = {"Platform": {"Name": f"Governor {VERSION}"}, "Version": _DOCKER_VERSION, "Components": components}
    return web.json_response(details | names)


@routes.get("/info")
async def info(request: web.Request) -> web.Response:
    engine = engine_of(request)
    host = os.uname()
    states = Counter(container.state for container in engine.containers)
    security_options = ["name=seccomp,profile=builtin"]
    if os.geteuid() != 0:
        security_options.append("name=rootless")
    return web.json_response(
        {
            "ID": engine.folder.name,
            "Name": host.nodename,
            "ServerVersion": _DOCKER_VERSION,
            "OperatingSystem": f"Governor {VERSION}",
            "OSType": "linux",
            "Architecture": host.machine,
            "KernelVersion": host.release,
            "NCPU": os.cpu_count(),
            "MemTotal": psutil.virtual_memory().total,
            "Containers": states.total(),
            "ContainersRunning": states[State.RUNNING],
            "ContainersPaused": states[State.PAUSED],
            "ContainersStopped": states.total() - states[State.RUNNING] - states[State.PAUSED],
            "Images": len(engine.images.all()),
            "Driver": "governor",
            "DockerRootDir": store_dir(),
            "LoggingDriver": "json-file",
            "MemoryLimit": True,
            "PidsLimit": True,
            "DefaultRuntime": "runc",
            "Runtimes": {"runc": _RUNTIME},
            "SecurityOptions": security_options,
            "Plugins": {"Volume": ["local"], "Network": ["bridge", "host", "null"], "Log": ["json-file"]},
            "Swarm": {"LocalNodeState": "inactive"},
            "IndexServerAddress": "https://index.docker.io/v1/",
            "SystemTime": rfc3339(time.time_ns()),
            "Labels": [],
        }
    )


@routes.get("/events")
async def events(request: web.Request) -> web.StreamResponse:
    filters = filters_of(request, ("type", "event", "label", "scope", *_EVENT_KINDS))
    since_ns = timestamp_ns("since", request.query.get("since", ""))
    until_ns = timestamp_ns("until", request.query.get("until", ""))
    source = engine_of(request).events
    seen = 0 if request.query.get("since") or until_ns else source.count
    response = await begin_stream(request)
    async for event in source.follow(seen, until_ns):
        if until_ns and event["timeNano"] > until_ns:
            break
        if event["timeNano"] >= since_ns and _is_wanted(event, filters):
            await send_json(response, event)
    return response


def _is_wanted(event: Json, filters: Filters) -> bool:
    attributes = event["Actor"]["Attributes"]

    def is_actor(wanted: str) -> bool:
        return event["Actor"]["ID"].startswith(wanted) or wanted in (attributes.get("name"), attributes.get("image"))

    return (
        filters.is_among("type", event["Type"])
        and filters.is_among("scope", event["scope"])
        and filters.is_among("event", event["Action"], event["Action"].partition(":")[0])
        and filters.accepts_labels(attributes)
        and all(filters.passes(kind, is_actor) for kind in _EVENT_KINDS)
    )


@routes.post("/swarm/leave")
async def leave_swarm(request: web.Request) -> web.Response:
    """Clients call this to be sure that they are in no swarm, and take this status to mean that they are not."""
    return web.json_response({"message": "This node is not part of a swarm"}, status=503)
