"""A plan, spelled as bwrap's options."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable

from governor._isolation.bubblewrap.abilities import Abilities
from governor._isolation.bubblewrap.mounts import (
    BLANK,
    COW,
    DEV,
    MADE_BY_BWRAP,
    ON_DISK,
    READ_ONLY,
    SEALED,
    TMPFS,
    WRITABLE,
)
from governor._isolation.bubblewrap.plan import BubblewrapPlan
from governor._isolation.bubblewrap.view import View
from governor._linux import calls

# Takes a descriptor of ours, to close in due course, and gives the number that bwrap will know it by.
PassFd = Callable[[int], str]

_LEAST_ROOT_BYTES = 64 << 10  # The root also holds the few files that Governor writes in /etc.
_SPELT = {ON_DISK: WRITABLE, COW: READ_ONLY}
_MOST_PASSED_FILES = 64
_MOST_COPIED_BYTES = 256 << 10


def options_for(plan: BubblewrapPlan, pass_fd: PassFd | None) -> list[str]:
    """Those that build the namespaces and the view. Without `pass_fd` they need no descriptor."""
    identity, abilities = plan.identity, plan.abilities
    options = ["--unshare-pid", "--unshare-ipc", "--unshare-uts", *["--unshare-net"] * plan.policy.deny_network]
    options += ["--cap-drop", "ALL"]
    if plan.policy.hostname:
        options += ["--hostname", plan.policy.hostname]
    options += ["--unshare-user", "--uid", str(identity.uid), "--gid", str(identity.gid)] * identity.is_disguised
    has_room = plan.view.tmpfs_bytes >= _MOST_PASSED_FILES * _MOST_COPIED_BYTES
    mounts, remounts = _mount_options(plan.view, abilities, pass_fd if has_room else None)
    options += mounts
    if pass_fd:
        for path, content in plan.files.items():
            fd = calls.memory_file()
            os.pwrite(fd, content, 0)
            how = "--ro-bind-data" if plan.view.shows(path) else "--file"
            options += [*_file_mode(abilities), how, pass_fd(fd), path]
    elif plan.owner and abilities.can_set_modes:  # No keeper is there to hand these folders over.
        options += [word for folder in plan.own_folders() for word in ("--chmod", "0777", folder)]
    return options + remounts


def _mount_options(view: View, abilities: Abilities, pass_fd: PassFd | None) -> tuple[list[str], list[str]]:
    """The options that build the view, and those that then make parts of it read-only, which must come last.

    With `pass_fd`, small settings are copied, at a tenth of a mount's cost, and a hidden file is an empty one.
    """
    options: list[str] = []
    read_only = ["/"] if view.is_root_read_only and view.mounts.table["/"][0] == TMPFS else []
    passed = 0
    for point, (kind, source) in view.mounts.in_order():
        can_pass = pass_fd if passed < _MOST_PASSED_FILES else None
        if kind == TMPFS:
            size_bytes = max(view.tmpfs_bytes, _LEAST_ROOT_BYTES) if point == "/" else view.tmpfs_bytes
            size_bytes = view.own_tmpfs_bytes.get(point, size_bytes)
            options += ["--size", str(size_bytes)] * abilities.can_bound_tmpfs + ["--tmpfs", point]
        elif kind == SEALED:
            options += ["--ro-bind", source, point] * bool(source) + ["--tmpfs", point]
            read_only.append(point)
        elif kind == BLANK and can_pass:
            passed += 1
            options += [*_file_mode(abilities), "--ro-bind-data", can_pass(os.open(os.devnull, os.O_RDONLY)), point]
        elif kind == BLANK:  # Binds are mounted nodev, so this one can't even be opened.
            options += ["--ro-bind", os.devnull, point]
        elif can_pass and kind == READ_ONLY and (fd := _open_to_copy(view, point, source)) is not None:
            passed += 1
            options += [*_file_mode(abilities), "--file", can_pass(fd), point]
        elif source:
            options += [f"--{_SPELT.get(kind, kind)}", source, point]
        else:
            options += [f"--{kind}", point]
            read_only += [point] * (kind == DEV)  # It is a tmpfs too, and can't be given a size.
    for link, target in view.mounts.links.items():
        if view.mounts.kind_at(link) in MADE_BY_BWRAP:
            options += ["--symlink", target, link]
    return options, [word for point in read_only for word in ("--remount-ro", point)]


def _file_mode(abilities: Abilities) -> list[str]:
    return ["--perms", "0644"] * abilities.can_set_modes


def _open_to_copy(view: View, point: str, source: str) -> int | None:
    # The resolver's settings change while a sandbox lasts, so they stay a mount.
    if point not in view.settings or point == "/etc/resolv.conf" or not view.is_private(os.path.dirname(point)):
        return None
    try:
        status = os.stat(source)
        is_small_file = stat.S_ISREG(status.st_mode) and status.st_size <= _MOST_COPIED_BYTES
        return os.open(source, os.O_RDONLY) if is_small_file else None
    except OSError:
        return None
