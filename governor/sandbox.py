"""A lasting sandbox: many commands in one place, each with its own verdict."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any, Self

from governor._client.arguments import Command, Env, Path, User
from governor._client.events import OnEvent
from governor._client.handle import guarded
from governor._client.interrupts import Deferred
from governor._client.output import OnOutput
from governor._client.sandbox_core import RunSteps, SandboxCore, review_of
from governor._client.secrets import handed_on
from governor._client.steps import drive
from governor._client.streams import PIPE, Stream
from governor._named_pool import pool_request
from governor.policy import SANDBOX_WORKSPACE, SandboxPolicy
from governor.pool import Pool
from governor.process import SandboxedProcess
from governor.result import Change, SandboxResult, Usage
from governor.shell import Shell
from governor.snapshot import Snapshot, draft_in, snapshot_at, stored_snapshot


class Sandbox(SandboxCore):
    """One set of ceilings, files and network, which opens at once. Any number of threads may use it.

    It ends on `close()`, on leaving its `with` block, when the process that made it dies, or `idle_seconds` after it
    was last used. From then on, its methods raise SandboxGone.
    """

    def __init__(
        self,
        policy: SandboxPolicy = SANDBOX_WORKSPACE,
        *,
        env: Env | None = None,
        cwd: Path | None = None,
        extra_env: Env | None = None,
        agent: str | None = None,
        pool: Pool | str | None = None,
        backend: str | None = None,
        on_event: OnEvent | None = None,
        idle_seconds: float | str | None = None,
        snapshot: Snapshot | str | None = None,
        keep_changes: bool = True,
    ) -> None:
        self._prepare(
            policy,
            None if snapshot is None else stored_snapshot(snapshot),
            keep_changes,
            env=env,
            cwd=cwd,
            extra_env=extra_env,
            agent=agent,
            pool=pool_request(pool),
            backend=backend,
            on_event=on_event,
            idle_seconds=idle_seconds,
        )
        try:
            drive(self._opening())
        except BaseException:  # Ctrl-C can come when it has just opened, and nobody would have it to close.
            self._lease.drop()
            raise

    @classmethod
    def attach(cls, id: str) -> Self:
        """The same sandbox, from any process of the same user. Leaving this one's block only lets go of it."""
        box = cls.__new__(cls)
        drive(box._attaching(id))
        return box

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        try:
            drive(self._leaving())
        except BaseException:  # Ctrl-C can come before those steps have begun.
            self._lease.drop()
            raise

    def run(
        self,
        command: Command,
        *,
        stdin: bytes | str | None = None,
        cwd: Path | None = None,
        extra_env: Env | None = None,
        timeout: float | str | None = None,
        on_output: OnOutput | None = None,
        stdout: Stream = PIPE,
        stderr: Stream = PIPE,
        user: User = None,
        **limits: float | str | None,
    ) -> SandboxResult:
        """Run an argv, or a string with bash, and say why it ended. What it leaves in the background goes on."""
        return self._run(
            partial(
                self._running, command, stdin, cwd, extra_env, timeout, on_output, stdout, stderr, limits, user=user
            )
        )

    def shell(self, *, user: User = None) -> Shell:
        """A new shell, which starts in `workdir` with the sandbox's variables."""
        return Shell(self, self._run, user)

    def _run(self, steps_for: RunSteps) -> SandboxResult:
        with Deferred():
            return drive(steps_for(self._on_event and guarded(self._on_event)))

    def start(
        self,
        command: Command,
        *,
        stdin: Stream = None,
        cwd: Path | None = None,
        extra_env: Env | None = None,
        stdout: Stream = PIPE,
        stderr: Stream = PIPE,
        pty: bool = False,
        user: User = None,
        **limits: float | str | None,
    ) -> SandboxedProcess:
        """Start a command, and give its handle. It has no wall or CPU budget unless `limits` gives it one."""
        process = SandboxedProcess.__new__(SandboxedProcess)
        session = self._session_to_start(command, stdin, cwd, extra_env, stdout, stderr, pty, limits, user)
        process._start(session, self._on_event)
        return process

    def read(self, path: Path, *, max_bytes: int | str | None = 100 << 20, user: User = None) -> bytes:
        """A regular file's content, with a command's view and rights."""
        return drive(self._reading(path, max_bytes, user))

    def write(self, path: Path, data: bytes | str, *, user: User = None) -> None:
        """Make or replace a regular file, and the folders above it, with a command's view and rights."""
        drive(self._writing(path, data, user))

    def publish(self, port: int, *, host_port: int | None = None) -> int:
        """A port of the host's 127.0.0.1 that leads to this one inside, until the sandbox ends."""
        return drive(self._publishing(port, host_port))

    def set_secret(self, name: str, value: str) -> None:
        """Replace the value of one of the policy's `secrets`, for every request from now on."""
        drive(self._setting_secret(name, value))

    def changes(self) -> list[Change]:
        """How its `bind_cow` folders differ from their base, or from what has been applied of them."""
        return drive(review_of(self).changes())

    def diff(self, bind: Path | None = None, *, ignored: bool = False) -> bytes:
        """Those changes as a patch for `git apply`. With several folders in `bind_cow`, name one."""
        return drive(review_of(self).diff(bind, ignored))

    def apply(self, paths: Iterable[Path] | None = None, *, force: bool = False, ignored: bool = False) -> list[Change]:
        """Merge the changes, or those at or below `paths`, into the host's files. A conflict writes none of them."""
        return drive(review_of(self).apply(paths, force, ignored))

    def branch(self, name: str | None = None) -> str:
        """Make the work a new branch of the host's repository, and give its name. Nothing else there changes."""
        return drive(review_of(self).branch(name))

    def discard(self) -> None:
        """Drop the changes to `bind_cow`, and end every process. The sandbox goes on, as if it had just opened."""
        drive(self._discarding())

    def snapshot(self, name: str | None = None) -> Snapshot:
        """Keep its files as they are now. Its processes are paused meanwhile."""
        return snapshot_at(drive(self._snapshotting(name)))

    def restore(self, snapshot: Snapshot | str) -> None:
        """Put its files back as they were then, and end every process."""
        drive(self._restoring(stored_snapshot(snapshot)))

    def fork(self, **arguments: Any) -> Self:
        """A new sandbox with a copy of the files. It takes `Sandbox`'s arguments, which default to this one's."""
        arguments = drive(self._fork_arguments(arguments))
        arguments["pool"] = pool_request(arguments.get("pool"), parent=self.id)
        with draft_in(drive(self._asking("draft", "fork"))) as draft, handed_on(self._lease.secrets):
            return type(self)(snapshot=draft, **arguments)

    def usage(self) -> Usage:
        """The figures so far, over all of its commands and background processes."""
        return drive(self._measuring())

    def update(self, **fields: Any) -> None:
        """Change its ceilings, `allow_hosts` or `host_ports` now, or the budgets of the commands that start later."""
        drive(self._updating(fields))

    def pause(self) -> None:
        """Freeze every process. The commands' clocks stand still, and new commands wait."""
        drive(self._asking("pause"))

    def resume(self) -> None:
        drive(self._asking("resume"))

    def close(self) -> None:
        """End every process, after the grace, and remove the private folders. It may be called again."""
        drive(self._closing())
