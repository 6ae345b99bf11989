"""Files that an image's other users have left outside the image. On the host, their ids belong to nobody."""

from __future__ import annotations

import contextlib
import os

from governor._files.trees import Entry, Tree
from governor._linux.user_ids import callers_ids
from governor._store.sharers import Sharers


class Owners:
    """`root_ids` are the uid and the gid that the image's root has on the host."""

    def __init__(self, root_ids: list[int]) -> None:
        self._ids = callers_ids()
        # Inside the image's user namespace, where the other ids start at 1, its root is 0.
        self._uid, self._gid = (0, 0) if self._ids.first_uid == 1 else root_ids

    def as_roots(self, entry: Entry) -> Entry:
        uid, gid = self._ids.inside(entry.uid, entry.gid)
        return entry._replace(uid=self._uid if uid else entry.uid, gid=self._gid if gid else entry.gid)

    def give_back(self, top: str, sharers: Sharers) -> None:
        """Give root what the others have made or changed at or below `top`. Older files may be a container's."""
        if not self._ids.others:
            return
        folder, name = os.path.split(top)
        with contextlib.suppress(OSError), Tree(folder) as tree:
            entry = tree.entry(name)
            if entry:
                self._give(tree, name, entry, sharers)
            for path, each in tree.walk(name):
                self._give(tree, path, each, sharers)

    def _give(self, tree: Tree, path: str, entry: Entry, sharers: Sharers) -> None:
        wanted = self.as_roots(entry)
        is_new = entry.ctime_ns >= (sharers.since - 1) * 1e9
        if wanted != entry and is_new and not sharers.take_over(os.path.join(tree.root, path)):
            with contextlib.suppress(OSError):
                fd, name = tree.locate(path)
                os.chown(name, wanted.uid, wanted.gid, dir_fd=fd, follow_symlinks=False)
