"""What a container uses: `docker stats` and `docker top`. A figure that the host can't give is left out."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time

import psutil
from aiohttp import web

from governor._client.sandbox_core import lease_of
from governor._client.steps import drive_async
from governor._engine.calls import begin_stream, container_of, flag, send_json
from governor._engine.container import Container
from governor._engine.errors import Conflict
from governor._engine.fields import Json
from governor._engine.times import NS_PER_S, rfc3339
from governor._linux import files, procfs
from governor._protocol.messages import Control
from governor.errors import SandboxGone

routes = web.RouteTableDef()

_SAMPLE_INTERVAL_S = 1
_TRAFFIC_KINDS = ("bytes", "packets", "errors", "dropped")
_TITLES = ["UID", "PID", "PPID", "C", "STIME", "TTY", "TIME", "CMD"]


@routes.get("/containers/{name}/stats")
async def stats(request: web.Request) -> web.StreamResponse:
    container = container_of(request)
    is_stream = flag(request, "stream", default=True)
    sample = await _sample(container, before=_empty_sample(container))
    if not is_stream:
        if container.is_live and not flag(request, "one-shot"):  # A rate needs two samples.
            await asyncio.sleep(_SAMPLE_INTERVAL_S)
            sample = await _sample(container, before=sample)
        return web.json_response(sample)
    response = await begin_stream(request)
    while not container.removed.is_set():
        await send_json(response, sample)
        await asyncio.sleep(_SAMPLE_INTERVAL_S)
        sample = await _sample(container, before=sample)
    return response


def _empty_sample(container: Container) -> Json:
    groups: Json = {name: {} for name in ("memory_stats", "pids_stats", "blkio_stats")}
    return groups | {"id": container.id, "name": f"/{container.name}", "read": rfc3339(0), "cpu_stats": {}}


async def _sample(container: Container, before: Json) -> Json:
    sample = _empty_sample(container) | {"preread": before["read"], "precpu_stats": before["cpu_stats"]}
    try:
        sandbox = container.live_sandbox()
        status = await drive_async(lease_of(sandbox).ask(Control("status", sandbox.id, None)))
    except (Conflict, SandboxGone):
        return sample
    usage = status["usage"]
    limits = status["limits"]
    cpus = os.cpu_count() or 1
    sample["read"] = rfc3339(time.time_ns())
    sample["pids_stats"] = _known(current=status["tasks"], limit=limits.get("nproc"))
    sample["memory_stats"] = _known(
        usage=status["memory_bytes"],
        max_usage=usage["memory_peak_bytes"],
        limit=limits.get("memory_bytes") or psutil.virtual_memory().total,
    )
    if usage["cpu_s"] is not None:
        sample["cpu_stats"] = {
            "cpu_usage": {"total_usage": int(usage["cpu_s"] * NS_PER_S)},
            "system_cpu_usage": time.monotonic_ns() * cpus,  # This counts idle time too, as Docker's does.
            "online_cpus": cpus,
        }
    if usage["write_bytes"] is not None:
        sample["blkio_stats"] = {"io_service_bytes_recursive": [{"op": "write", "value": usage["write_bytes"]}]}
    if container.program:
        sample["networks"] = _traffic(container.program.process.pid)
    return sample


def _traffic(pid: int) -> Json:
    """The counters of each network card that this process sees, apart from the loopback."""
    cards = {}
    for line in (files.read(f"/proc/{pid}/net/dev") or b"").decode(errors="replace").splitlines()[2:]:
        name, _, text = line.strip().partition(":")
        counts = list(map(int, text.split()))
        if name != "lo":
            received = {f"rx_{kind}": count for kind, count in zip(_TRAFFIC_KINDS, counts[:4], strict=True)}
            sent = {f"tx_{kind}": count for kind, count in zip(_TRAFFIC_KINDS, counts[8:12], strict=True)}
            cards[name] = received | sent
    return cards


def _known(**figures: int | None) -> Json:
    return {name: figure for name, figure in figures.items() if figure is not None}


@routes.get("/containers/{name}/top")
async def top(request: web.Request) -> web.Response:
    """The columns are always those of `ps -ef`, and the numbers are the host's."""
    container = container_of(request)
    container.live_sandbox()
    rows = await asyncio.to_thread(_processes_beside, container.program.process.pid) if container.program else []
    return web.json_response({"Titles": _TITLES, "Processes": rows})


def _processes_beside(main_pid: int) -> list[list[str]]:
    """Those in the main program's PID namespace, apart from Governor's own, which are init and its ancestors."""
    try:
        namespace = os.readlink(f"/proc/{main_pid}/ns/pid")
        ancestors = psutil.Process(main_pid).parents()
    except (FileNotFoundError, psutil.NoSuchProcess):
        return []

    def is_governors(process: psutil.Process) -> bool:
        return process in ancestors or procfs.pid_inside(process.pid) == 1

    rows = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):  # It has ended, or it is another user's.
            if os.readlink(f"/proc/{process.pid}/ns/pid") == namespace and not is_governors(process):
                rows.append(_row(process))
    return rows


def _row(process: psutil.Process) -> list[str]:
    times = process.cpu_times()
    cpu_s = times.user + times.system
    age_s = max(time.time() - process.create_time(), 1)
    return [
        process.username(),
        str(process.pid),
        str(process.ppid()),
        str(int(100 * cpu_s / age_s)),
        time.strftime("%H:%M", time.localtime(process.create_time())),
        (process.terminal() or "?").removeprefix("/dev/"),
        time.strftime("%H:%M:%S", time.gmtime(cpu_s)),
        " ".join(process.cmdline()) or f"[{process.name()}]",
    ]
