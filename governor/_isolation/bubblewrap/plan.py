"""The plan for a box under bubblewrap: its mounts, its ids, its variables and its filter."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from governor._isolation import seccomp, variables
from governor._isolation.base import SYSTEM_TEMPORARY, Plan
from governor._isolation.bubblewrap.abilities import Abilities
from governor._isolation.bubblewrap.draft import ViewDraft
from governor._isolation.bubblewrap.hints import Hints
from governor._isolation.bubblewrap.identity import Identity, identity_in
from governor._isolation.bubblewrap.mounts import DEV, READ_ONLY, WRITABLE
from governor._isolation.bubblewrap.programs import check_program
from governor._isolation.bubblewrap.view import View
from governor._isolation.clients import client_files
from governor._isolation.git import git_files
from governor._isolation.host import BoxPaths, Host
from governor._isolation.links import check_path
from governor._isolation.python import may_start_python, venv_warning
from governor._isolation.syscalls import MACHINES
from governor._linux.files import read
from governor._policy.hosts import RESOLVER_SETTINGS
from governor._protocol.specs import BoxSpec, Policy
from governor.errors import OutsideViewError, SandboxPolicyError

_HOMES = ("/home/agent", "/tmp/agent")  # The second is for when /home is bound.
_FRESH_FOLDERS = ("/workspace", "/tmp/workspace")  # The second is for when / is bound.
_HELD_BY_MOUNTS = (
    "bind_ro",
    "bind_rw",
    "tmp_bytes",
    "deny_network",
    "bind_at",
    "hide",
    "protect_git",
    "readonly_root",
    "hostname",
)
_RESOLVER_FILE = "/etc/resolv.conf"
_NAME_FILES = ("/etc/passwd", "/etc/group", "/etc/hosts")


@dataclass(frozen=True, kw_only=True)
class BubblewrapPlan(Plan):
    isolation = "bubblewrap"

    view: View
    identity: Identity
    abilities: Abilities
    filter: bytes | None

    def owner_as_shown(self) -> tuple[int, int] | None:
        return (self.identity.uid, self.identity.gid) if self.identity.is_disguised else super().owner_as_shown()

    def check_program(self, name: bytes, env: Mapping[bytes, bytes], folder: str) -> None:
        check_program(self.view, os.fsdecode(name), _search_path(env), folder)

    def warnings_for(self, argv: list[bytes]) -> dict[str, str]:
        if not may_start_python(argv):
            return {}
        warning = venv_warning(_search_path(self.env), lambda python: not self.view.hidden_part(python))
        return {"python": warning} if warning else {}

    def explain(self, output_tail: bytes, folder: str) -> list[str]:
        return Hints(self.view, self.policy, folder, _search_path(self.env)).for_output(output_tail)

    def writable_folders(self, argv: list[bytes], folder: str) -> tuple[dict[str, str], list[str]]:
        return dict(self.view.writable), list(SYSTEM_TEMPORARY)

    def own_folders(self) -> list[str]:
        """The writable folders that bwrap makes, which start out as the caller's."""
        view = self.view
        folders = {*view.mounts.parents, *view.mounts.table}
        return sorted(folder for folder in folders if view.is_private(folder) and view.is_writable(folder))


