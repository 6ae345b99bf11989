"""Working out a view from a policy, and refusing a policy that can have none."""

from __future__ import annotations

import os
import stat
from collections.abc import Sequence

from governor._isolation.bubblewrap import hiding, repositories
from governor._isolation.bubblewrap.mounts import (
    COW,
    DEV,
    DEVICES,
    ON_DISK,
    PROC,
    READ_ONLY,
    SEALED,
    TMPFS,
    WRITABLE,
    MountsDraft,
    parents_of,
)
from governor._isolation.bubblewrap.view import View
from governor._isolation.git import linked_worktree
from governor._isolation.links import check_binds
from governor._isolation.system_files import HARDWARE, system_files
from governor._policy.binds import SYSTEM_BINDS, holds
from governor._policy.links import trace
from governor._protocol.specs import Mount, Policy
from governor._state.location import subfolder
from governor.errors import SandboxPolicyError

# bwrap reads the whole mount table again for each bind, so 500 take half a second and 1,000 four times as long.
MOST_MOUNTS = 500
_DEFAULT_TMPFS_BYTES = 1 << 30  # For a policy that gives neither tmp_bytes nor memory_bytes.
_CGROUPS = "/sys/fs/cgroup"
# An image may have programs in the homes of its own users, so a lasting HOME covers none of those.
_LASTING_HOMES = ("/home/governor", "/tmp/governor-home", "/dev/shm/governor-home")


