"""The bwrap command line for a policy, with the checks that must pass before it runs."""

from __future__ import annotations

import errno
import os

from governor._isolation import variables
from governor._isolation.bubblewrap import options
from governor._isolation.bubblewrap.abilities import Abilities
from governor._isolation.bubblewrap.hints import Hints
from governor._isolation.bubblewrap.identity import Identity
from governor._isolation.bubblewrap.view import View
from governor._isolation.git import git_files
from governor._isolation.links import check_path
from governor._isolation.python import venv_warning
from governor._kernel import calls
from governor._kernel.files import read
from governor._kernel.program import candidates, interpreter_of, missing_interpreter
from governor.errors import OutsideViewError, SandboxPolicyError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from governor._isolation.bubblewrap.options import PassFd
    from governor._protocol.specs import Policy

_HOMES = ("/home/agent", "/tmp/agent")  # The second is for when /home is bound.
_FRESH_FOLDERS = ("/workspace", "/tmp/workspace")  # The second is for when / is bound.
_HELD_BY_MOUNTS = ("bind_ro", "bind_rw", "tmp_bytes", "deny_network", "bind_at", "hide", "protect_git", "readonly_root")
_MOST_INTERPRETERS = 5
# Copying the settings is bwrap's work, under the agent's limits. A policy with less room than this gets mounts.
_FILES_TO_COPY = 2 * options.MOST_PASSED_FILES
_BYTES_TO_COPY = options.MOST_PASSED_FILES * options.MOST_COPIED_BYTES


