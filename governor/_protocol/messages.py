"""What a caller, or an operator's command, and a keeper say to each other.

A keeper begins with `Ready`. Then, on the socket that its caller holds:

    Run  ->  Started, any events such as Hit, perhaps Ended, and Finished. Or Error, if the program never ran.
    Open ->  Opened and, when the sandbox has ended, Gone. Or Error.
    Hold ->  Value, or Error.

While a box opens, Progress may come before any of those.

Each command of a lasting sandbox, or that joins an isolated run, has a connection to itself, where `Start` is answered
as `Run` is. Such connections come from `Connect`, or from the keeper's socket in the state folder, where they begin
with `Attach`. A `Control` may be sent on any of them, and gets one Value or Error.
"""

from typing import Any, Literal, NamedTuple

from governor import errors
from governor._protocol.connection import message
from governor._protocol.specs import BoxSpec, CommandSpec, Policy

FileAction = Literal["discard", "snapshot", "draft", "restore"]
# What a draft is for. One to `fork` has every volume, and the others only `bind_cow`. One to `read` may go on changing.
Purpose = Literal["fork", "land", "read"]
NetworkAction = Literal["openings", "publish", "set_secret"]
Action = Literal["status", "pause", "resume", "update", "terminate", "kill"] | NetworkAction | FileAction

VERSION = 6  # Raise it in each release that changes a message, or the file that describes a live run.


@message
class NewKeeper(NamedTuple):
    """To the template, with the socket that the keeper is to serve."""

    name: str
    modules: tuple[str, ...]  # For the template to import first, so that its keepers share them.
    starts_proxy: bool = False  # The proxy is to start now, and not when the keeper first knocks.


@message
class Unborn(NamedTuple):
    """From the template, which could not fork."""

    why: str


@message
class Ready(NamedTuple):
    version: int
    backend: str | None  # None if the one that was asked for is not to be had.
    reason: str


@message
class Crashed(NamedTuple):
    trace: str


@message
class Progress(NamedTuple):
    """A sentence about something slow, for the user."""

    text: str


@message
class Value(NamedTuple):
    value: Any = None


@message
class Error(NamedTuple):
    packed: tuple[Any, ...]

    @classmethod
    def of(cls, error: Exception) -> "Error":
        return cls(errors.pack(error))

    def exception(self) -> Exception:
        return errors.unpack(self.packed)


@message
class Hold(NamedTuple):
    """Keep this pool up for the caller. None lets go of it."""

    pool: dict[str, Any] | None


@message
class Run(NamedTuple):
    """A box with one command. The command's descriptors come with it, and then that of its folder."""

    box: BoxSpec
    command: CommandSpec
    has_folder_fd: bool
    should_sweep: bool
    may_keep_rlimits: bool  # The caller will send this keeper no run with other rlimits.


@message
class Open(NamedTuple):
    box: BoxSpec
    should_sweep: bool


@message
class Attach(NamedTuple):
    sandbox: str


@message
class Opened(NamedTuple):
    id: str
    agent: str
    backend: str
    policy: Policy
    workdir: str
    shell: str | None  # The path of bash or else of sh, as a command sees it.
    unit: str | None
    cgroup: str | None
    isolation: str
    unenforced: dict[str, str]
    fallback: str | None  # Why `auto` had to take the portable backend.


@message
class Gone(NamedTuple):
    why: str
    warnings: tuple[str, ...] = ()  # What was found only after the last command had its result.


@message
class Connect(NamedTuple):
    """With a socket, which the keeper serves for as long as its present box lasts."""


@message
class Start(NamedTuple):
    """A command for a lasting box, with its descriptors."""

    command: CommandSpec
    changes_folder: bool = False  # It is a shell's call, which goes to its own folder and so needs no `workdir`.


@message
class FindSecrets(NamedTuple):
    """Answered by a Value with the spans of the text that are the sandbox's secrets, or the caller's own `values`."""

    text: bytes
    values: list[tuple[str, bytes]]


