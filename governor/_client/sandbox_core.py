"""What the blocking and the asyncio sandbox have in common."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from governor._client import files
from governor._client.arguments import Command, CommandArguments, Env, Path, User
from governor._client.box_arguments import BoxArguments, check_policy
from governor._client.events import OnEvent
from governor._client.handle import check_callable
from governor._client.lease import Lease
from governor._client.member import MemberSession
from governor._client.output import OnOutput
from governor._client.pump import checked_input
from governor._client.request import BoxRequest
from governor._client.reviews import Review, require_cow
from governor._client.steps import Steps
from governor._client.stored_snapshot import StoredSnapshot
from governor._client.streams import DEVNULL, PIPE, Stream, Streams
from governor._client.updates import checked_update
from governor._policy.binds import ProfilePattern, holds
from governor._policy.hosts import checked_port
from governor._policy.limits import Limits, checked
from governor._policy.secrets import checked_value, with_value
from governor._protocol import messages
from governor._protocol.specs import Furnishing
from governor._text.names import printable, quoted
from governor.errors import SandboxNotAvailable, SandboxPolicyError
from governor.policy import SandboxPolicy, isolates
from governor.result import SandboxResult, Usage

_MOST_NAME_CHARACTERS = 200
_Twin = TypeVar("_Twin", bound="SandboxCore")

# The steps of one run, given where its events are to go.
RunSteps = Callable[[OnEvent | None], Steps[SandboxResult]]


class SandboxCore:
    _lease: Lease
    _on_event: OnEvent | None
    _request: BoxRequest | None  # This is None once the sandbox has been opened.
    _idle_seconds: float | None
    _options: dict[str, Any]  # These are the arguments that a fork inherits.

    def _prepare(
        self, policy: SandboxPolicy, snapshot: StoredSnapshot | None, keep_changes: bool, **options: Any
    ) -> None:
        check_policy(policy)
        self._options = options
        on_event = options["on_event"]
        agent = "sandbox" if options["agent"] is None else options["agent"]
        if snapshot:
            policy = snapshot.fitted(policy)
        given = (options["env"], options["cwd"], options["extra_env"], agent, options["backend"])
        arguments = BoxArguments(policy, *given, keep_changes, snapshot)
        if snapshot and not isolates(policy):
            raise SandboxPolicyError("A snapshot needs isolation. Start from SANDBOX_WORKSPACE.")
        if sys.platform != "linux":
            raise SandboxNotAvailable("A lasting sandbox needs Linux. Here, use run_sandboxed.")
        check_callable("on_event", on_event, "one event")
        try:
            self._idle_seconds = checked("wall_seconds", options["idle_seconds"])
        except SandboxPolicyError as error:
            raise SandboxPolicyError(f"idle_seconds takes a time, as wall_seconds does. {error}") from None
        self._request = BoxRequest(arguments, options["pool"])
        self._on_event = on_event
        self._lease = Lease()
        self._lease.secrets = arguments.hidden

    def _opening(self) -> Steps[None]:
        request = self._request
        self._request = None
        if request is None:
            raise SandboxPolicyError("A sandbox opens once. Make a new one, or attach to this one by its id.")
        return self._lease.open(request, self._idle_seconds)

    def _attaching(self, sandbox_id: str) -> Steps[None]:
        self._request = None
        self._on_event = None
        self._options = {}
        self._lease = Lease()
        return self._lease.attach(sandbox_id)

    @property
    def id(self) -> str:
        return self._opened.id

    @property
    def workdir(self) -> str:
        """Where commands start, as they see it."""
        return self._opened.workdir

    @property
    def unit(self) -> str | None:
        return self._opened.unit

    @property
    def cgroup(self) -> str | None:
        """The folder of the cgroup that carries the ceilings."""
        return self._opened.cgroup

    @property
    def isolation(self) -> str:
        """`bubblewrap`, `landlock` or `none`."""
        return self._opened.isolation

    def __repr__(self) -> str:
        if not self._lease.was_opened:
            state = "unopened"
        elif self._lease.why_gone:
            state = f"{self.id} ended"
        else:
            state = self.id
        return f"<{type(self).__name__} {state}>"

    @property
    def _opened(self) -> messages.Opened:
        return lease_of(self).opened

    def _running(
        self,
        command: Command,
        stdin: bytes | str | None,
        cwd: Path | None,
        extra_env: Env | None,
        timeout: float | str | None,
        on_output: OnOutput | None,
        stdout: Stream,
        stderr: Stream,
        limits: Limits,
        on_event: OnEvent | None,
        user: User,
    ) -> Steps[SandboxResult]:
        arguments = CommandArguments(command, self._opened, cwd, extra_env, timeout, limits, user)
        check_callable("on_output", on_output, "a stream's name and some bytes")
        data = checked_input(stdin, "stdin")
        streams = Streams(DEVNULL if stdin is None else PIPE, stdout, stderr, ())
        session = MemberSession(self._lease, arguments, streams, arguments.text, is_waited_for=True)
        session.on_event = on_event
        return session.run_to_end(data, on_output)

    def _session_to_start(
        self,
        command: Command,
        stdin: Stream,
        cwd: Path | None,
        extra_env: Env | None,
        stdout: Stream,
        stderr: Stream,
        pty: bool,
        limits: Limits,
        user: User,
    ) -> MemberSession:
        limits = dict(limits)
        arguments = CommandArguments(command, self._opened, cwd, extra_env, limits.pop("timeout", None), limits, user)
        streams = Streams(DEVNULL if stdin is None and not pty else stdin, stdout, stderr, (), pty)
        return MemberSession(self._lease, arguments, streams, arguments.text, is_waited_for=False)

    def _reading(self, path: Path, max_bytes: int | str | None, user: User = None) -> Steps[bytes]:
        return files.read(lease_of(self), path, max_bytes, user)

    def _writing(self, path: Path, data: bytes | str, user: User = None) -> Steps[None]:
        return files.write(lease_of(self), path, data, user)

    def _asking(self, action: messages.Action, argument: object = None) -> Steps[Any]:
        return self._lease.ask(messages.Control(action, self.id, argument))

    def _measuring(self) -> Steps[Usage]:
        status = yield from self._asking("status")
        return Usage(**status["usage"])

    def _updating(self, fields: dict[str, Any]) -> Steps[None]:
        changes = checked_update(fields)
        update = self._asking("update", changes)
        if self._lease.request:
            yield from self._lease.request.updated(changes, update)
        else:
            yield from update

    def _publishing(self, port: int, host_port: int | None) -> Steps[int]:
        chosen = 0 if host_port is None else checked_port("host_port", host_port)
        return self._asking("publish", (checked_port("port", port), chosen))

    def _setting_secret(self, name: str, value: str) -> Steps[None]:
        names = [known for known, _ in self._opened.policy.secrets]
        if name not in names:  # It isn't shown, in case the two arguments were swapped.
            raise SandboxPolicyError(f"This sandbox has no secret of that name. It has {', '.join(names) or 'none'}.")
        if not isinstance(value, str):
            raise SandboxPolicyError(f"A secret's value must be text, not of type {type(value).__name__}.")
        encoded = checked_value(name, value.encode(errors="surrogateescape"))
        yield from self._asking("set_secret", (str.__str__(name), encoded))
        self._lease.secrets = with_value(self._lease.secrets, name, encoded)

    def _discarding(self) -> Steps[None]:
        require_cow("discard", self._opened.policy.bind_cow)
        return self._asking("discard")

    def _snapshotting(self, name: str | None) -> Steps[str]:
        is_good_name = isinstance(name, str) and 0 < len(name) <= _MOST_NAME_CHARACTERS and name.isprintable()
        if name is not None and not is_good_name:
            raise SandboxPolicyError(
                f"A snapshot's name must be 1 to {_MOST_NAME_CHARACTERS} printable characters, not {quoted(name)}."
            )
        return self._asking("snapshot", name and str.__str__(name))

    def _restoring(self, snapshot: StoredSnapshot) -> Steps[None]:
        policy = self._policy
        if snapshot.fitted(policy) is not policy:
            raise SandboxPolicyError(
                "The snapshot's sandbox hid paths that this one shows. Open a new sandbox from the snapshot instead."
            )
        return self._asking("restore", snapshot.folder)

    def _fork_arguments(self, arguments: dict[str, Any]) -> Steps[dict[str, Any]]:
        if "snapshot" in arguments:
            raise SandboxPolicyError("A fork starts from its sandbox's files, so it takes no snapshot.")
        self._check_workdir_is_its_own()
        inherited = {"agent": self._opened.agent, "backend": self._opened.backend} | self._options
        openings = yield from self._asking("openings")  # Another process may have changed them.
        return inherited | {"policy": self._policy.replace(**openings), "keep_changes": False} | arguments

    def _check_workdir_is_its_own(self) -> None:
        policy = self._opened.policy
        places = {os.path.realpath(path): place for path, place in policy.bind_at}
        binds = {places.get(os.path.realpath(path), path): path for path in (*policy.bind_ro, *policy.writable)}
        holding = [
            place for place in binds if any(holds(top, self.workdir) for top in (place, os.path.realpath(place)))
        ]
        bind = binds[max(holding, key=len)] if holding else None
        if bind in policy.bind_rw:
            raise SandboxPolicyError(
                f"The working folder is in {printable(bind)}, a bind_rw, so a fork would write to the same files as "
                "this sandbox. Put that folder in bind_cow (--cow) instead."
            )

    @property
    def _policy(self) -> SandboxPolicy:
        request = lease_of(self).request
        if request:
            return request.policy
        fields = self._opened.policy._asdict()
        optional = fields.pop("hide_if_bound")
        fields["hide"] = [ProfilePattern(one) if one in optional else one for one in fields["hide"]]
        return SandboxPolicy(**fields)

    def _closing(self) -> Steps[None]:
        if self._lease.was_opened:
            yield from self._lease.close()

    def _leaving(self) -> Steps[None]:
        """Only the maker's block ends the sandbox."""
        if self._lease.is_makers:
            yield from self._closing()
        self._lease.drop_spares()