class Command:
    """`scratch` is a host folder with `home`, `var-tmp` and `work` in it, which put those places on disk."""

    def __init__(
        self,
        policy: Policy,
        env: dict[bytes, bytes],
        home_is_given: bool,
        scratch: str | None = None,
        abilities: Abilities | None = None,
    ) -> None:
        self._policy = policy
        self._abilities = abilities or Abilities()
        self.view = view = View(policy)
        self.env = dict(env)
        self._git_files = git_files(policy, env, home_is_given, "/etc", view.to_keep_hidden)
        self.folder = "/"
        self.home = self._make_home(home_is_given, scratch and f"{scratch}/home")
        view.provide("/var/tmp", scratch and f"{scratch}/var-tmp")
        self._fresh_folder: str | None = None
        if scratch and not policy.bind_rw:
            self._fresh_folder = next(filter(view.is_private, _FRESH_FOLDERS), "/dev/shm/workspace")
            view.provide(self._fresh_folder, f"{scratch}/work")
        variables.mend_paths(self.env, view)
        if policy.readonly_root:
            view.seal_beside_binds()
        self.identity = Identity(view, policy.as_owner, policy.bind_rw)
        if self.identity.is_changed:
            self.env |= {name: os.fsencode(self.identity.name) for name in (b"USER", b"LOGNAME") if name in env}

    def enforced(self) -> tuple[dict[str, str], dict[str, str]]:
        """What holds each of the policy's fields, and the warnings to give, by field or by their own text."""
        enforced = {name: "namespace" for name in _HELD_BY_MOUNTS if getattr(self._policy, name)}
        warnings = {warning: warning for warning in self.view.warnings}
        if not self._abilities.can_bound_tmpfs:
            enforced["tmp_bytes"], warnings["tmp_bytes"] = "none", self._abilities.why_tmpfs_is_unbounded()
        if self.identity.why_not:
            enforced["as_owner"], warnings["as_owner"] = "none", self.identity.why_not
        return enforced, warnings

    def python_warning(self) -> str | None:
        return venv_warning(self._search_path(), lambda python: not self.view.hidden_part(python))

    def explain(self, output_tail: bytes, folder: str) -> list[str]:
        return Hints(self.view, self._policy, folder, self._search_path()).for_output(output_tail)

    def start_in(self, folder: str | None, callers_folder: str | None) -> None:
        """Without a folder: a fresh one if any, else the caller's if it is bound, the first writable bind, or HOME."""
        check_path("The working folder", folder, self._policy.bind_rw)
        if folder is None:
            choices = filter(None, [callers_folder, *self._policy.bind_rw])
            self.folder = self._fresh_folder or next(filter(None, map(self._place_of, choices)), self.home)
        elif self._is_private_folder(folder) or self._is_bound(folder):
            self.folder = folder
        elif place := self._place_of(folder):
            self.folder = place
        else:
            try:
                self.view.require(folder, "The working folder")
            except OutsideViewError as error:
                raise SandboxPolicyError(str(error)) from None
            raise SandboxPolicyError(f"The working folder {folder} is not a folder in the sandbox. Name another.")

    def check_program(self, name: bytes, depth: int = 0) -> None:
        """Raise unless the program, its symlinks and its interpreter are all in view."""
        view, paths = self.view, self._candidates(os.fsdecode(name))
        # PATH's folders outside the view don't exist in there. A broken link in one that does is an error to report.
        path = next((path for path in paths if not view.hidden_part(os.path.dirname(path))), None)
        path = path or next((path for path in paths if not view.hidden_part(path)), paths[0])
        hint = ", or use policy.with_python()" if os.path.basename(path).startswith("python") else ""
        view.require(path, "The interpreter" if depth else "The program", hint)
        words = interpreter_of(view.on_host(path)) if depth < _MOST_INTERPRETERS else []
        if words:
            if not os.path.exists(view.on_host(interpreter := os.path.join(self.folder, words[0]))):
                raise missing_interpreter(words[0], os.fsdecode(name))
            self.check_program(os.fsencode(interpreter), depth + 1)
        if len(words) == 2 and os.path.basename(words[0]) == "env":
            try:
                self.check_program(os.fsencode(words[1]), depth + 1)
            except OutsideViewError:
                raise
            except OSError:
                pass  # It is nowhere, and env will say so just as it does outside.

    def own_files(self) -> dict[str, bytes]:
        """Files made for the sandbox, so that it has a user and a host name without seeing the host's."""
        if not self.view.has_system:
            return {}
        user, uid, gid, host = self.identity.name, self.identity.uid, self.identity.gid, os.uname().nodename
        # git makes up no address for a commit unless the host's name has a domain.
        hosts = f"127.0.0.1 localhost\n::1 localhost\n127.0.1.1 {host}.localdomain {host}\n".encode()
        files = self._git_files | {
            "/etc/passwd": os.fsencode(f"{user}:x:{uid}:{gid}:{user}:{self.home}:/bin/sh\n"),
            "/etc/group": os.fsencode(f"{user}:x:{gid}:\n"),
            "/etc/hosts": hosts if self._policy.deny_network else hosts + (read("/etc/hosts") or b""),
        }
        return {path: content for path, content in files.items() if self.view.is_private(path)}

    def own_folders(self) -> list[str]:
        """The writable folders that bwrap makes, which start out as the caller's."""
        view = self.view
        folders = {*view.mounts.parents, *view.mounts.table}
        return sorted(folder for folder in folders if view.is_private(folder) and view.is_writable(folder))

    def arguments(self, new_session: bool, pass_fd: PassFd | None = None, is_holder: bool = False) -> list[str]:
        """All that goes between `bwrap` and `--`. Without `pass_fd` it needs no descriptor, and lacks `own_files`.

        A lasting sandbox's holder runs nothing of the agent's, so it keeps the caller's ids and stays in the root.
        """
        arguments = ["--unshare-pid", "--unshare-ipc", "--unshare-uts"]
        arguments += ["--unshare-net"] * self._policy.deny_network + ["--new-session"] * new_session
        arguments += ["--die-with-parent", "--cap-drop", "ALL", *self.identity.options(with_setpriv=not is_holder)]
        mounts, remounts = options.mount_options(self.view, self._abilities, pass_fd if self._has_room() else None)
        arguments += mounts
        if pass_fd:
            for path, content in self.own_files().items():
                number = pass_fd(fd := calls.memory_file())
                os.pwrite(fd, content, 0)
                arguments += [*options.file_mode(self._abilities), "--file", number, path]
        elif self.identity.switch_to and self._abilities.can_set_modes:  # No keeper is there to hand them over.
            arguments += [word for folder in self.own_folders() for word in ("--chmod", "0777", folder)]
        return [*arguments, *remounts, "--chdir", "/" if is_holder else self.folder]

    def _make_home(self, is_given: bool, on_disk: str | None) -> str:
        home = os.fsdecode(self.env.get(b"HOME", b""))
        check_path("HOME", home, self._policy.bind_rw)
        callers_home = home if home.startswith("/") and not is_given else variables.home_of_user()
        # A HOME that the caller gave or bound is kept. An inherited one is not, as binds below it would fill it.
        if not home.startswith("/") or not (is_given or self._is_bound(home)):
            place = self._place_of(home) if home.startswith("/") else None
            home = place or next(filter(self.view.is_private, _HOMES), "/dev/shm/agent")
        self.env[b"HOME"] = os.fsencode(home)
        if self.view.provide(home, on_disk):
            self._link_settings(self.view.real(home), callers_home)
        return home

    def _link_settings(self, home: str, callers_home: str) -> None:
        view = self.view
        for below, path in variables.settings_below(callers_home, view.unmoved_binds):
            link = f"{home.rstrip('/')}/{below}"
            if link != path and view.is_private(link) and link not in view.mounts.parents:
                view.mounts.add_links({link: path})

    def _candidates(self, name: str) -> list[str]:
        """As `candidates`, by the paths of the sandbox."""
        folders = [""] if "/" in name else self._search_path().split(":")
        paths, refusal = [], errno.ENOENT
        for path in (os.path.join(self.folder, folder, name) for folder in folders):
            try:
                next(candidates(os.fsencode(self.view.on_host(path)), {}))
                paths.append(path)
            except OSError as error:
                if "/" in name or os.path.exists(self.view.on_host(path)):
                    refusal = error.errno or refusal
        if not paths:
            raise OSError(refusal, os.strerror(refusal), name)
        return paths

    def _has_room(self) -> bool:
        policy = self._policy
        sizes = (policy.fsize_bytes, self.view.tmpfs_bytes)
        has_bytes = all(size_bytes is None or size_bytes >= _BYTES_TO_COPY for size_bytes in sizes)
        return has_bytes and (policy.nofile is None or policy.nofile >= _FILES_TO_COPY)

    def _search_path(self) -> str:
        return os.fsdecode(self.env.get(b"PATH", b"/bin:/usr/bin"))

    def _is_bound(self, folder: str) -> bool:
        return os.path.isdir(self.view.on_host(folder)) and not self.view.hidden_part(folder)

    def _is_private_folder(self, folder: str) -> bool:
        view = self.view
        return view.is_private(folder) and (folder in view.mounts.table or folder in view.folders)

    def _place_of(self, host_folder: str) -> str | None:
        """Where a folder of the host's is in the sandbox, by the name given if that leads there."""
        if not os.path.isdir(host_folder):
            return None
        real = os.path.realpath(host_folder)
        if self._is_bound(host_folder) and self.view.on_host(host_folder) == real:
            return host_folder
        return next(iter(self.view.mounts.places_of(real)), None)
