"""What a caller, or an operator's command, and a keeper say to each other.

A keeper begins with `Ready`. Then, on the socket that its caller holds:

    Run  ->  Started, any Hit and Warned, perhaps Ended, and Finished. Or Error, if the program never ran.
    Open ->  Opened and, when the sandbox has ended, Gone. Or Error.
    Hold ->  Value, or Error.

Each command of a lasting sandbox has a connection to itself, where `Start` is answered as `Run` is. Such connections
come from `Connect`, or from the keeper's socket in the state folder, where they begin with `Attach`. A `Control` may
be sent on any of them, and gets one Value or Error.
"""

from __future__ import annotations

from governor import errors
from governor._protocol.connection import Message
from governor._protocol.specs import BoxSpec, CommandSpec, Policy

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

VERSION = 3  # Raise it in each release that changes a message, or the file that describes a live run.


class NewKeeper(Message):
    """To the template, with the socket that the keeper is to serve."""

    name: str


class Unborn(Message):
    """From the template, which could not fork."""

    why: str


class Asleep(Message):
    """From a keeper to the template: wake me when one of these processes has run."""

    keeper_pid: int
    pids: list[int]
    clocks_ns: list[int | None]
    interval_s: float


class Ready(Message):
    version: int
    backend: str | None  # None if the one that was asked for is not to be had.
    reason: str


class Crashed(Message):
    trace: str


class Value(Message):
    value: Any = None


class Error(Message):
    packed: tuple[Any, ...]

    @classmethod
    def of(cls, error: Exception) -> Error:
        return cls(errors.pack(error))

    def exception(self) -> Exception:
        return errors.unpack(self.packed)


class Hold(Message):
    """Keep this pool up for the caller. None lets go of it."""

    pool: dict[str, Any] | None


class Run(Message):
    """A box with one command. The command's descriptors come with it, and then that of its folder."""

    box: BoxSpec
    command: CommandSpec
    has_folder_fd: bool
    should_sweep: bool
    may_keep_rlimits: bool  # The caller will send this keeper no run with other rlimits.


class Open(Message):
    box: BoxSpec
    should_sweep: bool


class Attach(Message):
    sandbox: str


class Opened(Message):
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


class Gone(Message):
    why: str
    warnings: tuple[str, ...] = ()  # What was found only after the last command had its result.


class Connect(Message):
    """With a socket, which the keeper serves for as long as its present box lasts."""


class Start(Message):
    """A command for a lasting box, with its descriptors."""

    command: CommandSpec
    changes_folder: bool = False  # It is a shell's call, which goes to its own folder and so needs no `workdir`.


class OpenFile(Message):
    """Answered by a Value with the file's descriptor."""

    path: bytes
    size_to_write: int | None  # None is for reading.


class FileDone(Message):
    """The caller has finished with that descriptor, so the sandbox's idle time may start."""


class Discard(Message):
    """With the reading ends of pipes that background processes still write to."""

    count: int


class Started(Message):
    pid: int
    unit: str | None
    cgroup: str | None
    isolation: str
    enforced: dict[str, str]
    unenforced: dict[str, str]  # A sentence for each field that is not held as it was asked for.
    fallback: str | None


class Hit(Message):
    limit: str
    owner: str
    count: int
    at_s: float


class Warned(Message):
    limit: str
    used: float
    budget: float


class Ended(Message):
    """The command is over, and its verdict awaits an OutputSeen with a tail."""


class OutputSeen(Message):
    """Only the caller reads the output, so it says what the verdict needs to know of it."""

    run_id: str
    dropped: tuple[int, int]
    is_final: bool
    tail: bytes | None = None  # The end of what was printed.


class Stop(Message):
    """From a command's own caller. Like `Signal`, it gets no answer."""

    run_id: str
    who: str | None
    has_grace: bool


class Signal(Message):
    run_id: str
    number: int


class Finished(Message):
    report: dict[str, Any]  # As `SandboxResult.to_dict` has it.
    has_background: bool
    keepers_swept: int | None  # How many live keepers a sweep looked at, if the run began with one.
    history_failure: str | None  # A warning, if it could not be recorded.


class Control(Message):
    """A request about one run, or about a whole sandbox."""

    run_id: str
    argument: Any = None


class Status(Control):
    pass


class Pause(Control):
    pass


class Resume(Control):
    pass


class Update(Control):
    """The argument is the limits to change."""


class Terminate(Control):
    """The argument says who asks. Like `Kill`, it is answered when the run is gone."""


class Kill(Control):
    pass


class Publish(Control):
    """The argument is a port in a sandbox, and the answer is the host's port that leads to it."""


CONTROLS = {kind.__name__.lower(): kind for kind in (Status, Pause, Resume, Update, Terminate, Kill)}
