"""Putting back the mounts that a change on the host has taken from a lasting sandbox.

A mount sits on a file, not on its name. When the host saves a file by renaming another over it, as editors do, or
deletes it and makes it again, the new file shows in the sandbox with no mount on it. What was hidden could then be
read, and what was read-only inside a writable bind could be written.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Iterator, Mapping

from governor._isolation.bubblewrap.mounts import READ_ONLY, WRITABLE, Mounts, parents_of
from governor._linux.aside import aside
from governor._linux.mounting import Mounter
from governor._linux.namespaces import Namespaces
from governor._linux.waiting import Steps
from governor._policy.binds import moved
from governor._policy.links import link_out_of
from governor.errors import SandboxNotAvailable


class Mender:
    """`mounts` is the view before anything was hidden, and `to_hide` has the host's paths that must stay hidden."""

    def __init__(self, mounts: Mounts, to_hide: Iterable[str], writable_binds: Iterable[str]) -> None:
        self._mounts = mounts
        self._to_hide = sorted(to_hide)
        self._writable_binds = tuple(writable_binds)
        self._read_only = [
            point
            for point, (kind, source) in mounts.table.items()
            if kind == READ_ONLY
            and mounts.kind_at(parent := os.path.dirname(point)) == WRITABLE
            and mounts.host_path(parent) == os.path.dirname(source)
        ]

    def mend(self, namespaces: Namespaces, root: str, now_at: Mapping[str, str]) -> Steps[None]:
        """`now_at` says where an image's binds really are.

        While nothing has changed, this costs two stats for each hidden path and one for each read-only one.
        """
        exposed = list(dict.fromkeys(place for path in self._to_hide for place in self._exposed(path, root, now_at)))
        unprotected = [place for place in self._read_only if _is_writable(root + moved(place, now_at))]
        if exposed or unprotected:
            yield from aside(lambda: self._mount_again(namespaces, exposed, unprotected, now_at))

    def _exposed(self, path: str, root: str, now_at: Mapping[str, str]) -> Iterator[str]:
        """The places at which the sandbox shows the very file that the host has at this path."""
        try:
            if stat.S_ISLNK((on_host := os.lstat(path)).st_mode):
                if link_out_of(self._writable_binds, path):
                    return
                on_host = os.lstat(path := os.path.realpath(path))
        except OSError:
            return
        for place in self._mounts.places_of(path):
            try:
                if os.path.samestat(on_host, os.lstat(root + moved(place, now_at))):
                    yield place
            except (FileNotFoundError, NotADirectoryError, ProcessLookupError):
                pass  # It is in a hidden folder, or the sandbox is gone.

    def _mount_again(
        self, namespaces: Namespaces, exposed: list[str], unprotected: list[str], now_at: Mapping[str, str]
    ) -> None:
        os.umask(0)
        place = (exposed or unprotected)[0]
        try:
            mounter = Mounter(namespaces)
            above = {folder for place in (*exposed, *unprotected) for folder in parents_of(place)}
            to_pin = [folder for folder in above if folder != "/" and self._mounts.kind_at(folder) == WRITABLE]
            # The deepest come first, so that a process whose working folder is above one of them gets the mount too.
            for mount, places in (
                (mounter.cover, exposed),
                (mounter.make_read_only, unprotected),
                (mounter.pin, to_pin),
            ):
                for place in sorted((moved(place, now_at) for place in places), reverse=True):
                    try:
                        if os.path.realpath(place) == place:  # An agent's symlink must not steer a mount elsewhere.
                            mount(place)
                    except FileNotFoundError:
                        pass  # The host has just removed it again.
        except OSError as error:
            raise SandboxNotAvailable(
                f"The host has replaced {place}, and Governor could not hide or protect the new one "
                f"({error.strerror}), so nothing was run. Open another sandbox."
            ) from None


def _is_writable(path: str) -> bool:
    try:
        return not os.statvfs(path).f_flag & os.ST_RDONLY and not os.path.islink(path)
    except OSError:
        return False
