"""What a keeper needs from a kind of isolation."""

from __future__ import annotations

import os

from governor._isolation.owner import hand_over_pipes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from governor._kernel.spawn import Child
    from governor._kernel.tree import Tree
    from governor._kernel.waiting import Steps
    from governor._protocol.specs import BoxSpec, CommandSpec


class Isolation:
    """One box's view. Making one checks the policy, and changes nothing on the host.

    A one-off run then goes through `child`, `attach` and `returncode`. A lasting box goes through `open` in the keeper
    and `enter` in the spawner, which starts each command from there.
    """

    name: str  # As results give it.
    helper_tasks = 0  # Its own processes in a one-off run's tree.
    explains_errors = False  # `explain` may have something to say.
    owner: tuple[int, int] | None = None  # The uid and gid that a root caller's commands act as, if not root's.

    def __init__(self, spec: BoxSpec) -> None:
        self.spec = spec
        self.env = spec.env  # What commands get.
        self.workdir = spec.folder or "/"  # As a command sees it.
        self.enforced: dict[str, str] = {}
        self.unenforced: dict[str, str] = {}  # A warning for each field, or for anything else worth one.
        # The keeper sets these two before `child` or `open`. The folders exist by the time that a program runs.
        self.cgroup: str | None = None  # It carries the limits.
        self.commands_cgroup: str | None = None  # A one-off run is in it, and a lasting box's commands just below.

    def check_program(self, name: bytes, env: dict[bytes, bytes], folder: str) -> None:
        """After a failed start in a lasting box: raise a better error, if the view is to blame."""

    def warnings_for(self, argv: list[bytes]) -> dict[str, str]:
        """For a command of a lasting box, as `unenforced` is for the box."""
        return {}

    def hand_over(self, fds: dict[int, int], terminal_number: int | None) -> None:
        """Let a command that isn't root open its streams by name."""
        if self.owner:
            hand_over_pipes(fds.values(), self.owner)
            if terminal_number is not None:
                os.fchown(fds[terminal_number], *self.owner)

    def explain(self, output_tail: bytes, folder: str) -> list[str]:
        """Sentences for the message of a command that failed, where what it printed shows that the view was why."""
        return []

    def tmpfs_bytes(self) -> int:
        """The memory that files in its private folders hold."""
        return 0

    def full_tmpfs(self) -> tuple[str, int] | None:
        """Which private folder is full, and its size."""
        return None

    def writable_folders(self, argv: list[bytes], folder: str) -> tuple[dict[str, str], list[str]]:
        """Where a command may have written, as our path and its own to each place; and the places that others share."""
        raise NotImplementedError

    def close(self) -> None:
        """Its processes have been killed already."""

    # A one-off run.

    main_pid: int | None = None  # Where that is not the child itself.
    main_ended_fd: int | None = None  # It turns readable when such a main process ends.
    released_at = 0.0  # When such a main process was let go, on the monotonic clock.
    hides_signals = False  # Death by signal N looks the same as exit code 128+N.

    def child(self, command: CommandSpec, fds: dict[int, int], folder_fd: int | None) -> Child:
        """The process for the keeper to start. `folder_fd` is the folder that the caller chose, or is in."""
        raise NotImplementedError

    def attach(self, tree: Tree, before_start: Callable[[int], None]) -> bool:
        """The child has started. False if it gave up before the program could.

        A kind with namespaces calls `before_start` with a process in them, while it still holds the program back.
        """
        return True

    def has_main_ended(self) -> bool:
        """For a main process that is not the child itself."""
        return False

    def is_deserted(self) -> bool:
        """True proves, without a look at the tree, that none of the program's processes is left."""
        return False

    def holds_exit_status(self) -> bool:
        """Whether the child ends only after `release`, once the main process has."""
        return False

    def release(self) -> None:
        pass

    def returncode(self, childs: int) -> int | None:
        """The program's, given the child's. None if the program never ran."""
        return childs

    def failure(self) -> Exception:
        """Why the program never ran."""
        raise NotImplementedError

    # A lasting box.

    holder_pid: int | None = None  # A process that keeps the view alive, and adopts orphans without their figures.
    lost_fd: int | None = None  # It turns readable when the view is gone.

    def open(self, tree: Tree) -> None:
        """Start whatever keeps the view alive, and add it to the tree's helpers."""

    def mend_view(self, tree: Tree) -> Steps[None]:
        """Before each command: put back whatever a change on the host has taken from the view."""
        yield from ()

    def enter(self, holder_pid: int | None) -> None:
        """In the spawner, which was forked before `open`: take on a command's view and rights, for good."""
