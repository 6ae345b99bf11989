"""The driver: jobs go in, a few at a time, and results come out as they finish."""

from __future__ import annotations

import os
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing
from typing import Any, Protocol

from governor._policy.limits import checked_number
from governor._state.named_files import destination_of
from governor._text.names import quoted
from governor.batch.attempts import Settings
from governor.batch.cluster import on_cluster
from governor.batch.ids import Ids
from governor.batch.job import Defaults, Job, job_from
from governor.batch.local import on_this_host
from governor.batch.record import Record
from governor.batch.resultsfile import ResultsFile, open_results
from governor.config import load_config
from governor.errors import SandboxPolicyError
from governor.policy import SandboxPolicy
from governor.pool import Pool

RETRIES = 2
# The driver wakes this often because a cluster may grow, and because Windows sees Ctrl-C only between waits.
_WAKE_EVERY_S = 1.0


class Runner(Protocol):
    """Where jobs run."""

    def width(self) -> int:
        """Return how many jobs may be in flight, which means started but not yet returned by `take`."""

    def start(self, job: Job) -> None: ...

    def take(self, timeout_s: float) -> Record | None:
        """Return a finished job's result, or None after the timeout. A fault that no job caused is raised."""


def run_batch(
    jobs: Iterable[Mapping[str, Any]],
    policy: SandboxPolicy | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    parallel: int | None = None,
    retries: int = RETRIES,
    pool: Pool | str | None = None,
    backend: str | None = None,
    ray: str | None = None,
    keep_changes: bool = False,
) -> Generator[dict[str, Any], None, None]:
    """Run the jobs as the generator is read, and give each one's result as it finishes. Closing it kills the rest.

    A list is checked at the call. Any other iterable is read only as there is room, and a bad job in it raises
    SandboxPolicyError after the results of those before it. With `out`, results are appended to that file too, and
    the jobs that have one there already are passed over. With no policy, jobs run under the workspace profile.
    """
    if isinstance(jobs, (str, bytes, os.PathLike, Mapping)) or not isinstance(jobs, Iterable):
        raise SandboxPolicyError(f"jobs must be a list of dicts, or another iterable of them, not {quoted(jobs)}.")
    if policy is None:
        policy = load_config().profile("workspace")
    if not isinstance(policy, SandboxPolicy):
        raise SandboxPolicyError(f"policy must be a SandboxPolicy, such as SANDBOX_STRICT, not {quoted(policy)}.")
    runner = choose_runner(
        policy, parallel=parallel, retries=retries, pool=pool, backend=backend, ray=ray, keep_changes=keep_changes
    )
    path = None if out is None else os.fspath(out)
    if isinstance(jobs, Collection):
        for _ in _checked(jobs, policy, path):
            pass

    def results() -> Generator[Record, None, None]:
        with closing(_checked(jobs, policy, path)) as checked:
            if path is None:
                yield from stream(checked, runner)
            else:
                with open_results(path, policy=policy) as file:
                    if isinstance(jobs, Collection):
                        file.refuse_edited(_checked(jobs, policy, path))
                    yield from stream_to(file, checked, runner)

    return results()


def choose_runner(
    policy: SandboxPolicy,
    *,
    parallel: int | None,
    retries: int,
    pool: Pool | str | None,
    backend: str | None,
    ray: str | None,
    keep_changes: bool = False,
) -> AbstractContextManager[Runner]:
    """Check the options. Nothing starts until the result is entered."""
    if parallel is not None:
        parallel = int(checked_number("The number of jobs at once", parallel, 1, 100_000, whole=True))
    retries = int(checked_number("The number of retries", retries, 0, 100, whole=True))
    # The backend is checked here, because otherwise a misspelt one would be stored as the result of every job.
    chosen = backend if backend is not None else os.environ.get("GOVERNOR_BACKEND") or "auto"
    if chosen not in ("auto", "systemd", "cgroup", "portable"):
        raise SandboxPolicyError(f"The backend must be auto, systemd, cgroup or portable, not {quoted(chosen)}.")
    settings = Settings(policy, retries, backend, bool(keep_changes))
    if ray is None:
        return on_this_host(settings, parallel, load_config().pool(pool) if isinstance(pool, str) else pool)
    if pool is not None:
        raise SandboxPolicyError("A pool is a ceiling on one host, and Ray fills each node itself. Leave the pool out.")
    if not isinstance(ray, str) or not ray.strip():
        raise SandboxPolicyError(f"Ray's address must be HOST:PORT, ray://HOST:PORT or auto, not {quoted(ray)}.")
    return on_cluster(ray, settings, parallel)


def stream_to(
    file: ResultsFile, jobs: Iterable[Job], unopened_runner: AbstractContextManager[Runner]
) -> Generator[Record, None, None]:
    """Run the jobs that the file has no result for, and store each result before giving it."""

    def new_jobs() -> Iterator[Job]:
        for job in jobs:
            if file.had(job.id):
                file.refuse_edited([job])
            else:
                yield job

    with closing(stream(new_jobs(), unopened_runner)) as records:
        for record in records:
            file.append(record)
            yield record


def stream(jobs: Iterator[Job], unopened_runner: AbstractContextManager[Runner]) -> Generator[Record, None, None]:
    job = next(jobs, None)
    if job is None:
        return  # A finished batch needs neither a pool nor a cluster.
    fault: Exception | None = None
    with unopened_runner as runner:
        runner.start(job)
        running, more = {job.id: job.checksum}, True
        while more or running:
            has_room = more and len(running) < runner.width()
            # Results are taken before the next job is read, because the iterator may block for a long time.
            if running and (record := runner.take(0 if has_room else _WAKE_EVERY_S)) is not None:
                yield record | {"job_checksum": running.pop(record["id"])}
            elif has_room:
                try:
                    job = next(jobs, None)
                except Exception as error:
                    # The error is raised later, once the jobs that have started have given their results.
                    job, fault = None, error
                more = job is not None
                if job is not None:
                    runner.start(job)
                    running[job.id] = job.checksum
    if fault is not None:
        raise fault


def _checked(jobs: Iterable[object], policy: SandboxPolicy, out: str | None) -> Generator[Job, None, None]:
    defaults = Defaults(policy)
    with closing(Ids()) as ids:
        for index, written in enumerate(jobs):
            try:
                job = job_from(written, defaults)
                if (first := ids.add(job.id, index)) is not None:
                    raise SandboxPolicyError(f"jobs[{first}] has the id {quoted(job.id)} too. Give each job its own.")
                if out is not None and job.policy.bind_rw != policy.bind_rw:
                    destination_of(out, job.policy)
            except SandboxPolicyError as error:
                raise SandboxPolicyError(f"jobs[{index}]: {error}") from None
            yield job