def lease_of(sandbox: SandboxCore) -> Lease:
    """Return the lease of a sandbox that has been opened. The command, the adapters and a shell work through it."""
    if not sandbox._lease.was_opened:
        raise SandboxPolicyError("The sandbox is not open. Use it in `async with`, or `await box.open()`.")
    return sandbox._lease


def furnish(sandbox: SandboxCore, furnishing: Furnishing) -> None:
    """Call it before the sandbox opens. Its policy must have an image."""
    assert sandbox._request and sandbox._request.policy.image
    sandbox._request.arguments.furnishing = furnishing


async def wait_for_turn(sandbox: SandboxCore) -> None:
    """Wait until the pool admits a sandbox that is yet to open. So a caller can put a time limit on that wait alone."""
    request = sandbox._request
    if request and request.ticket:
        await request.ticket.wait_async()
        request.is_admitted = True


def allow_only(sandbox: SandboxCore, hosts: Iterable[str]) -> Steps[None]:
    """Replace the sandbox's `allow_hosts`. From now on a secret's host is reached only if it is among those."""
    lease = lease_of(sandbox)
    changes = checked_update({"allow_hosts": hosts})
    changes["secrets"] = tuple((name, ()) for name, _ in lease.opened.policy.secrets)
    yield from lease.ask(messages.Control("update", sandbox.id, changes))


def review_of(sandbox: SandboxCore) -> Review:
    lease = lease_of(sandbox)

    def draft(is_lasting: bool) -> Steps[str]:
        return lease.ask(messages.Control("draft", sandbox.id, "land" if is_lasting else "read"))

    return Review(sandbox.id, lease.opened.policy.bind_cow, draft, is_draft=True)


def twin_of(sandbox: SandboxCore, kind: type[_Twin]) -> _Twin:
    """Return the same open sandbox behind the methods of another class, such as the asyncio one."""
    twin = kind.__new__(kind)
    vars(twin).update(vars(sandbox))
    return twin