class ViewDraft(View):
    mounts: MountsDraft
    settings: set[str]
    writable: dict[str, str]
    own_tmpfs_bytes: dict[str, int]

    def __init__(self, policy: Policy, more_mounts: Sequence[Mount] = ()) -> None:
        check_binds(policy)
        memory_bytes = policy.memory_bytes
        size_bytes = policy.tmp_bytes or (max(1, memory_bytes // 2) if memory_bytes else _DEFAULT_TMPFS_BYTES)
        self.tmpfs_bytes = size_bytes
        self.own_tmpfs_bytes = {}
        self.tmpfs_modes = {"/dev/shm": 0o1777}
        self.has_image = policy.image is not None
        self.is_root_read_only = policy.readonly_root and not self.has_image
        mounts = self.mounts = MountsDraft()
        self.folders: list[str] = []  # Empty private folders that are not mounts.
        self.settings = set()
        self.warnings: list[str] = []
        for point, kind in (("/proc", PROC), ("/dev", DEV), ("/dev/shm", TMPFS)):
            mounts.add(point, kind)
        mounts.add(*("/sys", SEALED) if self.has_image else ("/tmp", TMPFS))

        # The writable ones come last, so that a path in both lists is writable.
        binds = dict.fromkeys(policy.bind_ro, READ_ONLY) | dict.fromkeys(policy.bind_rw, WRITABLE)
        binds |= dict.fromkeys(policy.bind_cow, COW)
        moved = {os.path.normpath(path): place for path, place in policy.bind_at}
        if self.has_image:  # Each bind is at the path that it was given by, with none of the host's symlinks.
            binds = {path: kind for path, kind in binds.items() if path not in SYSTEM_BINDS or path in moved}
            binds |= dict.fromkeys(filter(os.path.exists, HARDWARE), READ_ONLY)
            moved = {os.path.normpath(path): path for path in binds} | moved
        self.unmoved_binds = [path for path in binds if os.path.normpath(path) not in moved]
        for path in sorted(self.unmoved_binds, key=lambda path: binds[path] != READ_ONLY):
            self._bind(path, binds[path])
        self.has_system = self.shows("/usr")
        if self.has_system:
            self._add_system(with_resolver=not policy.deny_network)
        if moved:
            kinds = {os.path.normpath(path): kind for path, kind in sorted(binds.items(), key=_is_writable)}
            self._move([(path, kinds[path], place) for path, place in moved.items()])
        for mount in sorted(more_mounts, key=lambda mount: mount.point.count("/")):
            self._add_mount(mount)

        writable = (*policy.bind_rw, *(mount.source for mount in more_mounts if mount.kind == "rw"))
        checkouts = [os.path.realpath(path) for path in writable] if policy.protect_git else []
        repositories.bring_git_folders(mounts, checkouts)
        for common, _ in filter(None, map(linked_worktree, map(os.path.realpath, policy.bind_cow))):
            if common not in mounts.table:
                mounts.add(common, COW, common)
        mounts.drop_needless_binds()
        self._check_cow_folders()
        self.writable = {source: point for point, (kind, source) in mounts.table.items() if kind == WRITABLE}
        self._warn_of_devices(policy.bind_ro)
        self.protected = repositories.protect(mounts, checkouts)
        self._cover_lasting_homes()
        self.before_hiding = mounts.finished()
        self.hidden, self.to_keep_hidden = hiding.hide(mounts, policy) if policy.hide else (set(), set())
        self._check_size()

    def finished(self) -> View:
        """A copy that can only be read."""
        view = View()
        vars(view).update({name: getattr(self, name) for name in View.__annotations__})
        view.mounts, view.settings, view.writable = (
            self.mounts.finished(),
            frozenset(self.settings),
            dict(self.writable),
        )
        return view

    def add_setting(self, path: str) -> None:
        if path not in self.mounts.table and self.hidden_part(path):
            point = self._bind(path, READ_ONLY)
            self.settings.add(point)

    def provide(self, folder: str, on_disk: str | None = None) -> bool:
        """Make a private, writable folder. False if something of the host's is in the way."""
        folder = os.path.normpath("/" + folder.lstrip("/"))
        if not self.is_private(folder) or not self.is_private(self.real(folder)):
            return False
        if not self.mounts.links.keys().isdisjoint((folder, *parents_of(folder))):
            folder = self.real(folder)
        if folder in self.mounts.table:
            return self.is_writable(folder)
        if on_disk:
            self.mounts.add(folder, ON_DISK, on_disk)
            self.writable[on_disk] = folder
        elif self.is_root_read_only and self.mounts.point_over(folder) == "/":
            self.mounts.add(folder, TMPFS)
        else:
            self.folders.append(folder)
            self.mounts.parents.update((folder, *parents_of(folder)))
        return True

    def add_lasting_home(self, source: str) -> str:
        """Returns its place. Nothing is mounted below that, since bwrap would follow the agent's symlinks there."""
        for place in _LASTING_HOMES:
            if self.is_private(place) and place not in self.mounts.parents and place not in self.mounts.links:
                self.mounts.add(place, WRITABLE, source)
                self.writable[source] = place
                return place
        raise SandboxPolicyError(f"The binds leave no place for the lasting home. Keep them off {_LASTING_HOMES[0]}.")

    def seal_beside_binds(self) -> None:
        """What is written beside a bind is lost, and in /tmp or /var/tmp a read-only root doesn't prevent that."""
        mounts = self.mounts
        in_use = {path for folder in self.folders for path in (folder, *parents_of(folder))}
        for point, (kind, _) in list(mounts.table.items()):
            parent = os.path.dirname(point)
            is_scratch = kind in (WRITABLE, COW) and self.is_private(parent) and self.is_writable(parent)
            if is_scratch and parent not in mounts.table and parent not in in_use:
                mounts.add(parent, SEALED)

    def show_cgroup(self, folder: str, at: str) -> None:
        """Let a runtime read its limits, which it finds by joining /proc/self/cgroup to the first cgroup2 mount.

        So the whole tree is mounted, to be listed in mountinfo, and then covered but for the run's own folder.
        """
        if holds(_CGROUPS, folder) and (self.has_image or (self.has_system and self.is_private(_CGROUPS))):
            self.mounts.add(_CGROUPS, SEALED, _CGROUPS)
            self.mounts.add(at, READ_ONLY, folder)

    def _bind(self, path: str, kind: str) -> str:
        links, real = trace(path)
        if links and path.startswith("/etc/") and not real.startswith(("/etc/", "/usr/")) and self.is_private(path):
            self.mounts.add(path, kind, real)  # As for resolv.conf, which must not bring a piece of /run with it.
            return path
        self.mounts.add_links(links)
        self.mounts.add(real, _for_source(kind, real), real)
        return real

    def _add_system(self, with_resolver: bool) -> None:
        paths, links = system_files()
        for path in paths:
            self.add_setting(path)
        if with_resolver and os.path.exists("/etc/resolv.conf"):
            self.add_setting("/etc/resolv.conf")
        self.mounts.add_links(links)

    def _move(self, moves: list[tuple[str, str, str]]) -> None:
        taken: dict[str, str] = {}
        for path, kind, place in sorted(moves, key=lambda move: os.path.normpath(move[2]).count("/")):
            source = os.path.realpath(path)
            point = self._point_for(place, source)
            if taken.setdefault(point, source) != source:
                raise SandboxPolicyError(f"bind_at puts both {taken[point]} and {source} at {point}. Move one of them.")
            self._check_mount_point(point, source)
            for setting in [setting for setting in self.settings if holds(point, setting)]:
                self.settings.remove(setting)
                self.mounts.table.pop(setting, None)
            self.mounts.add(point, _for_source(kind, source), source)

    def _add_mount(self, mount: Mount) -> None:
        """Unlike `bind_at`, it has bwrap make a missing mount point in a writable bind."""
        point = self._point_for(mount.point, mount.source or "a tmpfs")
        if self.mounts.kind_at(point) == PROC or point == "/":
            raise SandboxPolicyError(f"Nothing can be mounted at {point}. Choose a path such as /workspace.")
        if mount.kind != "tmpfs":
            self.mounts.add(point, READ_ONLY if mount.kind == "ro" else WRITABLE, os.path.realpath(mount.source))
            return
        self.mounts.add(point, TMPFS)
        self.tmpfs_modes[point] = mount.mode
        if mount.size_bytes:
            self.own_tmpfs_bytes[point] = mount.size_bytes

    def _point_for(self, place: str, source: str) -> str:
        links, point = trace(place, self._read_link_in_view)
        for link in links:
            if self.mounts.kind_at(link) in (WRITABLE, COW) and not holds(self.mounts.point_over(link), point):
                raise SandboxPolicyError(
                    f"bind_at: {link} is a symlink that leads out of a writable bind, so an agent may have made "
                    f"it. If you do mean to put {source} at {point}, give that path. Otherwise remove the link."
                )
        return point

    def _read_link_in_view(self, path: str) -> str:
        return self.mounts.links.get(path) or os.readlink(self.mounts.host_path(path) or "")

    def _check_mount_point(self, point: str, source: str) -> None:
        """bwrap would make a missing one, and so leave it on the host, or fail to."""
        if self.mounts.kind_at(point) == PROC or point == "/":
            raise SandboxPolicyError(f"bind_at can't put {source} at {point}. Choose a path such as /workspace.")
        under, is_folder = self.mounts.host_path(point), os.path.isdir(source)
        if under and (not os.path.exists(under) or os.path.isdir(under) != is_folder):
            raise SandboxPolicyError(
                f"bind_at: {point} is inside another bind, so {under} must be an existing "
                f"{'folder' if is_folder else 'file'} for {source} to cover. Create it, or choose another path."
            )

    def _warn_of_devices(self, paths: tuple[str, ...]) -> None:
        for path in paths:
            if path.startswith("/dev") and self.mounts.kind_at(self.real(path)) == READ_ONLY and _has_devices(path):
                self.warnings.append(
                    f"A device can't be opened through a read-only bind, even to read. Move {path} to bind_rw (--rw)."
                )

    def _cover_lasting_homes(self) -> None:
        """They hold other checkouts' logins, and a bind such as ~/.local has them by accident."""
        folder = subfolder("homes")
        if os.path.isdir(folder):
            for place in self.mounts.places_of(os.path.realpath(folder)):
                if place not in self.mounts.table and self.mounts.kind_at(place) in (READ_ONLY, WRITABLE):
                    self.mounts.cover(place, SEALED)

    def _check_cow_folders(self) -> None:
        folders = [source for kind, source in self.mounts.table.values() if kind == COW]
        for at, folder in enumerate(folders):
            if any(holds(other, folder) or holds(folder, other) for other in folders[:at]):
                raise SandboxPolicyError(f"bind_cow would have two copies of files in {folder}. Bind them only once.")

    def _check_size(self) -> None:
        mounts = (kind for point, (kind, _) in self.mounts.table.items() if point not in self.settings)
        count = sum(kind not in (TMPFS, PROC, DEV) for kind in mounts)
        if count > MOST_MOUNTS:
            raise SandboxPolicyError(
                f"The policy's binds and hidden paths take {count} mounts, and a sandbox may have {MOST_MOUNTS}. "
                "Bind or hide the folders that hold them instead."
            )


def _is_writable(bind: tuple[str, str]) -> bool:
    return bind[1] != READ_ONLY


def _for_source(kind: str, source: str) -> str:
    return DEVICES if kind == WRITABLE and holds("/dev", source) and not source.startswith("/dev/shm") else kind


def _has_devices(path: str) -> bool:
    mode = os.stat(path).st_mode
    is_folder_of_them = stat.S_ISDIR(mode) and _for_source(WRITABLE, os.path.realpath(path)) == DEVICES
    return stat.S_ISCHR(mode) or stat.S_ISBLK(mode) or is_folder_of_them
