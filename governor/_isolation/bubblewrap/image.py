"""A box on an image: its plan, and how its helpers become the image's root.

bwrap builds the usual view on an empty root, and the keeper then puts the image's overlay in that root's place
(`_store/volume_mounts.py`). Commands live in a user namespace in which the image's users have ids of their own. A
caller who isn't root starts bwrap in that namespace. Root builds the view as itself, since only root may be able to
reach what it binds, and then only the spawner goes in.  Where the image's own user stands for the caller
(`_images/own_user.py`), the spawner's namespace has that user's ids and root's the other way round. With only one id to
map, just that user's commands go into such a namespace.

Commands with added capabilities always get a user namespace below the one that owns the view, so that those give them
no right over its mounts. With NET_ADMIN, that namespace owns their network.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from governor._isolation import seccomp
from governor._isolation.bubblewrap.draft import ViewDraft
from governor._isolation.bubblewrap.identity import Identity
from governor._isolation.bubblewrap.mounts import PROC
from governor._isolation.bubblewrap.plan import BubblewrapPlan, clients_folder, finished_plan, name_files, place_of
from governor._isolation.bubblewrap.sandbox import Bubblewrap
from governor._isolation.clients import client_files
from governor._isolation.git import git_files
from governor._isolation.host import BoxPaths, Host
from governor._isolation.owner import owner_of
from governor._isolation.syscalls import MACHINES
from governor._linux import calls, files
from governor._linux.mounting import link_inits_streams, make_root_read_only, mount_own_proc, protect_hosts_nodes
from governor._linux.namespaces import Namespaces, join
from governor._linux.network_options import bring_up_loopback, open_to_every_user
from governor._linux.user_ids import IdMap, nested_namespace, network_owned_by, new_namespace
from governor._policy import capabilities
from governor._policy.hosts import RESOLVER_SETTINGS
from governor._protocol.specs import BoxSpec, Furnishing, Image

_USUAL_PATH = b"/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_FIXED_POINTS = ("/proc", "/dev", "/sys")
# git would refuse root a repository that belongs to the image's own user.
_GIT_TRUSTS_ANY_OWNER = {b"GIT_CONFIG_COUNT": b"1", b"GIT_CONFIG_KEY_0": b"safe.directory", b"GIT_CONFIG_VALUE_0": b"*"}
_MAIN_PID = 2  # A one-off run's command is the next process after the init.
_APT_CONFIG = "/etc/apt-with-one-id.conf"
APT_WITH_ONE_ID = b'APT::Sandbox::User "root";\n'  # apt checks that it has become another user, and can't.


@dataclass(frozen=True, kw_only=True)
class ImagePlan(BubblewrapPlan):
    added: Mapping[str, bytes]
    is_lasting: bool
    furnishing: Furnishing
    capabilities: int
    tmpfs_modes: Mapping[str, int]

    def check_program(self, name: bytes, env: Mapping[bytes, bytes], folder: str) -> None:
        """Only the spawner can see the image."""

    def warnings_for(self, argv: list[bytes]) -> dict[str, str]:
        return {}


def plan_image(spec: BoxSpec, host: Host, paths: BoxPaths) -> BubblewrapPlan:
    policy, image = spec.policy, Image(**spec.image or {})
    furnishing = Furnishing.of(spec.furnishing)
    view = ViewDraft(policy, furnishing.mounts)
    ids = IdMap(*image.ids)
    identity = Identity(host.uid, host.gid)
    owner = owner_of((*policy.writable, *furnishing.bind_rw))
    if owner:
        ids = ids._replace(uid=owner[0], gid=owner[1])
    if paths.cgroup and paths.own_cgroup:
        view.show_cgroup(paths.cgroup, paths.own_cgroup)
    own = {name: value for name, _, value in (os.fsencode(pair).partition(b"=") for pair in image.env)}
    env = {b"PATH": _USUAL_PATH} | own | spec.env
    if paths.home:
        env[b"HOME"] = os.fsencode(view.add_lasting_home(paths.home))
    added = git_files(policy, spec.env, spec.home_is_given, "/etc", view.to_keep_hidden)
    hostname = policy.hostname or host.name
    added["/etc/hosts"] = name_files(identity, "/", hostname, with_hosts=not policy.deny_network)["/etc/hosts"]
    if spec.furnishing:
        added["/etc/hosts"] = _hosts_file(furnishing, with_hosts=not policy.deny_network)
    added["/etc/hostname"] = os.fsencode(hostname + "\n")
    added["/etc/resolv.conf"] = RESOLVER_SETTINGS if policy.deny_network else files.read("/etc/resolv.conf") or b""
    if not ids.others:
        added[_APT_CONFIG], env[b"APT_CONFIG"] = APT_WITH_ONE_ID, _APT_CONFIG.encode()
    for_clients = client_files(spec, clients_folder(view), env)
    if spec.certificates and b"SSL_CERT_FILE" in spec.certificates:
        added["/etc/apt/apt.conf.d/00governor"] = b'Acquire::https::CAInfo "%s";\n' % env[b"SSL_CERT_FILE"]
    if image.user_ids and ids.others and b"GIT_CONFIG_COUNT" not in env:
        env |= _GIT_TRUSTS_ANY_OWNER
    fields = {
        "env": env,
        "workdir": _workdir(view, spec, image),
        "files": for_clients,
        "added": added,
        "user_ids": image.user_ids and tuple(image.user_ids),
        "is_lasting": spec.is_lasting,
        "furnishing": furnishing,
        "capabilities": capabilities.USUAL if furnishing.capabilities is None else furnishing.capabilities,
        "tmpfs_modes": view.tmpfs_modes,
    }
    warnings = {warning: warning for warning in view.warnings}
    return finished_plan(ImagePlan, spec, host, view, identity, warnings, ids=ids, user=image.user, **fields)


def _hosts_file(furnishing: Furnishing, with_hosts: bool) -> bytes:
    names = (("localhost", "127.0.0.1"), ("localhost", "::1"), *furnishing.hosts)
    text = os.fsencode("".join(f"{address}\t{name}\n" for name, address in names))
    return text + (files.read("/etc/hosts") or b"") if with_hosts else text


def _workdir(view: ViewDraft, spec: BoxSpec, image: Image) -> str:
    """One that was chosen is a path in the image, unless it is a folder of the host's that is bound."""
    if spec.furnishing:
        return spec.folder or image.workdir or "/"
    if spec.folder:
        return place_of(view, spec.folder) or spec.folder
    bound = (place_of(view, path) for path in (spec.callers_folder, *spec.policy.writable) if path)
    return image.workdir if image.workdir not in ("", "/") else next(filter(None, bound), "/")


