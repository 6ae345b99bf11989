"""What a keeper needs from a kind of isolation. The two classes here are also the kind that isolates nothing.

A plan says what a box's commands will see. Making one checks the policy against the host, and changes nothing. An
`Isolation` then carries the plan out: `start` and `open` run in the keeper, and `enter` in the spawner.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from governor._linux.namespaces import Namespaces
from governor._linux.user_ids import IdMap
from governor._linux.waiting import Steps
from governor._protocol.specs import Policy
from governor._text.names import printable

SYSTEM_TEMPORARY = ("/tmp", "/var/tmp")


@dataclass(frozen=True, kw_only=True)
class Plan:
    isolation: ClassVar[str] = "none"  # As results name it.

    policy: Policy
    env: Mapping[bytes, bytes]
    workdir: str  # As a command sees it.
    files: Mapping[str, bytes] = field(default_factory=dict)  # Made for the sandbox, by their paths in it.
    home_links: Mapping[str, str] = field(default_factory=dict)  # Symlinks for a lasting HOME, by their paths below it.
    enforced: Mapping[str, str] = field(default_factory=dict)
    warnings: Mapping[str, str] = field(default_factory=dict)  # By field, or by their own text.
    owner: tuple[int, int] | None = None  # The uid and gid that a root caller's commands act as, if not root's.
    copies: Mapping[str, str] = field(default_factory=dict)  # Under Landlock: where the copy of each `bind_cow` is.
    ids: IdMap | None = None  # With an image: those that its users have on the host.
    user: str = ""  # With an image: who its commands are, unless they name another user.
    user_ids: tuple[int, int] | None = None  # That user's, if it and not the image's root stands for the caller.

    def owner_on_host(self) -> tuple[int, int]:
        """The uid and the gid that the host sees on the files that commands make."""
        if self.ids and os.geteuid() == 0:
            return self.ids.uid, self.ids.gid
        return self.owner or (os.geteuid(), os.getegid())

    def owner_as_shown(self) -> tuple[int, int] | None:
        """The uid and the gid that commands see on the first writable bind, if those are not the host's."""
        return (self.user_ids or (0, 0)) if self.ids else None

    def check_program(self, name: bytes, env: Mapping[bytes, bytes], folder: str) -> None:
        """Raise if the view keeps this program from starting, with an error that says how."""

    def warnings_for(self, argv: list[bytes]) -> dict[str, str]:
        """For one command, as `warnings` is for the box."""
        return {}

    def explain(self, output_tail: bytes, folder: str) -> list[str]:
        """Sentences for the message of a command that failed, where what it printed shows that the view was why."""
        return []

    def explain_copies(self, output_tail: bytes) -> list[str]:
        return [
            f"Under Landlock, commands work in a copy at {printable(copy)}, and {printable(folder)} is out of view. "
            "So whatever names that path fails, as a venv's scripts do: use `python -m`, or make a new venv."
            for folder, copy in self.copies.items()
            if os.fsencode(folder) in output_tail
        ]

    def writable_folders(self, argv: list[bytes], folder: str) -> tuple[dict[str, str], list[str]]:
        """Where a command may have written, as our path and its own to each place; and the places that others share.

        With no isolation it can write anywhere, so these are only the likely places.
        """
        temporary = os.fsdecode(self.env.get(b"TMPDIR", b""))
        folders = {folder: ""}
        for path in (*map(os.fsdecode, argv[1:20]), temporary, *SYSTEM_TEMPORARY):
            if path.startswith("/"):
                parent = path if os.path.isdir(path) else os.path.dirname(path)
                folders[parent] = parent
        is_own = os.path.realpath(temporary) == os.path.realpath(folder)
        return folders, [*SYSTEM_TEMPORARY, *[temporary] * (not is_own)]


class Isolation:
    has_init = False  # Commands get a PID namespace, whose first process the spawner forks.

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.namespaces: dict[str, int] = {}
        self.console_fd: int | None = None  # A one-off run's terminal, to be given a name in the view.
        self.folder_fd: int | None = None  # Without isolation: the folder in which a one-off run starts.
        # In the spawner, with an image that has one id: the user namespace in which that id is `plan.user_ids`.
        self.own_users_fd: int | None = None
        self.tmpfs_fds: dict[str, int] = {}  # Each private tmpfs, by its path in the view.
        self.first_places: dict[str, str] = {}  # What `places` said at the opening.
        self._followed_fds: dict[str, int] = {}

    def prepare(self, streams: list[int]) -> list[int]:
        """Before the spawner is forked. `streams` are a one-off run's. Returns descriptors for the spawner to keep."""
        return [] if self.folder_fd is None else [self.folder_fd]

    def start(self) -> None:
        """Have the view built, and don't wait for it. The box's cgroup exists by now, but its spawner may not."""

    def open(self, make_init: Callable[[Namespaces], None]) -> None:
        """Wait until the view is built.

        A kind with an init calls `make_init` as soon as it can, with the user namespace that is to own the new one.
        """

    def mend_view(self) -> Steps[None]:
        """Before each command: put back whatever a change on the host has taken from the view."""
        yield from ()

    def writable_mounts(self) -> dict[str, tuple[str | None, tuple[str, ...]]]:
        """Those that a snapshot holds, by point: the host's folder, or None for a tmpfs, and the mounts on it."""
        return {}

    def hidden_points(self) -> frozenset[str]:
        """The points of the mounts that cover what the policy hides."""
        return frozenset()

    def added_files(self) -> Mapping[str, bytes]:
        """With an image: those that Governor lays over it, by their paths."""
        return {}

    def points_to_follow(self) -> list[str]:
        """With an image: its root, and the mounts that a command can move by renaming a folder above them."""
        return []

    def points_in_cow_folders(self) -> list[str]:
        """The mounts that a command can move by renaming a subfolder of a `bind_cow`."""
        return []

    def forget(self, point: str) -> None:
        if point in self._followed_fds:
            os.close(self._followed_fds.pop(point))

    def follow(self, point: str, fd: int) -> None:
        """Take over a descriptor of the mount that now stands for one of those points."""
        self.forget(point)
        self._followed_fds[point] = fd
        if point != "/":
            self.first_places.setdefault(point, _place_of(fd))

    def places(self) -> dict[str, str]:
        """Where each followed mount is now, by its point in the policy. These paths have no symlink in them."""
        places = {point: _place_of(fd) for point, fd in self._followed_fds.items()}
        # The root shows as `/`, and so does a mount that a change on the host has taken from the view.
        return {point: place for point, place in places.items() if place != "/"}

    def enter(self, namespaces: Namespaces) -> None:
        """In the spawner, which was forked before `open`: take on a command's view and rights, for good."""

    def enter_as_init(self, namespaces: Namespaces) -> None:
        """The same in the init."""

    def duties(self) -> dict[int, Callable[[], None]]:
        """In the spawner: descriptors to watch after `enter`, and what to call when each is readable."""
        return {}

    def close(self) -> None:
        """Its processes have been killed already."""
        for fds in (self.tmpfs_fds, self._followed_fds, self.namespaces):
            while fds:
                os.close(fds.popitem()[1])


def _place_of(mount_fd: int) -> str:
    return os.readlink(f"/proc/self/fd/{mount_fd}").removesuffix(" (deleted)")