@message
class OpenFile(NamedTuple):
    """Answered by a Value with the file's descriptor."""

    path: bytes
    size_to_write: int | None  # None is for reading.
    user: str | None = None


@message
class OpenNamespaces(NamedTuple):
    """Answered by a Value that lists the kinds of the sandbox's namespaces, with a descriptor for each.

    The caller counts as having a file open, until it sends `FileDone`.
    """


@message
class FileDone(NamedTuple):
    """The caller has finished with that descriptor, so the sandbox's idle time may start."""


@message
class Discard(NamedTuple):
    """With the reading ends of pipes that background processes still write to."""

    pipes: int


@message
class Join(NamedTuple):
    """Put the sandbox on a private network, for as long as this connection is open.

    It is answered by a Value with an index for the sandbox's new card. With that come the sandbox's network namespace,
    a netlink socket of that namespace and, if one is needed, a netlink socket of a new namespace with a bridge.
    """

    network_id: str
    subnet: str
    needs_bridge: bool


@message
class Members(NamedTuple):
    """The addresses of each name on one of the sandbox's networks, or None if it has left. It gets a Value."""

    network_id: str
    members: dict[str, list[str]] | None


@message
class OwnNetwork(NamedTuple):
    """From a build, with the user and network namespaces that it has made. It gets a Value once they have a gateway."""

    allow_hosts: tuple[str, ...]
    host_ports: tuple[int, ...]
    callers_proxies: dict[str, str]


@message
class Waiting(NamedTuple):
    """The command has to wait, because its sandbox is paused."""


@message
class Started(NamedTuple):
    pid: int
    unit: str | None
    cgroup: str | None
    isolation: str
    enforced: dict[str, str]
    unenforced: dict[str, str]  # A sentence for each field that is not held as it was asked for.
    fallback: str | None


@message
class Hit(NamedTuple):
    limit: str
    owner: str
    times: int
    at_s: float


@message
class Warned(NamedTuple):
    limit: str
    used: float
    budget: float


@message
class HoldChanged(NamedTuple):
    """The command has been frozen until its pool can lend it memory, or goes on."""

    is_held: bool


@message
class FirstRefusal(NamedTuple):
    """The proxy has refused a place that it had not refused this box before."""

    host: str
    port: int


@message
class Suspended(NamedTuple):
    """A command with job control has stopped, as for Ctrl-Z. A `resume` lets it go on."""


@message
class Ended(NamedTuple):
    """The command is over, and background processes hold its pipes. Its verdict awaits a final OutputSeen."""


@message
class OutputSeen(NamedTuple):
    """Only the caller reads the output, so it says how much of that was cut."""

    run_id: str
    dropped: tuple[int, int]
    is_final: bool


@message
class Stop(NamedTuple):
    """From a command's own caller. Like `Signal`, it gets no answer."""

    run_id: str
    who: str | None
    has_grace: bool


@message
class Signal(NamedTuple):
    run_id: str
    number: int


@message
class Finished(NamedTuple):
    report: dict[str, Any]  # As `SandboxResult.to_dict` has it.
    history_failure: str | None  # A warning, if it could not be recorded.
    # For a command that failed by itself: its box's pickled plan, the folder it started in, and its `nofile`.
    clues: tuple[bytes | None, str, int | None] | None
    has_background: bool = False
    keepers_swept: int | None = None  # How many live keepers a sweep looked at, if the run began with one.


@message
class Control(NamedTuple):
    """A request about one run, or about a whole sandbox.

    The argument of `update` is the fields to change. `secrets` among those changes only which hosts they open.
    That of `terminate` and `kill` says who asks, and those two are answered when the run is gone.
    That of `publish` is a port in the sandbox and the host's port for it, or 0 for any. It gives the host's port.
    A `draft` is a snapshot that is listed nowhere, and its argument is a `Purpose`.
    Snapshots are named by their folders.
    """

    action: Action
    run_id: str
    argument: Any = None
