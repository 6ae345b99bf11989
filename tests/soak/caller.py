"""A user of the library: a few threads and an event loop that carry out jobs, and report what they saw."""

import asyncio
import contextlib
import faulthandler
import logging
import os
import select
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from subprocess import PIPE

from support.programs import GIB, MIB, misbehave

from governor import (
    AsyncSandboxedProcess,
    Pool,
    SandboxedProcess,
    SandboxNotAvailable,
    run_sandboxed,
    run_sandboxed_async,
)
from soak import processes

LANES = 3
INPUT = b"x" * 100 + b"\n" + bytes(100_000)  # more than a pipe holds, and never all read


class Caller(logging.Handler):
    """It reads Jobs from the conductor, and None at the end. It answers (number, report) or (None, fault)."""

    def __init__(self, connection, folder):
        super().__init__()
        self._connection = connection
        self._folder = folder
        self._loop = asyncio.new_event_loop()

    def serve(self):
        faulthandler.register(signal.SIGUSR1)
        logging.getLogger().addHandler(self)
        sys.unraisablehook = threading.excepthook = lambda event: self._send(None, f"unhandled: {event}")
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        before = _descriptors()
        with ThreadPoolExecutor(LANES) as lanes:
            while job := self._connection.recv():
                lanes.submit(self._carry_out, job)
        asyncio.run_coroutine_threadsafe(self._loop.shutdown_default_executor(), self._loop).result()
        assert run_sandboxed(misbehave(""), agent=f"last of {os.getpid()}").ok
        kept = [os.readlink(f"/proc/self/fd/{fd}") for fd in _descriptors() - before]
        if len(kept) > 2:  # a socket to the template, and one to an idle keeper
            self._send(None, f"a caller was left with descriptors: {kept}")
        if threading.active_count() > 2:
            self._send(None, f"a caller was left with threads: {threading.enumerate()}")

    def emit(self, record):
        if record.levelno >= logging.ERROR or "crashed" in record.getMessage():
            self._send(None, f"logged: {self.format(record)}")

    def _send(self, number, content):
        with self.lock:
            self._connection.send((number, content))

    def _carry_out(self, job):
        report = {"result": None, "error": None, "faults": []}
        read_fd, write_fd = os.pipe()  # every process of the run holds it, so its end shows cheaply that all are gone
        try:
            pool = job.pool and pool_named(job.pool)
            options = {"agent": job.agent, "pool": pool, "pass_fds": [write_fd]}
            with pool if job.holds_pool else contextlib.nullcontext():
                report["result"] = self._run(job, job.argv(), job.policy(self._folder), options)
        except (SandboxNotAvailable, FileNotFoundError) as error:
            report["error"] = error
        except BaseException:
            report["faults"].append(f"raised {traceback.format_exc()}")
        report["ended_at"] = time.monotonic()
        os.close(write_fd)
        if not select.select([read_fd], [], [], 0)[0] and (pids := processes.marked(job.agent)):
            report["faults"].append(f"returned while its processes {pids} lived")
        os.close(read_fd)
        self._send(job.number, report)

    def _run(self, job, argv, policy, options):
        if job.way == "call":
            return run_sandboxed(argv, policy, stdin=INPUT if job.name == "reader" else None, **options)
        if job.way == "handle":
            return _with_handle(job, SandboxedProcess(argv, policy, stdin=PIPE, on_event=repr, **options))
        if job.way == "async call":
            work = _call(
                job, run_sandboxed_async(argv, policy, stdin=INPUT if job.name == "reader" else None, **options)
            )
        else:
            work = _with_async_handle(job, AsyncSandboxedProcess(argv, policy, stdin=PIPE, on_event=repr, **options))
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()


def pool_named(name):
    return Pool(name, memory_bytes=2 * GIB, nproc=1024, max_running=2)


async def _call(job, call):
    """None for a call that was cancelled."""
    try:
        return await asyncio.wait_for(call, job.pause_s if job.name == "abandoned" else None)
    except TimeoutError:
        return None


def _with_handle(job, handle):
    with handle:
        if job.name in ("killed", "left"):
            time.sleep(job.pause_s)
        if job.name == "killed":
            handle.kill()
        if job.name == "steered":
            with contextlib.suppress(ProcessLookupError):  # a lost run has ended; a paused one would hang below
                handle.pause()
                handle.update(memory_bytes=32 * MIB, nproc=8)
                handle.usage()
                handle.resume()
        if job.name != "left":
            handle.communicate(INPUT)
    return _ended(handle)


async def _with_async_handle(job, handle):
    async with handle:
        if job.name in ("killed", "left"):
            await asyncio.sleep(job.pause_s)
        if job.name == "killed":
            handle.kill()
        if job.name == "steered":
            with contextlib.suppress(ProcessLookupError):
                await handle.pause()
                await handle.update(memory_bytes=32 * MIB, nproc=8)
                await handle.usage()
                await handle.resume()
        if job.name != "left":
            await handle.communicate(INPUT)
    return _ended(handle)


def _ended(handle):
    assert not (handle.cgroup and os.path.exists(handle.cgroup)), f"{handle.cgroup} outlived its handle"
    assert handle.poll(), "the block was left with no result"
    return handle.poll()


def _descriptors():
    return {fd for fd in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{fd}")}
