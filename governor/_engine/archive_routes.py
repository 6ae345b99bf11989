"""Tar archives into and out of a container. `_images/copier.py` does the work, from inside the container's view."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import errno
import json
import os
import stat
from collections.abc import AsyncIterator
from subprocess import DEVNULL, PIPE

from aiohttp import web

from governor._client.files import hold_namespaces
from governor._client.sandbox_core import lease_of
from governor._client.steps import drive_async
from governor._engine.calls import begin_stream, container_of, flag
from governor._engine.container import Container
from governor._engine.errors import ApiError, BadRequest, NotFound
from governor._engine.fields import Json
from governor._engine.times import NS_PER_S, rfc3339
from governor._images import copier
from governor._images.copier import CopyOrder
from governor._store.all_ids import python_running
from governor._text.names import printable

routes = web.RouteTableDef()

_CHUNK_BYTES = 1 << 18
_STAT_HEADER = "X-Docker-Container-Path-Stat"
# Clients read a mode as Go's os.FileMode, which has these bits for a file's kind and for its special rights.
_GO_KINDS = {
    stat.S_IFDIR: 1 << 31,
    stat.S_IFLNK: 1 << 27,
    stat.S_IFBLK: 1 << 26,
    stat.S_IFIFO: 1 << 25,
    stat.S_IFSOCK: 1 << 24,
    stat.S_IFCHR: 1 << 26 | 1 << 21,
}
_GO_RIGHTS = {stat.S_ISUID: 1 << 23, stat.S_ISGID: 1 << 22, stat.S_ISVTX: 1 << 20}


class _Copy:
    """One run of the copier."""

    def __init__(self, container: Container, order: CopyOrder, process: asyncio.subprocess.Process) -> None:
        assert process.stdout
        self._container = container
        self._order = order
        self._process = process
        self._output = process.stdout

    async def answer(self) -> Json:
        """Return the copier's next line, or raise the error that it has."""
        line = await self._output.readline()
        if not line:
            raise ApiError(f"Governor's helper died as it copied {printable(self._order.path)}. Try it again.")
        answer: Json = json.loads(line)
        if "error" not in answer:
            return answer
        path = printable(self._order.path)
        if answer["errno"] == errno.ENOENT and answer["path"] == self._order.path:
            raise NotFound(f"Could not find the file {path} in container {self._container.name}")
        where = f", at {printable(answer['path'])}" if answer["path"] else ""
        kind = ApiError if answer["errno"] in (errno.ENOSPC, errno.EDQUOT, errno.EIO) else BadRequest
        raise kind(f"The copy failed for {path} in {self._container.name}: {printable(answer['error'])}{where}.")

    async def send_to(self, response: web.StreamResponse) -> None:
        while not self._output.at_eof():
            await response.write(await self._output.read(_CHUNK_BYTES))
        if await self._process.wait():
            raise ApiError(f"Not all of {printable(self._order.path)} could be read.")

    async def feed(self, request: web.Request) -> None:
        """The copier stops reading at the archive's end, or at an error. The rest of the body is then dropped."""
        stdin = self._process.stdin
        assert stdin
        async for chunk in request.content.iter_chunked(_CHUNK_BYTES):
            if not stdin.is_closing():
                with contextlib.suppress(ConnectionError):
                    stdin.write(chunk)
                    await stdin.drain()
        stdin.close()


@contextlib.asynccontextmanager
async def _copying(container: Container, order: CopyOrder) -> AsyncIterator[_Copy]:
    is_writing = order.action == "unpack"
    async with container.files(writes=is_writing) as sandbox:
        with contextlib.closing(await drive_async(hold_namespaces(lease_of(sandbox)))) as held:
            process = await asyncio.create_subprocess_exec(
                *python_running(copier.__name__),
                json.dumps(order._replace(namespaces=held.fds)),
                stdin=PIPE if is_writing else DEVNULL,
                stdout=PIPE,
                stderr=DEVNULL,
                pass_fds=tuple(held.fds.values()),
                env={},
                start_new_session=True,
                limit=_CHUNK_BYTES,
            )
            try:
                yield _Copy(container, order, process)
            except BaseException:
                with contextlib.suppress(ProcessLookupError):
                    process.kill()
                raise
            finally:
                await process.communicate()


def _path_of(request: web.Request) -> str:
    path = request.query.get("path", "")
    if not path or "\0" in path:
        raise BadRequest("path must be a path in the container, with no NUL.")
    return os.path.join("/", path)


def _stat_header(path: str, found: Json) -> dict[str, str]:
    mode = found["mode"]
    special_rights = sum(bit for right, bit in _GO_RIGHTS.items() if mode & right)
    shown = {
        "name": os.path.basename(path.rstrip("/")) or "/",
        "size": found["size"],
        "mode": mode & 0o777 | _GO_KINDS.get(stat.S_IFMT(mode), 0) | special_rights,
        "mtime": rfc3339(int(found["mtime"] * NS_PER_S)),
        "linkTarget": found["target"],
    }
    return {_STAT_HEADER: base64.b64encode(json.dumps(shown).encode()).decode()}


@routes.head("/containers/{name}/archive")
async def describe(request: web.Request) -> web.Response:
    path = _path_of(request)
    async with _copying(container_of(request), CopyOrder("describe", path)) as copy:
        return web.Response(headers=_stat_header(path, await copy.answer()))


@routes.get("/containers/{name}/archive")
async def get_archive(request: web.Request) -> web.StreamResponse:
    path = _path_of(request)
    async with _copying(container_of(request), CopyOrder("pack", path)) as copy:
        headers = _stat_header(path, await copy.answer())
        response = web.StreamResponse(headers=headers | {"Content-Type": "application/x-tar"})
        await response.prepare(request)
        await copy.send_to(response)
    return response


@routes.put("/containers/{name}/archive")
async def put_archive(request: web.Request) -> web.Response:
    container = container_of(request)
    order = CopyOrder(
        "unpack",
        _path_of(request),
        owner=container.user if flag(request, "copyUIDGID") else None,
        may_change_kinds=not flag(request, "noOverwriteDirNonDir"),
    )
    async with _copying(container, order) as copy:
        await copy.feed(request)
        await copy.answer()
    container.announce("extract-to-dir")
    return web.Response()


@routes.get("/containers/{name}/export")
async def export(request: web.Request) -> web.StreamResponse:
    container = container_of(request)
    async with _copying(container, CopyOrder("export", "/")) as copy:
        await copy.answer()
        response = await begin_stream(request, "application/x-tar")
        await copy.send_to(response)
    container.announce("export")
    return response
