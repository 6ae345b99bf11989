"""Running one job to its result, with retries. It is the same on this host and on a Ray node.

A stored result is final. So a fault of the job's becomes its result, but a fault of the host's is raised: it stops the
batch, and the job runs again once the host has been put right.
"""

from __future__ import annotations

import asyncio
import errno
import os
import socket
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace

from governor._client.box_arguments import has_own_paths
from governor._client.secrets import Masker, values_for
from governor._client.steps import drive
from governor._text.names import printable
from governor._verdict.judge import may_have_failed_of_hold
from governor.batch import record
from governor.batch.job import Job
from governor.batch.job_folder import JobFolder, disk_is_full
from governor.errors import EXPECTED, SandboxNotAvailable, SandboxPolicyError
from governor.policy import SandboxPolicy, writable_binds
from governor.pool import Pool
from governor.result import SandboxResult
from governor.run_async import run_sandboxed_async

_SHORTAGES = ("ENOSPC", "EDQUOT", "EMFILE", "ENFILE", "ENOMEM", "EAGAIN")
_DEMANDS_ON_HOST = (
    *("use_bubblewrap", "use_landlock", "deny_network", "require_cgroup"),
    *("hide", "bind_at", "secrets", "allow_hosts", "host_ports", "hostname"),  # Landlock can give none of these six.
)
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 4.0


@dataclass(frozen=True)
class Settings:
    """What all the jobs of a batch share."""

    policy: SandboxPolicy
    retries: int
    backend: str | None
    keeps_changes: bool = False


class _CannotStart(Exception):
    """The job could not start, and the fault is the job's and not the host's."""


async def run_job(job: Job, settings: Settings, pool: Pool | None) -> record.Record:
    attempts, pause_s = 0, _FIRST_PAUSE_S
    while True:
        attempts += 1
        is_last = attempts > settings.retries
        try:
            result = await _attempt(job, settings, pool)
            was_held = may_have_failed_of_hold(result.outcome, result.exit_code, result.usage.held_s)
            if is_last or not (result.retryable or was_held):
                return record.of_run(job.id, attempts, socket.gethostname(), result, job.policy.output_bytes)
        except _CannotStart as error:
            return record.of_error(job.id, attempts, socket.gethostname(), str(error))
        except OSError as error:
            if is_last or not _is_shortage(error):
                raise
        await asyncio.sleep(pause_s)  # The pause gives the shortage that caused the failure time to pass.
        pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)


def check_paths(policy: SandboxPolicy) -> None:
    workdir = None if has_own_paths(policy) else policy.workdir
    for path in (*policy.bind_ro, *writable_binds(policy), workdir):
        if path is not None and not os.path.exists(path):
            raise SandboxPolicyError(
                f"The batch's policy names {printable(path)}, which does not exist on {socket.gethostname()}. "
                "Create it, or leave it out."
            )


async def _attempt(job: Job, settings: Settings, pool: Pool | None) -> SandboxResult:
    files = _masked_files(job)
    try:
        folder = JobFolder(files, _acting_owner(job.policy))
    except OSError as error:
        raise _folder_fault(error.errno or errno.EIO) from None
    try:
        result = await _run(_placed_in(folder, job), settings, pool)
        if not folder.remove_if_quick():
            # The folder may hold a million files, and the event loop must go on reading other jobs' pipes.
            await asyncio.to_thread(folder.remove)
    finally:
        folder.remove()
    # If the disk is still full now that this job's files are gone, the failure is the host's and not the job's.
    if not result.ok and disk_is_full():
        raise _folder_fault(errno.ENOSPC)
    return result


def _masked_files(job: Job) -> Mapping[str, bytes]:
    # This raises, outside the `try`, for a secret whose variable isn't set, because that is no fault of the job's.
    masker = Masker(values_for(job.policy))
    if not masker:
        return job.files
    try:
        return {
            name: bytes(drive(masker.data(memoryview(content), f"The file {printable(name)}")))
            for name, content in job.files.items()
        }
    except SandboxPolicyError as error:
        raise _CannotStart(f"Could not start: {error}") from None


def _acting_owner(policy: SandboxPolicy) -> tuple[int, int] | None:
    """Return the user and group that `as_owner` will run the job as, since they must be able to write its folder."""
    if sys.platform == "win32" or not policy.as_owner:
        return None
    from governor._isolation.owner import owner_of

    try:
        owner = owner_of(writable_binds(policy))
    except OSError:
        return None  # The run will say that the bind is missing.
    return None if owner == (0, 0) else owner


def _placed_in(folder: JobFolder, job: Job) -> Job:
    """The job with its folder as its cwd, unless it has one, and with a TMPDIR that no other job uses."""
    policy, env = job.policy, job.env
    if policy.image and not job.files:  # Such a job starts in the image's working folder, and has a /tmp of its own.
        return job
    own = [folder.path] if job.cwd is None else []
    is_isolated = policy.use_bubblewrap or policy.use_landlock
    # With tmp_bytes, temporary files must stay in the private /tmp, because that is where the limit applies.
    if "TMPDIR" not in env and not (is_isolated and policy.tmp_bytes is not None) and not policy.image:
        env = env | {"TMPDIR": folder.tmp_path}
        own.append(folder.tmp_path)
    if is_isolated:
        policy = policy.replace(bind_rw=(*policy.bind_rw, *own))
    return replace(job, policy=policy, env=env, cwd=job.cwd or folder.path)


async def _run(job: Job, settings: Settings, pool: Pool | None) -> SandboxResult:
    policy = job.policy
    try:
        return await run_sandboxed_async(
            job.argv,
            policy,
            stdin=job.stdin,
            cwd=job.cwd,
            extra_env=job.env,
            agent=job.agent,
            pool=pool,
            backend=settings.backend,
            keep_changes=settings.keeps_changes,
        )
    except EXPECTED as error:
        asks_more = any(getattr(policy, name) and not getattr(settings.policy, name) for name in _DEMANDS_ON_HOST)
        if _is_shortage(error) or (isinstance(error, SandboxNotAvailable) and not asks_more):
            raise
        check_paths(settings.policy)
        if isinstance(error, OSError) and error.strerror:
            raise _CannotStart(f"Could not start: {error.filename or job.argv[0]}: {error.strerror}.") from None
        raise _CannotStart(f"Could not start: {error}") from None


def _is_shortage(error: Exception) -> bool:
    return isinstance(error, OSError) and errno.errorcode.get(error.errno or 0) in _SHORTAGES


def _folder_fault(number: int) -> OSError:
    fix = " Make room there, or set TMPDIR to another folder." if number == errno.ENOSPC else ""
    return OSError(number, f"Jobs can't write in {tempfile.gettempdir()}: {os.strerror(number)}.{fix}")
