"""Jobs on this host, in a pool."""

from __future__ import annotations

import asyncio
import atexit
import logging
import math
import queue
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from governor._policy.limits import reservation
from governor._policy.quantities import format_size
from governor.batch import capacity
from governor.batch.attempts import Settings, check_paths, run_job
from governor.batch.job import Job
from governor.batch.job_folder import remove_abandoned
from governor.batch.record import Record
from governor.errors import SandboxPolicyError
from governor.policy import SandboxPolicy
from governor.pool import Pool

_SHARE = 0.8  # Jobs get this share of the memory and tasks. The rest is for the driver, the keepers and the system.
_HELPER_TASKS = 3
_FDS_PER_JOB, _FDS_BESIDES = 7, 64

_log = logging.getLogger("governor")


@contextmanager
def on_this_host(settings: Settings, parallel: int | None, pool: Pool | None) -> Iterator[ThisHost]:
    check_paths(settings.policy)
    host = capacity.measure()
    if parallel is None:
        parallel = (pool and pool.max_running) or max(1, int(host.cpu_cores))
    with ExitStack() as stack:
        if pool is None:
            pool = enter_default_pool(stack, host, settings.policy)
        else:
            stack.enter_context(pool)
        remove_abandoned()
        # This is repeated at the end, because a dead driver's jobs may still have been writing the first time.
        stack.callback(remove_abandoned)
        runner = ThisHost(settings, _within_open_files(parallel), pool)
        stack.callback(atexit.unregister, runner.stop)
        stack.callback(runner.stop)
        atexit.register(runner.stop)  # This stops the jobs of a program that exits without reading all the results.
        yield runner


class ThisHost:
    """The jobs have an event loop on a thread of its own, so a caller that is slow over a result holds up no job."""

    def __init__(self, settings: Settings, parallel: int, pool: Pool) -> None:
        self._settings = settings
        self._parallel = parallel
        self._pool = pool
        self._finished: queue.SimpleQueue[Record | Exception] = queue.SimpleQueue()
        self._tasks: set[asyncio.Task[None]] = set()  # The event loop holds only weak references to its tasks.
        self._loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        self._thread = threading.Thread(target=self._serve, name="governor-batch", daemon=True)
        self._thread.start()

    def width(self) -> int:
        return self._parallel

    def start(self, job: Job) -> None:
        self._loop.call_soon_threadsafe(self._begin, job)

    def take(self, timeout_s: float) -> Record | None:
        try:
            answer = self._finished.get(timeout=timeout_s)
        except queue.Empty:
            return None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def stop(self) -> None:
        """Kill the jobs that are running, and wait until they and their folders are gone."""
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._stopping.set)
            self._thread.join()

    def _begin(self, job: Job) -> None:
        task = self._loop.create_task(self._run(job))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _run(self, job: Job) -> None:
        try:
            self._finished.put(await run_job(job, self._settings, self._pool))
        except Exception as error:
            self._finished.put(error)

    def _serve(self) -> None:
        # As it closes, the runner cancels every task and waits for it.
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._stopping.wait())


def enter_default_pool(stack: ExitStack, host: capacity.Capacity, policy: SandboxPolicy) -> Pool:
    memory_bytes = int(host.memory_bytes * _SHARE) >> 20 << 20
    nproc = None if host.tasks is None else min(int(host.tasks * _SHARE), 1 << 20)
    overcommit = 1.0
    # If one job's reservation is larger than the pool, as in a small container, the pool overcommits rather than
    # refuse. Many jobs use little of what their profile allows.
    if (reserved_bytes := reservation(vars(policy))) > memory_bytes:
        overcommit = reserved_bytes / memory_bytes
        _warn_of_squeeze(f"{format_size(reserved_bytes)} of memory", format_size(memory_bytes))
    if policy.nproc is not None and nproc is not None and policy.nproc + _HELPER_TASKS > nproc:
        overcommit = max(overcommit, (policy.nproc + _HELPER_TASKS) / nproc)
        _warn_of_squeeze(f"{policy.nproc} tasks", str(nproc))
    overcommit = math.ceil(overcommit * 100) / 100

    def enter(name: str) -> Pool:
        return stack.enter_context(Pool(name, memory_bytes=memory_bytes, nproc=nproc, overcommit=overcommit))

    try:
        return enter("batch")  # Batches share this name, so that those that run side by side stay under one ceiling.
    except SandboxPolicyError:
        # The name is in use with other limits, by the user or by a batch in a container of another size.
        return enter(f"batch-{memory_bytes >> 20}M-{nproc}")


def _warn_of_squeeze(wanted: str, room: str) -> None:
    _log.warning(
        "A job may use %s, but there is room for only %s here, so such jobs run one at a time. "
        "Lower the limit to run more at once.",
        wanted,
        room,
    )


def _within_open_files(parallel: int) -> int:
    """Raise the soft limit on descriptors as far as the jobs need, and run fewer at once if the hard one forbids it."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        needed = _FDS_BESIDES + _FDS_PER_JOB * parallel
        if soft != resource.RLIM_INFINITY and soft < needed:
            allowed = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
            try:
                resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
            except (ValueError, OSError):  # macOS has a lower cap than it reports.
                allowed = soft
            if (fitting := max(1, (allowed - _FDS_BESIDES) // _FDS_PER_JOB)) < parallel:
                _log.warning("Running %d jobs at once, not %d: raise `ulimit -n` to %d.", fitting, parallel, needed)
                return fitting
    return parallel
