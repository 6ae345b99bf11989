"""Finding every user's state folders, for root. Only a folder's owner and identity are read, never its contents.

A folder is found in one of three ways: at its usual place for each account, from the environment of a live helper or
service that uses it, or because the service has seen it before.
"""

from __future__ import annotations

import os
import pwd
import stat
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from governor._linux.files import read
from governor._operator.state_folders.errands import Errands
from governor._operator.state_folders.location import MountNamespace, StateLocation, account
from governor._state.location import state_dir, usual_state_dir
from governor._text.names import KEEPER_NAME, TEMPLATE_NAME

MOST_FOLDERS = 16  # This bound is for each user.
_PATIENCE_S = 2
_VARIABLES = ("GOVERNOR_STATE_DIR", "HOME", "XDG_STATE_HOME")


class _Witness(NamedTuple):
    """A process that uses a state folder, or whose children may."""

    view: MountNamespace
    groups: list[int]
    is_helper: bool


class Found(NamedTuple):
    sites: list[StateLocation]
    troubles: dict[int, str]  # For each uid whose list of folders may be incomplete, this says why.


class Discovery:
    def __init__(self) -> None:
        # Each user is searched on a thread, because a stat can hang, as in a home on a dead file server.
        self._errands: Errands[int, list[StateLocation]] = Errands(_PATIENCE_S)

    def find(self, remembered: Iterable[tuple[int, str]] = ()) -> Found:
        paths: dict[int, list[str]] = {}
        for uid, path in (*_usual_folders(), *remembered):
            paths.setdefault(uid, []).append(path)
        witnesses = _witnesses()
        uids = sorted(paths.keys() | witnesses.keys())
        answers = self._errands.run(
            {uid: partial(_sites_of, uid, paths.get(uid, []), witnesses.get(uid, [])) for uid in uids}
        )
        found = Found([], {})
        for uid in uids:
            sites = answers.get(uid, TimeoutError("no answer"))
            if isinstance(sites, Exception):
                found.troubles[uid] = f"The state folders of uid {uid} can't be looked for: {sites}."
                continue
            found.sites.extend(sites[:MOST_FOLDERS])
            if len(sites) > MOST_FOLDERS:
                found.troubles[uid] = f"Only {MOST_FOLDERS} of {sites[0].user}'s {len(sites)} state folders are read."
        return found


def _usual_folders() -> Iterator[tuple[int, str]]:
    yield from ((0, state_dir()), (0, usual_state_dir(0, {}, bool)))
    for entry in pwd.getpwall():
        if entry.pw_uid != 0:
            yield entry.pw_uid, os.path.join(entry.pw_dir, ".local/state/governor")
    for name in os.listdir("/var/tmp") if os.path.isdir("/var/tmp") else ():
        if name.startswith("governor-") and name.removeprefix("governor-").isdigit():
            try:
                owner = os.lstat(f"/var/tmp/{name}").st_uid
            except OSError:
                continue
            if name == f"governor-{owner}":
                yield owner, f"/var/tmp/{name}"


def _witnesses() -> dict[int, list[_Witness]]:
    """Return the processes whose environment may name a state folder, by uid and oldest first.

    They are Governor's helpers, and the main processes of services, which may start runs now and then.
    """
    by_uid: dict[int, list[_Witness]] = {}
    our_pids = _link("/proc/self/ns/pid")
    for pid in filter(str.isdigit, os.listdir("/proc") if our_pids else ()):
        name, _, rest = (read(f"/proc/{pid}/stat") or b"").partition(b"(")[2].rpartition(b")")
        figures = rest.split()
        is_helper = name in (TEMPLATE_NAME, KEEPER_NAME)
        # In a container's or a sandbox's PID namespace, the pids in a state folder would mean other processes.
        if not figures or not (is_helper or figures[1] == b"1") or _link(f"/proc/{pid}/ns/pid") != our_pids:
            continue
        status = dict(line.partition(b":")[::2] for line in (read(f"/proc/{pid}/status") or b"").splitlines())
        if b"Groups" in status:
            uid, gid = (int(status[key].split()[1]) for key in (b"Uid", b"Gid"))
            groups = [gid, *map(int, status[b"Groups"].split())]
            by_uid.setdefault(uid, []).append(_Witness(MountNamespace(int(figures[19]), int(pid)), groups, is_helper))
    return {uid: sorted(witnesses) for uid, witnesses in by_uid.items()}


def _sites_of(uid: int, paths: list[str], witnesses: list[_Witness]) -> list[StateLocation]:
    """Return a user's state folders, each once.

    A path in the host's own mount tree is preferred, because a path through a process's tree ends with that process.
    """
    usual_trees = {_link("/proc/1/ns/mnt"), _link("/proc/self/ns/mnt")}
    ways: list[tuple[str, MountNamespace | None, _Witness | None]] = []
    seen = set()
    for witness in witnesses:
        tree, variables = _link(f"/proc/{witness.view.pid}/ns/mnt"), _variables(witness.view.pid)
        if tree is None or (case := (tree, witness.is_helper, *sorted(variables.items()))) in seen:
            continue
        seen.add(case)
        view = None if tree in usual_trees else witness.view
        path = variables.get("GOVERNOR_STATE_DIR") or usual_state_dir(uid, variables, partial(_owns, uid, view))
        if os.path.isabs(path):
            ways.append((path, view, witness))
    ways += [(path, None, None) for path in paths]
    sites: dict[object, StateLocation] = {}
    for path, view, source in sorted(ways, key=lambda way: way[1] is not None):
        if (named := _identify(uid, path, view, source)) and named[0] not in sites:
            user, groups = account(uid)
            sites[named[0]] = StateLocation(uid, user, path, named[1], source.groups if source else groups, view)
    return list(sites.values())


def _identify(uid: int, path: str, view: MountNamespace | None, witness: _Witness | None) -> tuple[object, str] | None:
    """Return the folder's present identity and its `StateLocation.key`, or None if the user has no folder there."""
    try:
        found = os.stat(_through(view, path))
    except PermissionError:  # A file server may refuse root and yet admit the user.
        return path, path
    except OSError:
        return (f"missing {path}",) * 2 if witness and witness.is_helper else None
    if found.st_uid != uid or not stat.S_ISDIR(found.st_mode):
        return None
    identity = (found.st_dev, found.st_ino)
    if view is None or (os.path.exists(path) and os.stat(path).st_ino == found.st_ino):
        return identity, os.path.realpath(path)
    return identity, f"{path} {found.st_dev}:{found.st_ino}"


def _owns(uid: int, view: MountNamespace | None, path: str) -> bool:
    try:
        return os.path.isabs(path) and os.stat(_through(view, path)).st_uid == uid
    except OSError:
        return False


def _through(view: MountNamespace | None, path: str) -> str:
    return path if view is None else f"/proc/{view.pid}/root{path}"


def _variables(pid: int) -> dict[str, str]:
    try:
        with open(f"/proc/{pid}/environ", "rb") as file:
            pairs = (os.fsdecode(line).partition("=") for line in file.read().split(b"\0"))
    except OSError:
        return {}
    return {name: value for name, _, value in pairs if name in _VARIABLES}


def _link(path: str) -> str | None:
    try:
        return os.readlink(path)
    except OSError:
        return None
