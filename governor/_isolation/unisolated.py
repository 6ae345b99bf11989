"""No isolation: commands see all that their user does."""

from __future__ import annotations

import os

from governor._isolation.base import Isolation
from governor._kernel.program import candidates
from governor._kernel.spawn import Child

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from governor._protocol.specs import BoxSpec, CommandSpec

SYSTEM_TEMPORARY = ("/tmp", "/var/tmp")


class Unisolated(Isolation):
    name = "none"

    def __init__(self, spec: BoxSpec, scratch: Callable[[], str]) -> None:
        super().__init__(spec)
        if spec.policy.tmp_bytes:
            self.enforced["tmp_bytes"] = "none"
            self.unenforced["tmp_bytes"] = "tmp_bytes does nothing without use_bubblewrap=True."
        if spec.is_lasting and spec.folder is None:
            self.workdir = scratch() + "/work"

    def child(self, command: CommandSpec, fds: dict[int, int], folder_fd: int | None) -> Child:
        child = Child(next(candidates(command.argv[0], self.env, folder_fd)), command.argv, self.env)
        child.fds, child.cwd_fd, child.terminal_fd = fds, folder_fd, command.streams.terminal_number
        self.workdir = "/" if folder_fd is None else f"/proc/self/fd/{folder_fd}"
        return child

    def writable_folders(self, argv: list[bytes], folder: str) -> tuple[dict[str, str], list[str]]:
        """It can write anywhere, so these are only the likely places."""
        temporary = os.fsdecode(self.env.get(b"TMPDIR", b""))
        folders = {folder: ""}
        for path in (*map(os.fsdecode, argv[1:20]), temporary, *SYSTEM_TEMPORARY):
            if path.startswith("/"):
                parent = path if os.path.isdir(path) else os.path.dirname(path)
                folders[parent] = parent
        is_own = os.path.realpath(temporary) == os.path.realpath(folder)
        return folders, [*SYSTEM_TEMPORARY, *[temporary] * (not is_own)]
