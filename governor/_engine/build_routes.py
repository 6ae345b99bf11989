"""Building an image from a context that the client sends as a tar file."""

from __future__ import annotations

import asyncio
import codecs
import json
import os

from aiohttp import web

from governor._engine import fields
from governor._engine.calls import begin_stream, engine_of, flag, number, send_json
from governor._engine.errors import ApiError, BadRequest, NotServed, refusal
from governor._engine.images import check_platform, name_from
from governor._engine.jobs import in_own_thread, receive_body, work_folder
from governor._images import pulling
from governor._images.unpacking import digest_of, unpack_context
from governor._policy.binds import holds
from governor._policy.hosts import GATEWAY_ADDRESS
from governor._protocol.specs import Image
from governor._text.names import printable, quoted
from governor.build import BuildExtras, run_build
from governor.errors import EXPECTED, SandboxPolicyError

routes = web.RouteTableDef()

_MOST_UNSENT_BYTES = 1 << 20


class _Progress:
    """The build's output on its way to the client. What a slow client can't take in time is left out."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unsent = bytearray()
        self._has_news = asyncio.Event()

    def add_from_thread(self, chunk: bytes) -> None:
        self._loop.call_soon_threadsafe(self._add, chunk)

    async def send_until_done(self, build: asyncio.Task[Image], response: web.StreamResponse) -> None:
        build.add_done_callback(lambda _: self._has_news.set())
        while self._unsent or not build.done():
            await self._has_news.wait()
            self._has_news.clear()
            text = self._decoder.decode(self._unsent)
            self._unsent.clear()
            for line in text.splitlines(keepends=True):
                await send_json(response, {"stream": line})

    def _add(self, chunk: bytes) -> None:
        self._unsent += chunk
        del self._unsent[:-_MOST_UNSENT_BYTES]
        self._has_news.set()


@routes.post("/build")
async def build(request: web.Request) -> web.StreamResponse:
    engine = engine_of(request)
    names = [name_from(name, "") for name in request.query.getall("t", []) if name]
    arguments = _texts_in(request, "buildargs")
    progress = _Progress()
    extras = _extras_of(request)._replace(
        on_output=(lambda _: None) if flag(request, "q") else progress.add_from_thread
    )
    policy = engine.containers.translate(
        {"Hostname": "build", "WorkingDir": ""},
        {
            "Memory": number(request, "memory"),
            "CpuQuota": number(request, "cpuquota"),
            "CpuPeriod": number(request, "cpuperiod"),
        },
    ).policy
    if request.query.get("networkmode") == "none":
        policy = policy.replace(host_ports=())

    def run(context: str, dockerfile: str | None, digest: str) -> Image:
        name = names[0] if names else None
        with engine.images.replacing(name):
            image = run_build(context, dockerfile, name, arguments, policy, extras._replace(context_digest=digest))
        for other_name in names[1:]:
            engine.images.tag(image, other_name)
        return image

    async with work_folder(engine.images.store) as holder:
        archive = await receive_body(request, holder)
        context = f"{holder.path}/context"
        digest = await in_own_thread(_unpack, archive, context)
        dockerfile = _dockerfile_in(context, request.query.get("dockerfile"))
        response = await begin_stream(request)
        building = asyncio.create_task(in_own_thread(run, context, dockerfile, digest))
        try:
            await progress.send_until_done(building, response)
        finally:
            building.cancel()
            await asyncio.gather(building, return_exceptions=True)
    try:
        image = building.result()
    except (ApiError, *EXPECTED) as error:
        message = str(error).replace(context, names[0] if names else "the image")
        await send_json(response, {"error": message, "errorDetail": {"code": 1, "message": message}})
        return response
    await send_json(response, {"aux": {"ID": f"sha256:{image.id}"}})
    if flag(request, "q"):
        await send_json(response, {"stream": f"sha256:{image.id}\n"})
        return response
    await send_json(response, {"stream": f"Successfully built {image.id[:12]}\n"})
    for name in names:
        engine.images.announce("tag", image.id, name)
        await send_json(response, {"stream": f"Successfully tagged {name}\n"})
    return response


def _extras_of(request: web.Request) -> BuildExtras:
    query = request.query
    if query.get("version") == "2":
        raise NotServed("Governor's engine has no BuildKit. Set DOCKER_BUILDKIT=0.")
    check_platform(query.get("platform", ""))
    if query.get("remote"):
        raise refusal("A build's context at a URL")
    if flag(request, "squash"):
        raise refusal("A build with squash")
    network = query.get("networkmode") or "default"
    if network not in ("default", "bridge", "host", "none"):
        raise refusal(f"A build on the network {quoted(network)}")
    engine = engine_of(request)
    allow_hosts = engine.policy.allow_hosts if engine.build_hosts is None else engine.build_hosts
    return BuildExtras(
        allow_hosts=() if network == "none" else allow_hosts,
        target=query.get("target"),
        labels=tuple(sorted(_texts_in(request, "labels").items())),
        hosts=tuple(host.replace(":host-gateway", f":{GATEWAY_ADDRESS}") for host in query.getall("extrahosts", [])),
        uses_cache=not flag(request, "nocache"),
        pulls_bases=flag(request, "pull"),
    )


def _texts_in(request: web.Request, name: str) -> dict[str, str]:
    """Read a parameter that is a JSON object. A name with no value is left out."""
    try:
        given = fields.field({name: json.loads(request.query.get(name) or "{}")}, name, dict)
    except (ValueError, RecursionError):
        raise BadRequest(f"{name} must be a JSON object.") from None
    return {key: fields.field(given, key, str) for key in given if given[key] is not None}


def _unpack(archive: str, context: str) -> str:
    """Gives the archive's digest."""
    os.mkdir(context)
    try:
        unpack_context(archive, context, pulling.new_allowance())
    except SandboxPolicyError as error:
        raise BadRequest(f"The build's context can't be used. {error}") from None
    digest = digest_of(archive)
    os.unlink(archive)
    return digest


def _dockerfile_in(context: str, given: str | None) -> str:
    """The files that are read outside the build's own limits must not lead out of the context."""
    names = [given] if given and given != "Dockerfile" else ["Dockerfile", "dockerfile"]
    for name in names:
        path = f"{context}/{name}"
        if os.path.isfile(path):
            ignore_files = [
                f"{start}.{kind}ignore" for start in (path, f"{context}/") for kind in ("docker", "container")
            ]
            if not all(holds(context, os.path.realpath(each)) for each in (path, *ignore_files)):
                raise BadRequest(f"{printable(name)} or its ignore file leads out of the context. Put a copy in there.")
            return path
    raise BadRequest(f"Cannot locate specified Dockerfile: {printable(names[0])}")