class InImage(Bubblewrap):
    plan: ImagePlan

    def start(self) -> None:
        ids = self.plan.ids
        user_ids = self.plan.user_ids
        assert ids
        shared = self.plan.furnishing.network_of
        if os.geteuid() == 0:
            self.namespaces["user"] = new_namespace(ids, user_ids=user_ids if user_ids and ids.others else (0, 0))
        else:
            # Only from inside the user namespace that owns a network can an ordinary user join it.
            self._user_namespace_fd = os.open(shared["owner"], os.O_RDONLY) if shared else new_namespace(ids)
            self.namespaces["user"] = self._user_namespace_fd
        super().start()

    def open(self, make_init: Callable[[Namespaces], None]) -> None:
        ids = self.plan.ids
        user_ids = self.plan.user_ids
        assert ids
        shared = self.plan.furnishing.network_of
        super().open(make_init)
        if os.geteuid() != 0:
            os.close(self.namespaces.pop("user"))  # It is the `owner` of bwrap's namespaces.
            if user_ids and ids.others:
                self.namespaces["user"] = nested_namespace(self.namespaces["owner"], ids.others, user_ids)
            elif self.plan.capabilities & ~capabilities.USUAL:
                self.namespaces["user"] = nested_namespace(self.namespaces["owner"], ids.others, (0, 0))
        if shared:
            self._replace_network(os.open(shared["net"], os.O_RDONLY))
        elif self.plan.capabilities & capabilities.NET_ADMIN and "net" in self.namespaces:
            self._replace_network(network_owned_by(self.namespaces["user"], bring_up_loopback))
        if user_ids and not ids.others:
            outer_fd = self.namespaces.get("user") or self.namespaces["owner"]
            self.namespaces["own_user"] = nested_namespace(outer_fd, 0, user_ids)
        for point, mode in self.plan.tmpfs_modes.items():
            os.fchmod(self.tmpfs_fds[point], mode)

    def _replace_network(self, fd: int) -> None:
        os.close(self.namespaces["net"])
        self.namespaces["net"] = fd

    def writable_mounts(self) -> dict[str, tuple[str | None, tuple[str, ...]]]:
        mounts = {point: one for point, one in super().writable_mounts().items() if point not in self.plan.tmpfs_modes}
        return mounts | {"/": (None, self.plan.view.mounts.mounts_on("/"))}

    def points_to_follow(self) -> list[str]:
        return ["/", *(point for point in self.plan.view.mounts.mounts_on("/") if point not in _FIXED_POINTS)]

    def added_files(self) -> Mapping[str, bytes]:
        return self.plan.added

    def enter_as_init(self, namespaces: Namespaces) -> None:
        join(namespaces)
        if self.plan.view.mounts.table["/proc"][0] == PROC:
            mount_own_proc()
            link_inits_streams(None if self.plan.is_lasting else _MAIN_PID)
            if "net" in namespaces:
                open_to_every_user()
            protect_hosts_nodes()
        if self.plan.furnishing.is_root_read_only:
            make_root_read_only()
        # With SYS_RESOURCE, a helper can read the mark of another user's process.
        calls.keep_capabilities(for_programs=0, for_us=capabilities.SYS_RESOURCE * ("owner" in namespaces))

    def enter(self, namespaces: Namespaces) -> None:
        assert self.plan.ids
        join(namespaces)
        if "user" in namespaces:
            calls.setns(namespaces["user"])
        if "own_user" in namespaces:
            self.own_users_fd = os.dup(namespaces["own_user"])
        if self.plan.ids.others:
            os.setgroups([])
        os.setgid(0)
        os.setuid(0)
        if self.plan.filter:
            seccomp.install(self.plan.filter)
        if not self.plan.ids.others and (machine := os.uname().machine) in MACHINES:
            seccomp.install(seccomp.filter_for_one_id(machine))
        calls.keep_capabilities(self.plan.capabilities, for_us=capabilities.USUAL | capabilities.SYS_RESOURCE)