def plan_bubblewrap(spec: BoxSpec, host: Host, paths: BoxPaths, can_make_files: bool = True) -> BubblewrapPlan:
    """A bare command line can't make files, so for one the host's own passwd, group and hosts are bound."""
    policy, scratch, env = spec.policy, paths.scratch, dict(spec.env)
    view = ViewDraft(policy)
    home_links = {}
    if paths.home:
        home = view.add_lasting_home(paths.home)
        home_links = dict(variables.settings_below(variables.callers_home(spec), view.unmoved_binds))
    else:
        home = _make_home(view, spec, scratch and f"{scratch}/home")
    env[b"HOME"] = os.fsencode(home)
    view.provide("/var/tmp", scratch and f"{scratch}/var-tmp")
    fresh_folder = None
    if scratch and not policy.writable:
        fresh_folder = next(filter(view.is_private, _FRESH_FOLDERS), "/dev/shm/workspace")
        view.provide(fresh_folder, f"{scratch}/work")
    warnings = {warning: warning for warning in (*view.warnings, *variables.mend_paths(env, view))}
    if policy.readonly_root:
        view.seal_beside_binds()
    identity = identity_in(view, policy, host)
    if identity.is_disguised or identity.switch_to:
        env |= {name: os.fsencode(identity.name) for name in (b"USER", b"LOGNAME") if name in env}
    workdir = _workdir(view, spec, fresh_folder, home)
    if paths.cgroup and paths.own_cgroup:
        view.show_cgroup(paths.cgroup, paths.own_cgroup)
    files = {}
    if view.has_system and can_make_files:
        files = git_files(policy, spec.env, spec.home_is_given, "/etc", view.to_keep_hidden)
        files |= name_files(identity, home, policy.hostname or host.name, with_hosts=not policy.deny_network)
    elif view.has_system:
        for path in filter(view.is_private, _NAME_FILES):
            view.add_setting(path)

    files = {path: content for path, content in files.items() if view.is_private(path)}
    if can_make_files:
        files |= client_files(spec, clients_folder(view), env)
        for path, content in _network_files(policy, host.name, view.has_system).items():
            placed = _in_place_of(view, path, content)
            files |= placed
            if path == _RESOLVER_FILE and policy.reachable and not placed:
                raise SandboxPolicyError(
                    f"allow_hosts needs a {path} of Governor's, and a bind leaves no place for it. "
                    "Bind the files that you need from /etc, and not the whole folder."
                )
    fields = {"env": env, "workdir": workdir, "files": files, "home_links": home_links}
    return finished_plan(BubblewrapPlan, spec, host, view, identity, warnings, **fields)


def finished_plan(
    kind: type[BubblewrapPlan],
    spec: BoxSpec,
    host: Host,
    view: ViewDraft,
    identity: Identity,
    warnings: Mapping[str, str],
    **fields: Any,
) -> BubblewrapPlan:
    """Add the filter, and say what is enforced."""
    assert host.bwrap
    policy, has_filter = spec.policy, host.machine in MACHINES and sys.maxsize > 1 << 32
    gaps = {
        "tmp_bytes": None if host.bwrap.can_bound_tmpfs else host.bwrap.why_tmpfs_is_unbounded(),
        "as_owner": identity.why_not,
        "deny_syscalls": None if has_filter else "deny_syscalls needs a 64-bit Python on x86-64 or arm64.",
    }
    moot = ("tmp_bytes", "readonly_root") if view.has_image else ()
    enforced = {name: "namespace" for name in _HELD_BY_MOUNTS if getattr(policy, name) and name not in moot}
    enforced |= {"deny_syscalls": "seccomp"} if policy.deny_syscalls else {}
    return kind(
        policy=policy,
        enforced=enforced | {name: "none" for name, why in gaps.items() if why},
        warnings={**warnings, **{name: why for name, why in gaps.items() if why}},
        owner=identity.switch_to,
        view=view.finished(),
        identity=identity,
        abilities=host.bwrap,
        filter=seccomp.filter_for(host.machine, seccomp.groups_for(spec)) if has_filter else None,
        **fields,
    )


def _network_files(policy: Policy, hosts_name: str, has_system: bool) -> dict[str, bytes]:
    """With the host's own, a command would call an allowed name by a bare address, or ask a resolver out of reach."""
    files = {}
    if policy.deny_network and (has_system or policy.has_openings):
        files[_RESOLVER_FILE] = RESOLVER_SETTINGS
        files["/etc/hosts"] = _own_hosts(policy.hostname or hosts_name)
    if policy.hostname and has_system:
        files["/etc/hostname"] = f"{policy.hostname}\n".encode()
    return files


