"""What a keeper and its spawner say to each other. Each request gets one answer, in order, or else an Error."""

from typing import Any, NamedTuple

from governor._protocol.connection import message


@message
class MakeInit(NamedTuple):
    """With a user namespace, if the PID namespace is to belong to one. The answer is a Value with the init's pid."""

    namespaces: list[str]


@message
class Enter(NamedTuple):
    """With a descriptor for each namespace. The spawner's answer is a Value with the path of a shell there, or None."""

    namespaces: list[str]
    rlimits: dict[int, tuple[int, int]]  # Those that most commands will have.


@message
class Spawn(NamedTuple):
    """With the command's descriptors, and then that of its cgroup if it has one. The answer is Spawned."""

    argv: list[bytes]
    extra_env: dict[bytes, bytes] | None
    folder: str
    numbers: list[int]
    terminal_number: int | None
    rlimits: dict[int, tuple[int, int]]
    oom_score: int
    has_cgroup_fd: bool
    needs_fork: bool
    joins_callers_group: bool
    # As under nohup. When a terminal's first process exits, the kernel sends SIGHUP to what it left in the background.
    ignores_hangup: bool
    makes_folder: bool = False
    user: str | None = None
    has_job_control: bool = False  # See `StreamSpec`.


@message
class Spawned(NamedTuple):
    pid: int
    released_at: float  # On the monotonic clock.


@message
class OpenInView(NamedTuple):
    """With a cgroup's descriptor, if one is to pay for a file in memory. The answer is a Value with the file's."""

    path: bytes
    size_to_write: int | None
    has_cgroup_fd: bool
    user: str | None


@message
class OpenMount(NamedTuple):
    """The answer is a Value with a descriptor that only names what is at this path of the view."""

    path: str


@message
class ListenToRenames(NamedTuple):
    """The answer is a Value with a listener for the renames of all commands that start from now on."""


@message
class ReapNow(NamedTuple):
    """Answered by a Value, once every child that has ended so far has been reported."""


@message
class JobStopped(NamedTuple):
    """Sent unasked, when the main process of a command with job control has stopped."""

    pid: int


@message
class Reaped(NamedTuple):
    """Sent unasked, with the fields of a `children.Ending`."""

    ending: tuple[Any, ...]
