"""Jobs on a Ray cluster: one task each. Ray places them, and one whose worker or node dies is sent again."""

from __future__ import annotations

import asyncio
import functools
import logging
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from governor._client.secrets import handed_on, values_for
from governor._policy.limits import reservation
from governor._policy.quantities import format_size
from governor._policy.secrets import Values
from governor._text.names import printable, quoted
from governor.batch import capacity, record
from governor.batch.attempts import Settings, run_job
from governor.batch.job import Job
from governor.batch.job_folder import remove_abandoned
from governor.batch.local import enter_default_pool
from governor.errors import EXPECTED, SandboxNotAvailable, pack, unpack
from governor.pool import Pool

_FAILOVERS = 3
_LOOK_EVERY_S = 5.0
_WAKE_EVERY_S = 0.5
_CONNECT_WAIT_S = _CANCEL_WAIT_S = 10.0
_LEAST_WIDTH = 16


@contextmanager
def on_cluster(address: str, settings: Settings, parallel: int | None) -> Iterator[Cluster]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise SandboxNotAvailable("Ray is not installed. In a clone of Governor, run: pip install '.[ray]'") from None
    with ExitStack() as stack:
        # If the program is already connected to Ray, its connection is used as it is and left open.
        if not ray.is_initialized():
            _join(ray, address)
            stack.callback(ray.shutdown)
        stack.callback(remove_abandoned)  # This host may be a node as well.
        cluster = Cluster(ray, settings, parallel)
        stack.callback(cluster.stop)
        yield cluster


def _join(ray: Any, address: str) -> None:
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        # At an address where nothing listens, Ray itself would keep trying for minutes.
        host, _, port = address.rpartition(":")
        if "/" not in host and host and port.isdigit():
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_WAIT_S).close()
        ray.init(address=address, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError, ImportError, ray.exceptions.RayError) as error:
        fix = "\nGive the address that `ray start --head` printed." if isinstance(error, OSError) else ""
        raise SandboxNotAvailable(f"Can't join a Ray cluster at {printable(address)}: {error}{fix}") from None
    finally:
        if on_sigterm is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)  # ray.init replaces the handler with its own.


class Cluster:
    def __init__(self, ray: Any, settings: Settings, parallel: int | None) -> None:
        self._ray = ray
        self._settings = settings
        self._parallel = parallel
        # Ray's own retries can't be counted, and after a kill by its memory monitor they have no end.
        self._task = ray.remote(max_retries=0)(_on_node)
        self._running: dict[Any, tuple[Job, int]] = {}  # Each job comes with the number of its attempts that died.
        self._nodes: list[dict[str, float]] = []
        self._next_look = 0.0
        self._warned = False

    def width(self) -> int:
        """Return twice what the cluster can run, so that no node idles between jobs and an autoscaler sees demand."""
        cores = sum(node.get("CPU", 0) for node in self._live_nodes())
        return self._parallel or max(_LEAST_WIDTH, int(2 * cores / min(self._settings.policy.cpu_cores or 1, 1)))

    def start(self, job: Job, deaths: int = 0) -> None:
        cores = job.policy.cpu_cores or 1
        # Ray accepts a fraction of a CPU only below 1, and only to four decimal places.
        cores = math.ceil(cores) if cores > 1 else round(cores, 4)
        self._warn_unless_it_fits(job, cores)
        task = self._task.options(num_cpus=cores, memory=reservation(vars(job.policy)) or None)
        self._running[task.remote(job, self._settings, values_for(job.policy))] = job, deaths

    def take(self, timeout_s: float) -> record.Record | None:
        ready, _ = self._ray.wait(list(self._running), timeout=timeout_s)
        if not ready:
            return None
        job, deaths = self._running.pop(ready[0])
        errors = self._ray.exceptions
        try:
            answer: record.Record | tuple[str, tuple[Any, ...]] = self._ray.get(ready[0])
        except (
            errors.WorkerCrashedError,
            errors.OutOfMemoryError,
            errors.NodeDiedError,
            errors.LocalRayletDiedError,
            errors.ObjectLostError,
        ) as error:
            if deaths < _FAILOVERS:
                self.start(job, deaths + 1)
                return None
            # When so many workers die in a row, the job is the likely cause, and it must not hold up the rest.
            message = f"Ray's worker died under this job each time ({type(error).__name__})."
            return record.of_error(job.id, deaths + 1, None, message)
        except errors.RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise SandboxNotAvailable(
                f"Ray could not run job {quoted(job.id)}: {cause}\n"
                "Check that the cluster is up, and that every node has the same Governor as this host."
            ) from error
        if isinstance(answer, tuple):
            node, packed = answer
            raise SandboxNotAvailable(f"On the node {node}: {unpack(packed)}")
        return answer | {"attempts": deaths + answer["attempts"]}

    def stop(self) -> None:
        """Cancel the tasks before disconnecting.

        Ray kills the workers of a driver that has left, and they then can't remove their jobs' folders.
        """
        if self._running and self._ray.is_initialized():
            # The newest tasks, which are still waiting, go first. Otherwise they would start in the freed places.
            for task in reversed(self._running):
                self._ray.cancel(task)
            self._ray.wait(
                list(self._running), num_returns=len(self._running), timeout=_CANCEL_WAIT_S, fetch_local=False
            )

    def _live_nodes(self) -> list[dict[str, float]]:
        if time.monotonic() >= self._next_look:
            self._nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
            self._next_look = time.monotonic() + _LOOK_EVERY_S
        return self._nodes

    def _warn_unless_it_fits(self, job: Job, cores: float) -> None:
        memory_bytes = reservation(vars(job.policy))
        fits = (node.get("CPU", 0) >= cores and node.get("memory", 0) >= memory_bytes for node in self._live_nodes())
        if not self._warned and not any(fits):
            self._warned = True
            logging.getLogger("governor").warning(
                "Job %s asks Ray for %g CPUs and %s of memory, and no node has that. It waits until one joins. "
                "If none will, stop the batch, lower the limits and start it again.",
                quoted(job.id),
                cores,
                format_size(memory_bytes),
            )


def _on_node(job: Job, settings: Settings, secrets: Values) -> record.Record | tuple[str, tuple[Any, ...]]:
    """Run a job on a Ray node, and return its result, or the node's name and what is wrong with the node.

    The error is returned because Ray would deliver a raised one as a traceback.
    """
    # Ray cancels a task with SIGINT, which a node that was started with `&` from a script ignores.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        _tidy_node()
        with ExitStack() as stack:
            stack.enter_context(handed_on(secrets))
            # Ray counts only the reservations, so the jobs of a node borrow the rest from one pool.
            may_borrow = reservation(vars(job.policy)) < (job.policy.memory_bytes or 0)
            pool = enter_default_pool(stack, capacity.measure(), job.policy) if may_borrow else None
            return asyncio.run(_run_wakefully(job, settings, pool))
    except EXPECTED as error:
        return socket.gethostname(), pack(error)


async def _run_wakefully(job: Job, settings: Settings, pool: Pool | None) -> record.Record:
    """Run the job, and wake regularly. Ray cancels with a simulated SIGINT, which a sleeping loop would not notice."""
    task = asyncio.create_task(run_job(job, settings, pool))
    while not task.done():
        await asyncio.wait([task], timeout=_WAKE_EVERY_S)
    return task.result()


@functools.cache
def _tidy_node() -> None:
    remove_abandoned()
