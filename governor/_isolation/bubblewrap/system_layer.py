"""The mounts that show the system's public files, remembered from one launch to the next.

Working them out takes longer than all the rest of a view. They depend only on the search that found the files, and
on the mounts in the top-level folders that those lead through.
"""

from __future__ import annotations

from collections.abc import Callable

from governor._isolation.bubblewrap.mounts import MountsDraft
from governor._policy.links import trace


class SystemLayer:
    def __init__(self) -> None:
        self._paths: list[str] | None = None
        self._tops: set[str] = set()
        self._beneath: object = None
        self._added = MountsDraft()
        self._settings: set[str] = set()

    def lay(self, paths: list[str], mounts: MountsDraft, settings: set[str], add: Callable[[str], None]) -> None:
        """The same as calling `add`, which changes `mounts` and `settings`, for each path."""
        if paths is not self._paths:
            ways = [(*links, real) for links, real in map(trace, paths)]
            self._paths, self._beneath = paths, None
            self._tops = {"", *map(_top, paths), *(_top(path) for way in ways for path in way)}
        beneath = [
            [item for item in table.items() if _top(item[0]) in self._tops] for table in (mounts.table, mounts.links)
        ]
        if beneath == self._beneath:
            for point, mount in self._added.table.items():
                mounts.add(point, *mount)
            mounts.add_links(self._added.links)
            settings |= self._settings
            return
        table, links = dict(mounts.table), dict(mounts.links)
        for path in paths:
            add(path)
        self._added.table = {point: mount for point, mount in mounts.table.items() if table.get(point) != mount}
        self._added.links = {link: target for link, target in mounts.links.items() if links.get(link) != target}
        self._beneath, self._settings = beneath, set(settings)


def _top(path: str) -> str:
    return path[1:].partition("/")[0]