def _own_hosts(host_name: str) -> bytes:
    # git makes up no address for a commit unless the host's name has a domain.
    return f"127.0.0.1 localhost\n::1 localhost\n127.0.1.1 {host_name}.localdomain {host_name}\n".encode()


def _in_place_of(view: View, path: str, content: bytes) -> dict[str, bytes]:
    """A file of Governor's for a path at which the view may have the host's, or a link of the host's."""
    real = view.real(path)
    covers_hosts = view.mounts.kind_at(real) in (READ_ONLY, WRITABLE) and os.path.isfile(view.on_host(real))
    return {real: content} if covers_hosts or view.is_private(real) else {}


def clients_folder(view: View) -> str:
    """The sandbox's own /dev is read-only, is in no snapshot, and is there with an image too."""
    if view.mounts.kind_at("/dev/governor") == DEV:
        return "/dev/governor"
    return next(filter(view.is_private, ("/etc/governor", "/tmp/.governor")), "/dev/shm/.governor")


def _make_home(view: ViewDraft, spec: BoxSpec, on_disk: str | None) -> str:
    home = os.fsdecode(spec.env.get(b"HOME", b""))
    check_path("HOME", home, spec.policy.writable)
    # A HOME that the caller gave or bound is kept. An inherited one is not, as binds below it would fill it.
    if not home.startswith("/") or not (spec.home_is_given or _is_bound(view, home)):
        place = place_of(view, home) if home.startswith("/") else None
        home = place or next(filter(view.is_private, _HOMES), "/dev/shm/agent")
    if view.provide(home, on_disk):
        for below, path in variables.settings_below(variables.callers_home(spec), view.unmoved_binds):
            link = f"{view.real(home).rstrip('/')}/{below}"
            if link != path and view.is_private(link) and link not in view.mounts.parents:
                view.mounts.add_links({link: path})
    return home


def _workdir(view: ViewDraft, spec: BoxSpec, fresh_folder: str | None, home: str) -> str:
    """Unless one was chosen: a fresh one if any, else the caller's if it is bound, the first writable bind, or HOME."""
    folder = spec.folder
    check_path("The working folder", folder, spec.policy.writable)
    if folder is None:
        places = (place_of(view, path) for path in (spec.callers_folder, *spec.policy.writable) if path)
        return fresh_folder or next(filter(None, places), home)
    if _is_bound(view, folder) or (view.is_private(folder) and (folder in view.mounts.table or folder in view.folders)):
        return folder
    if place := place_of(view, folder):
        return place
    try:
        view.require(folder, "The working folder")
    except OutsideViewError as error:
        raise SandboxPolicyError(str(error)) from None
    raise SandboxPolicyError(f"The working folder {folder} is not a folder in the sandbox. Name another.")


def name_files(identity: Identity, home: str, host_name: str, with_hosts: bool) -> dict[str, bytes]:
    """They give the sandbox a user and a host name without showing it the host's."""
    user, uid, gid = identity.name, identity.uid, identity.gid
    hosts = _own_hosts(host_name)
    return {
        "/etc/passwd": os.fsencode(f"{user}:x:{uid}:{gid}:{user}:{home}:/bin/sh\n"),
        "/etc/group": os.fsencode(f"{user}:x:{gid}:\n"),
        "/etc/hosts": hosts + (read("/etc/hosts") or b"") if with_hosts else hosts,
    }


def _search_path(env: Mapping[bytes, bytes]) -> str:
    return os.fsdecode(env.get(b"PATH", b"/bin:/usr/bin"))


def _is_bound(view: View, folder: str) -> bool:
    return os.path.isdir(view.on_host(folder)) and not view.hidden_part(folder)


def place_of(view: View, host_folder: str) -> str | None:
    """Where a folder of the host's is in the sandbox, by the name given if that leads there."""
    if not os.path.isdir(host_folder):
        return None
    real = os.path.realpath(host_folder)
    if _is_bound(view, host_folder) and view.on_host(host_folder) == real:
        return host_folder
    return next(iter(view.mounts.places_of(real)), None)
