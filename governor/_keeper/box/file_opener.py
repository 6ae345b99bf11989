"""Opening one file in a sandbox's view, for a caller's `read` or `write`."""

from __future__ import annotations

import os

from governor._keeper.box.workdir import Workdir
from governor._keeper.processes.starters import SpawnerLink
from governor._limits.base import Enclosure, Order
from governor._linux.process_tree import ProcessTree
from governor._linux.waiting import Steps, finish
from governor._protocol.messages import OpenFile
from governor._protocol.spawning import OpenInView


class FileOpener:
    """`strays` has the processes that belong to no command. `may_clone` is as for `Enclosure.cgroup_fd`."""

    def __init__(
        self, enclosure: Enclosure, strays: ProcessTree, spawner: SpawnerLink, workdir: Workdir, may_clone: bool
    ) -> None:
        self._enclosure = enclosure
        self._strays = strays
        self._spawner = spawner
        self._workdir = workdir
        self._may_clone = may_clone
        # This part of the sandbox's cgroup is made for the first write. Its processes live for a moment, and are not
        # watched.
        self._part: Enclosure | None = None

    def needs_cgroup(self, request: OpenFile) -> bool:
        """Whether the request needs a process inside the sandbox's cgroup, which a pause would freeze."""
        return bool(request.size_to_write and self._enclosure.cgroup)

    def open(self, request: OpenFile) -> Steps[int]:
        cgroup_fd = self._cgroup_fd() if self.needs_cgroup(request) else None
        fds = [] if cgroup_fd is None else [cgroup_fd]
        path = os.fsencode(self._workdir.resolve(os.fsdecode(request.path)))
        opening = OpenInView(path=path, size_to_write=request.size_to_write, has_cgroup_fd=bool(fds), user=request.user)
        return (yield from self._spawner.open_file(opening, fds))

    def follow_limits(self) -> None:
        """Call this when the sandbox's ceilings have changed."""
        if self._part:
            self._part.follow()

    def close(self) -> None:
        if self._part:
            finish(self._part.remove_part())

    def _cgroup_fd(self) -> int | None:
        if not self._part:
            order = Order(run_id="files", limits={}, pool=self._enclosure.order.pool)
            self._part = self._enclosure.part(order, self._strays)
        return self._part.cgroup_fd(self._may_clone)
