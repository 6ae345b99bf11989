"""One container's life. It holds a sandbox while it runs, and a snapshot of its files while it is stopped.

    created --start--> running <--pause, unpause--> paused
                        |   ^
      its program ends  v   |  start, or its restart policy
                  exited, restarting --remove--> removing

Every change of state is made under the container's lock. Nothing that waits for the program to end holds that lock.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from governor._client.sandbox_core import furnish, wait_for_turn
from governor._engine import fittings, ports, restarts
from governor._engine.config import signal_number
from governor._engine.console import Console
from governor._engine.errors import ApiError, Conflict, NotFound
from governor._engine.fields import Json, field
from governor._engine.health import Health, has_health_check
from governor._engine.logs import Log
from governor._engine.program import CannotRun, Program, checked_size, exit_code_of
from governor._engine.record import Record, State, snapshot_prefix
from governor._engine.settings import Translation
from governor._engine.sweeping import remove_snapshots
from governor._engine.verdicts import Verdicts, is_lack_of_the_hosts
from governor._policy.limits import CGROUP_LIMITS
from governor.errors import EXPECTED, SandboxGone, SandboxNotAvailable, SandboxPolicyError
from governor.result import Outcome, SandboxResult
from governor.sandbox_async import AsyncSandbox
from governor.snapshot import Snapshot

if TYPE_CHECKING:
    from governor._engine.engine import Engine

_USUAL_STOP_WAIT_S = 10
_LAST_COPIES_WAIT_S = 30


class Container:
    def __init__(self, engine: Engine, record: Record) -> None:
        self.engine = engine
        self.record = record
        self.log = Log(engine.folder.of_container(record.id))
        self.console = Console(self)
        self.sandbox: AsyncSandbox | None = None
        self.program: Program | None = None
        self.result: SandboxResult | None = None  # This is how its program last ended.
        self.health: Health | None = None
        self.ports: Json = {}
        self.removed = asyncio.Event()
        self._lock = asyncio.Lock()
        self._while_running = contextlib.AsyncExitStack()  # This undoes all that a start has set up.
        self._exit: asyncio.Future[int] = asyncio.Future()  # Each exit gets a new one.
        self._verdicts = Verdicts(self)
        self._copies: set[asyncio.Future[None]] = set()  # Each is done when its user of `files` is.
        self._translation: Translation | None = None
        self._is_stopped_on_purpose = False
        self._is_to_be_removed = False
        # If the last engine died as this container stopped, its keeper may still be making a snapshot.
        self._may_have_stray_snapshots = bool(record.error)
        self._restarts_under_way = 0
        self._restart_delay_s = 0.0

    @property
    def id(self) -> str:
        return self.record.id

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def image_id(self) -> str:
        return self.record.image_id

    @property
    def state(self) -> State:
        return self.record.state

    @property
    def labels(self) -> dict[str, str]:
        labels: dict[str, str] = self.record.config["Labels"]
        return labels

    @property
    def user(self) -> str | None:
        return self.record.config["User"] or None

    @property
    def is_live(self) -> bool:
        return self.state in (State.RUNNING, State.PAUSED)

    @property
    def has_terminal(self) -> bool:
        return bool(self.record.config["Tty"])

    def save(self) -> None:
        self.engine.folder.save(self.record)

    def stored_bytes(self) -> int:
        """How much its files had grown beyond its image's when it last stopped."""
        with contextlib.suppress(SandboxPolicyError, NotFound):  # It has no snapshot, or its image has gone.
            snapshot = Snapshot.get(self.record.snapshot_id or "")
            return max(0, snapshot.size_bytes - self.engine.images.get(self.image_id).size_bytes)
        return 0

    def announce(self, action: str, **attributes: str) -> None:
        known_as = {"name": self.name, "image": self.record.config["Image"]}
        self.engine.events.add("container", action, self.id, self.labels | known_as | attributes)

    def live_sandbox(self) -> AsyncSandbox:
        if not self.is_live or self.sandbox is None:
            why = f": {self.record.error}" if self.record.error else ""
            raise Conflict(f"container {self.id} is not running{why}")
        return self.sandbox

    def check_takes_commands(self) -> None:
        self.live_sandbox()
        if self.state is State.PAUSED:
            raise Conflict(f"Container {self.name} is paused, unpause the container before exec")

    # Starting.

    async def start(self) -> bool:
        """Return False if it runs already."""
        async with self._lock:
            self._check_there()
            if self.state is State.PAUSED:
                raise Conflict("cannot start a paused container, try unpause instead")
            if self.is_live:
                return False
            self._is_stopped_on_purpose = False
            self.record.restart_count = 0
            await self._launch()
            return True

    async def start_program(self, argv: list[str], **options: Any) -> Program:
        assert self._translation
        try:
            return await Program.start(self.live_sandbox(), argv, policy=self._translation.policy, **options)
        except (SandboxNotAvailable, OSError) as error:
            if is_lack_of_the_hosts(error):
                self._spoil("not_started", f"A command could not be started: {error}")
            raise

    async def _launch(self) -> None:
        record = self.record
        record.error = ""
        record.was_oom_killed = False
        try:
            async with contextlib.AsyncExitStack() as undo:
                sandbox = await self._open_sandbox(undo, is_to_run=True)
                await fittings.join_networks(self, sandbox, undo)
                bindings = ports.bindings_in(record.config, record.host_config)
                self.ports = await ports.publish(sandbox, bindings, undo)
                if self.engine.on_open:
                    await self.engine.on_open(self, sandbox)
                program = await self._start_main_program(sandbox, record.argv)
                self._while_running = undo.pop_all()
        except (ApiError, *EXPECTED) as error:
            await self._note_failed_start(error)
            raise
        self.sandbox = sandbox
        self.program = program
        self.result = None
        record.exit_code = 0
        record.started_ns = time.time_ns()
        self.engine.spawn(self._follow(program))
        if has_health_check(record.config):
            self.health = Health(self)
            self._while_running.callback(self.engine.spawn(self.health.watch(sandbox)).cancel)
        self.console.has_program.set()
        self._become(State.RUNNING, "start")

    async def _open_sandbox(self, undo: contextlib.AsyncExitStack, is_to_run: bool) -> AsyncSandbox:
        engine = self.engine
        record = self.record
        self._translation = engine.containers.translate(record.config, record.host_config)
        snapshot = Snapshot.get(record.snapshot_id) if record.snapshot_id else None
        image = engine.images.name_to_open(record.image_id, snapshot)
        until_open = undo.enter_context(contextlib.ExitStack())
        if is_to_run:
            policy, furnishing = await fittings.for_running(self, self._translation.policy, until_open)
        else:
            policy, furnishing = await fittings.for_files(self, self._translation.policy)
        sandbox = AsyncSandbox(
            # When a container's program has ended, its other processes are killed at once.
            policy.replace(image=image, grace_seconds=0),
            extra_env=self._variables(),
            agent=engine.agent_of(self),
            pool=engine.pool,
            backend=engine.backend,
            on_event=self._verdicts.note_event,
            snapshot=snapshot,
        )
        furnish(sandbox, furnishing)
        try:
            await engine.waiting_room.wait(self.id, wait_for_turn(sandbox))
        except TimeoutError:
            message = "The pool had no room for this container in time. Run fewer at once, or give the pool more."
            self._verdicts.note_spoiled("no_room", message)
            raise ApiError(message) from None
        with until_open:
            return await undo.enter_async_context(sandbox)

    def _variables(self) -> dict[str, str]:
        """The sandbox adds its image's variables itself, beneath those of the engine's policy."""
        return {"HOSTNAME": self.record.config["Hostname"]} | self.record.variables

    async def _start_main_program(self, sandbox: AsyncSandbox, argv: list[str]) -> Program:
        assert self._translation
        program = await Program.start(
            sandbox,
            argv,
            user=self.user or "",
            has_terminal=self.has_terminal,
            has_input=self.record.config["OpenStdin"],
            variables={},
            policy=self._translation.policy,
        )
        program.resize(checked_size(field(self.record.host_config, "ConsoleSize", list)))
        return program

    async def _note_failed_start(self, error: Exception) -> None:
        self.ports = {}
        if isinstance(error, (SandboxNotAvailable, OSError)):
            self._verdicts.note_spoiled("not_started", str(error))
        self.record.error = str(error)
        self.record.exit_code = error.exit_code if isinstance(error, CannotRun) else 128
        self._become(State.EXITED if self.record.started_ns else State.CREATED)
        self._tell_of_exit()
        if self.record.host_config.get("AutoRemove"):
            await self._discard(with_volumes=True)

    # Running.

    async def pause(self) -> None:
        async with self._lock:
            sandbox = self.live_sandbox()
            if self.state is State.PAUSED:
                raise Conflict(f"container {self.id} is already paused")
            await sandbox.pause()
            self._become(State.PAUSED, "pause")

    async def unpause(self) -> None:
        async with self._lock:
            if self.state is not State.PAUSED:
                raise Conflict(f"Container {self.id} is not paused")
            await self._thaw()

    async def _thaw(self) -> None:
        if self.state is State.PAUSED:
            with contextlib.suppress(SandboxGone):
                await self.live_sandbox().resume()
            self._become(State.RUNNING, "unpause")

    async def update(self, changes: Json) -> list[str]:
        """Change some of its HostConfig, and return the warnings."""
        async with self._lock:
            self._check_there()
            host_config = self.record.host_config | changes
            translation = self.engine.containers.translate(self.record.config, host_config)
            if self.sandbox and self._translation:
                old = vars(self._translation.policy)
                new = vars(translation.policy)
                names = [name for name in (*CGROUP_LIMITS, "memory_reserved_bytes") if new[name] != old[name]]
                if names:
                    await self.sandbox.update(**{name: new[name] for name in names})
                self._translation = translation
            self.record.host_config = host_config
            self._become(self.state, "update")
            return translation.warnings

    @contextlib.asynccontextmanager
    async def unchanging(self) -> AsyncIterator[None]:
        """It neither starts nor stops during this block."""
        async with self._lock:
            self._check_there()
            yield

    @contextlib.asynccontextmanager
    async def files(self, writes: bool = True) -> AsyncIterator[AsyncSandbox]:
        """Give a sandbox with the container's files. One that doesn't run gets a sandbox for this while."""
        async with self._lock:
            self._check_there()
            sandbox = self.sandbox
            if sandbox is None:
                async with contextlib.AsyncExitStack() as undo:
                    sandbox = await self._open_sandbox(undo, is_to_run=False)
                    yield sandbox
                    if writes:
                        await self._keep_files(sandbox)
                return
        copy: asyncio.Future[None] = asyncio.Future()
        self._copies.add(copy)
        try:
            yield sandbox
        finally:
            self._copies.remove(copy)
            copy.set_result(None)

    def note_result(self, result: SandboxResult) -> None:
        """Take in the verdict on any of its commands. One that the host has spoiled stops the container."""
        assert self._translation
        if result.retryable:
            self._spoil(result.outcome.value, result.message, result.run_id)
        else:
            self._verdicts.note_limits(result, self._translation.asked_for)

    def _spoil(self, outcome: str, message: str, run_id: str | None = None) -> None:
        self._verdicts.note_spoiled(outcome, message, run_id)
        self._is_stopped_on_purpose = True
        if self.program:
            self.program.process.kill()

    # Stopping.

    def next_exit(self) -> asyncio.Future[int]:
        """The exit code that it next ends with."""
        return asyncio.shield(self._exit)

    async def kill(self, number: int) -> None:
        """After SIGKILL, this returns only when the container has stopped."""
        self.live_sandbox()
        ended = await self._signal(number, is_to_stop=number in (signal.SIGKILL, self._stop_signal()))
        if ended and number == signal.SIGKILL:
            await ended

    async def stop(self, wait_s: int | None = None, number: int | None = None) -> bool:
        """Return False if it wasn't running. A negative `wait_s` waits for ever."""
        if wait_s is None:
            wait_s = self.record.config.get("StopTimeout", _USUAL_STOP_WAIT_S)
        ended = await self._signal(number or self._stop_signal(), is_to_stop=True)
        if ended is None:
            return False
        await asyncio.wait([ended], timeout=None if wait_s < 0 else min(wait_s, 10**9))
        if not ended.done():
            await self._signal(signal.SIGKILL, is_to_stop=True)
            await ended
        self.announce("stop")
        return True

    async def restart(self, wait_s: int | None, number: int | None) -> None:
        self._restarts_under_way += 1
        try:
            await self.stop(wait_s, number)
        finally:
            self._restarts_under_way -= 1
        await self.start()
        self.announce("restart")

    async def remove(self, force: bool, with_volumes: bool) -> None:
        if not force and (self.is_live or self.state is State.RESTARTING):
            raise Conflict(
                f'cannot remove container "/{self.name}": container is {self.state}: '
                "stop the container before removing or force remove"
            )
        self._is_to_be_removed = True
        ended = await self._signal(signal.SIGKILL, is_to_stop=True)
        if ended:
            await ended
        async with self._lock:
            if not self.removed.is_set():
                await self._discard(with_volumes)

    def _stop_signal(self) -> int:
        return signal_number(self.record.config["StopSignal"] or "SIGTERM")

    async def _signal(self, number: int, is_to_stop: bool) -> asyncio.Future[int] | None:
        """Return its next exit, or None if it doesn't run."""
        async with self._lock:
            if is_to_stop:
                self._is_stopped_on_purpose = True
                if self.state is State.RESTARTING:
                    self._become(State.EXITED)
                    self._tell_of_exit()
            if self.program is None:
                return None
            if number == signal.SIGKILL:
                self.program.process.kill()
            else:
                self.program.process.send_signal(number)
            self.announce("kill", signal=str(int(number)))
            if is_to_stop:
                await self._thaw()
            return self.next_exit()

    async def _follow(self, program: Program) -> None:
        result = await program.relay(self.console)
        self.note_result(result)
        if result.outcome is Outcome.CANCELLED and not self._is_stopped_on_purpose:  # An operator has ended it.
            self._spoil(result.outcome.value, result.message, result.run_id)
        self._verdicts.note_denials(result)
        async with self._lock:
            if await self._replace_idle_program(result):
                return
            await self._wind_up(result)
        if self.state is State.RESTARTING:
            await self._restart_after_a_while()

    async def _replace_idle_program(self, result: SandboxResult) -> bool:
        """`restarts.idle_program` says why. Return False if the container is to stop."""
        is_stray_signal = result.outcome is Outcome.SIGNALED and not self._is_stopped_on_purpose
        argv = restarts.idle_program(self.record)
        if not is_stray_signal or not argv or self.state is not State.RUNNING or self.console.clients:
            return False
        try:
            self.program = await self._start_main_program(self.live_sandbox(), argv)
        except (ApiError, *EXPECTED):
            return False
        self.engine.spawn(self._follow(self.program))
        return True

    async def _wind_up(self, result: SandboxResult) -> None:
        record = self.record
        self.program = None
        removes_itself = bool(record.host_config.get("AutoRemove")) and not self._restarts_under_way
        await self._close_sandbox(keeps_files=not (removes_itself or self._is_to_be_removed))
        self.result = result
        record.exit_code = exit_code_of(result)
        record.finished_ns = time.time_ns()
        if self.health:
            self.health.status = "unhealthy"
        is_to_restart = not self._is_stopped_on_purpose and not record.error and restarts.is_to_restart(record)
        self._become(State.RESTARTING if is_to_restart else State.EXITED)
        self.announce("die", exitCode=str(record.exit_code))
        self._tell_of_exit()
        if removes_itself:
            await self._discard(with_volumes=True)

    async def _close_sandbox(self, keeps_files: bool) -> None:
        assert self.sandbox
        try:
            async with self._while_running:
                if self._copies and not self._is_to_be_removed:
                    await asyncio.wait(self._copies, timeout=_LAST_COPIES_WAIT_S)
                with contextlib.suppress(SandboxGone):
                    await self._verdicts.note_holds(self.sandbox)
                if keeps_files:
                    await self._keep_files(self.sandbox)
        except EXPECTED as error:
            lost = f"What the container wrote since it started could not be kept: {error}"
            self._verdicts.note_spoiled("files_lost", lost)
        self.sandbox = None
        self.ports = {}

    async def take_snapshot(self, sandbox: AsyncSandbox) -> Snapshot:
        try:
            return await sandbox.snapshot(snapshot_prefix(self.id) + os.urandom(4).hex())
        except BaseException:  # Its keeper may have died between making the snapshot and saying so.
            self._may_have_stray_snapshots = True
            raise

    async def _keep_files(self, sandbox: AsyncSandbox) -> None:
        snapshot = await self.take_snapshot(sandbox)
        older_id = self.record.snapshot_id
        self.record.snapshot_id = snapshot.id
        self.save()
        await _remove_snapshot(older_id)

    def _tell_of_exit(self) -> None:
        self._exit.set_result(self.record.exit_code)
        self._exit = asyncio.Future()
        self.console.end_streams()

    async def _restart_after_a_while(self) -> None:
        self._restart_delay_s = restarts.next_delay_s(self.record, self._restart_delay_s)
        await asyncio.sleep(self._restart_delay_s)
        async with self._lock:
            if self.state is State.RESTARTING:
                self.record.restart_count += 1
                with contextlib.suppress(ApiError, *EXPECTED):  # Its State.Error has the reason.
                    await self._launch()

    async def _discard(self, with_volumes: bool) -> None:
        self._become(State.REMOVING)
        await _remove_snapshot(self.record.snapshot_id)
        if self._may_have_stray_snapshots:
            await asyncio.to_thread(remove_snapshots, [self.record], kept_ids=set())
        await fittings.release_volumes(self, removes_anonymous=with_volumes)
        self.engine.containers.forget(self)
        self._tell_of_exit()
        self.removed.set()
        self.announce("destroy")

    def _check_there(self) -> None:
        if self.removed.is_set():
            raise NotFound(f"No such container: {self.id}")
        if self._is_to_be_removed or self.engine.containers.is_closing:
            raise Conflict(f"container {self.id} is marked for removal, or its engine is closing")

    def _become(self, state: State, action: str | None = None) -> None:
        self.record.state = state
        if action:
            self.announce(action)
        # The engine goes by the record in memory. The stored one is for a later engine, so a full disk stops nothing.
        with contextlib.suppress(OSError):
            self.save()


async def _remove_snapshot(snapshot_id: str | None) -> None:
    if snapshot_id:
        with contextlib.suppress(SandboxPolicyError):  # The user has removed it already.
            await asyncio.to_thread(lambda: Snapshot.get(snapshot_id).remove())
