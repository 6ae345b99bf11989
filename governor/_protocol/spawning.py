"""What a keeper and its spawner say to each other. Each request gets one answer, in order, or else an Error."""

from __future__ import annotations

from governor._protocol.connection import Message


class Enter(Message):
    """The first request: go into the view. The answer is a Value with the path of a shell there, or None."""

    holder_pid: int | None
    rlimits: dict[int, tuple[int, int]]  # Those that most commands will have.


class Spawn(Message):
    """With the command's descriptors, and then that of its cgroup if it has one. The answer is Spawned."""

    argv: list[bytes]
    extra_env: dict[bytes, bytes] | None
    folder: str
    numbers: list[int]
    terminal_number: int | None
    rlimits: dict[int, tuple[int, int]]
    oom_score: int
    has_cgroup_fd: bool
    is_short_of_memory: bool
    # As under nohup. When a terminal's first process exits, the kernel sends SIGHUP to what it left in the background.
    ignores_hangup: bool
    makes_folder: bool = False


class Spawned(Message):
    pid: int
    released_at: float  # On the monotonic clock.


class OpenInView(Message):
    """With a cgroup's descriptor, if one is to pay for a file in memory. The answer is a Value with the file's."""

    path: bytes
    size_to_write: int | None
    has_cgroup_fd: bool


class Reaped(Message):
    """Unasked: one of the spawner's children has ended. The figures include those of the children that it reaped."""

    mark: int | None
    pid: int
    status: int
    cpu_s: float
    rss_bytes: int
    file_limit_bytes: int | None  # Its RLIMIT_FSIZE, if it died of that.
    written_bytes: int
    passed_to_write_bytes: int
