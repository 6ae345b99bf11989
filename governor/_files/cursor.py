"""Reaching a folder below a root one name at a time, so that no symlink is followed and no path is too long."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Self

from governor._linux.constants import O_PATH as O_PATH

_AS_FOLDER = O_PATH | getattr(os, "O_DIRECTORY", 0)  # O_PATH needs no right to read the folder.
_NO_LINK = getattr(os, "O_NOFOLLOW", 0)
_MOST_OPEN_FOLDERS = 16


class _Step:
    def __init__(self, path: str, fd: int) -> None:
        self.path = path
        self.fd: int | None = fd
        self.status: os.stat_result | None = None  # Taken when the descriptor is closed, to recognise the folder later.


class Cursor:
    """It stays at the last folder that it was asked for, so a move costs only as many calls as it has steps.

    Of the folders on the way there, it keeps the root and the nearest few open. It comes back to the others by `..`,
    and checks that this has led to the same folder, since an agent may have moved one meanwhile.

    `before_entering` is given the path and the descriptor of each folder before a name is looked up in it.
    """

    def __init__(
        self, root: str, follows_root: bool = True, before_entering: Callable[[str, int], None] | None = None
    ) -> None:
        self._root_fd = os.open(root, _AS_FOLDER if follows_root else _AS_FOLDER | _NO_LINK)
        self._steps = [_Step("", self._root_fd)]
        self._before_entering = before_entering

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._go_to_root()
        os.close(self._root_fd)

    def go_to(self, path: str) -> int:
        """The descriptor of that folder, which stays good until the next move. The root is the empty path."""
        if not path:
            return self._root_fd
        if self._steps[-1].path != path:
            self._move_to(path)
        fd = self._steps[-1].fd
        assert fd is not None
        return fd

    def leave(self, path: str) -> None:
        """Step out of that folder if we are in it, as is needed once it has been removed."""
        while self._steps[-1].path == path or self._steps[-1].path.startswith(f"{path}/"):
            self._go_up()

    def _move_to(self, path: str) -> None:
        while not self._leads_to(path):
            self._go_up()
        rest = path[len(self._steps[-1].path) :].lstrip("/")
        if rest:
            for name in rest.split("/"):
                self._go_down(name)

    def _leads_to(self, path: str) -> bool:
        here = self._steps[-1].path
        return here == path or not here or path.startswith(f"{here}/")

    def _go_down(self, name: str) -> None:
        here = self._steps[-1]
        assert here.fd is not None
        if self._before_entering:
            self._before_entering(here.path, here.fd)
        fd = os.open(name, _AS_FOLDER | _NO_LINK, dir_fd=here.fd)
        below = _Step(f"{here.path}/{name}" if here.path else name, fd)
        self._steps.append(below)
        if len(self._steps) > _MOST_OPEN_FOLDERS:
            far = self._steps[-_MOST_OPEN_FOLDERS]
            if far.fd is not None:
                far.status = os.fstat(far.fd)
                os.close(far.fd)
                far.fd = None

    def _go_up(self) -> None:
        """The next folder up is opened one step early, while the mode of this one still lets us look up `..`."""
        left = self._steps.pop()
        assert left.fd is not None
        os.close(left.fd)
        if len(self._steps) == 1 or self._steps[-2].fd is not None:
            return
        above, here = self._steps[-2:]
        try:
            above.fd = os.open("..", _AS_FOLDER, dir_fd=here.fd)
        except OSError:
            self._go_to_root()
            return
        if not (above.status and os.path.samestat(os.fstat(above.fd), above.status)):
            self._go_to_root()

    def _go_to_root(self) -> None:
        while len(self._steps) > 1:
            step = self._steps.pop()
            if step.fd is not None:
                os.close(step.fd)
