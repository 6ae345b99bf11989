"""Which command gives way when several share a ceiling and have reached it."""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

Key = TypeVar("Key")

_ROOM_TO_CLEAR_BYTES = 8 << 20  # This is enough for a shell and `rm`, when files have taken the whole ceiling.
_TRIFLING_BYTES = 64 << 10


class Load(NamedTuple):
    """What one command holds, in bytes of memory or in tasks."""

    held: int  # This is what its processes hold.
    file_bytes: int = 0  # This counts the files that it wrote to a private tmpfs.
    is_waited_for: bool = False
    has_grown: bool = True  # This compares the latest reading with the one before it.

    @property
    def size(self) -> int:
        return self.held + self.file_bytes


def who_gives_way(loads: Mapping[Key, Load], ceiling: int = 0, all_file_bytes: int = 0) -> Key | None:
    """The command that holds the most, or None if ending one would not help.

    A command that the caller is waiting for counts as larger by half of `ceiling`. Its failure is seen at once and
    can be retried, while a server in the background is something that later commands rely on.

    Files stay in a tmpfs when their writer has gone. If such files are the largest holder, the commands that merely
    sleep beside them are not the cause, and a small command must be able to run in order to delete them.
    """
    sizes = {key: load.size for key, load in loads.items() if load.size}
    abandoned_bytes = all_file_bytes - sum(load.file_bytes for load in loads.values())
    if abandoned_bytes > max(sizes.values(), default=0):
        sizes = {key: size for key, size in sizes.items() if _adds_to_it(loads[key])}
    for key in sizes:
        if loads[key].is_waited_for:
            sizes[key] += ceiling // 2
    return max(sizes, key=lambda key: sizes[key], default=None)


def _adds_to_it(load: Load) -> bool:
    return load.has_grown and (load.held >= _ROOM_TO_CLEAR_BYTES or load.file_bytes > _TRIFLING_BYTES)
