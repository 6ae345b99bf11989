"""The bwrap command line for a policy, with the checks that must pass before it runs."""

from __future__ import annotations

import os
import pwd

from governor._isolation.bubblewrap.view import View, trace
from governor._kernel.files import read
from governor._kernel.program import candidates, interpreter_of, missing_interpreter
from governor.errors import OutsideViewError, SandboxPolicyError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HOMES = ("/home/agent", "/tmp/agent")  # the second is for when /home is bound
_FRESH_FOLDERS = ("/workspace", "/tmp/workspace")  # The second is for when / is bound.
_MOST_INTERPRETERS = 5


class Command:
    """`scratch` is a host folder with `home`, `var-tmp` and `work` in it, which put those places on disk."""

    def __init__(
        self, policy: dict[str, Any], env: dict[bytes, bytes], home_is_given: bool, scratch: str | None = None
    ) -> None:
        self._policy = policy
        self.view = View(policy)
        self.env = dict(env)
        self.folder = "/"
        self._private_folders: list[str] = []
        home = os.fsdecode(env.get(b"HOME", b""))
        # A HOME that the caller gave or bound is kept. An inherited one is not, as binds below it would fill it.
        if not home.startswith("/") or not (home_is_given or self._is_bound(home)):
            home = next(filter(self.view.is_private, _HOMES), "/dev/shm/agent")
        self.home = home
        self.env[b"HOME"] = os.fsencode(home)
        self._fresh_folder: str | None = None
        if scratch:
            self._put_on_disk(scratch)
        self._provide(home)
        if (temporary := os.fsdecode(env.get(b"TMPDIR", b""))).startswith("/"):
            self._provide(temporary)

    def start_in(self, folder: str | None, callers_folder: str | None) -> None:
        """Without a folder: a fresh one if any, else the caller's if it is bound, the first writable bind, or HOME."""
        if folder is None and self._fresh_folder:
            folder = self._fresh_folder
        elif folder is None:
            choices = [callers_folder, *self._policy["bind_rw"]]
            folder = next((path for path in choices if path and self._is_bound(path)), self.home)
        elif folder not in (*self.view.tmpfs_paths, *self._private_folders, *self.view.on_disk):
            try:
                self.view.require(folder, "The working folder")
            except OutsideViewError as error:
                raise SandboxPolicyError(str(error)) from None
        self.folder = folder

    def check_program(self, name: bytes, depth: int = 0) -> None:
        """Raise unless the program, its symlinks and its interpreter are all in view."""
        search_path = [os.path.join(os.fsencode(self.folder), part) for part in self._search_path()]
        whole = os.path.join(os.fsencode(self.folder), name) if b"/" in name else name
        try:
            paths = [os.fsdecode(path) for path in candidates(whole, {b"PATH": b":".join(search_path)})]
        except OSError as error:
            error.filename = os.fsdecode(name)
            raise
        # PATH's folders outside the view don't exist in there. A broken link in one that does is an error to report.
        path = next((path for path in paths if not self.view.hidden_part(os.path.dirname(path))), None)
        path = path or next((path for path in paths if not self.view.hidden_part(path)), paths[0])
        hint = ", or use policy.with_python()" if os.path.basename(path).startswith("python") else ""
        self.view.require(path, "The interpreter" if depth else "The program", hint)
        words = interpreter_of(path) if depth < _MOST_INTERPRETERS else []
        if words:
            if not os.path.exists(interpreter := os.path.join(self.folder, words[0])):
                raise missing_interpreter(words[0], os.fsdecode(name))
            self.check_program(os.fsencode(interpreter), depth + 1)
        if len(words) == 2 and os.path.basename(words[0]) == "env":
            try:
                self.check_program(os.fsencode(words[1]), depth + 1)
            except OutsideViewError:
                raise
            except OSError:
                pass  # it is nowhere, and env will say so just as it does outside

    def own_files(self) -> dict[str, bytes]:
        """Files made for the sandbox, so that it has a user and a host name without seeing the host's."""
        if not self.view.has_system:
            return {}
        uid, gid, host = os.getuid(), os.getgid(), os.uname().nodename
        try:
            user = pwd.getpwuid(uid).pw_name
        except KeyError:
            user = "agent"
        # git makes up no address for a commit unless the host's name has a domain.
        hosts = f"127.0.0.1 localhost\n::1 localhost\n127.0.1.1 {host}.localdomain {host}\n".encode()
        files = {
            "/etc/passwd": os.fsencode(f"{user}:x:{uid}:{gid}:{user}:{self.home}:/bin/sh\n"),
            "/etc/group": os.fsencode(f"{user}:x:{gid}:\n"),
            "/etc/hosts": hosts if self._policy["deny_network"] else hosts + (read("/etc/hosts") or b""),
        }
        return {path: content for path, content in files.items() if self.view.is_private(path)}

    def arguments(self, new_session: bool) -> list[str]:
        """All that goes between `bwrap` and `--`."""
        arguments = ["--unshare-pid", "--unshare-ipc", "--unshare-uts"]
        arguments += ["--unshare-net"] * self._policy["deny_network"] + ["--new-session"] * new_session
        arguments += ["--die-with-parent", "--cap-drop", "ALL", *self.view.mount_arguments()]
        for folder in self._private_folders:
            arguments += ["--dir", folder]
        return [*arguments, "--chdir", self.folder]

    def _put_on_disk(self, scratch: str) -> None:
        places = {self.home: "home", "/var/tmp": "var-tmp"}
        if not self._policy["bind_rw"]:
            self._fresh_folder = next(filter(self.view.is_private, _FRESH_FOLDERS), "/dev/shm/workspace")
            places[self._fresh_folder] = "work"
        for place, name in places.items():
            if self.view.is_private(place):
                self.view.put_on_disk(place, f"{scratch}/{name}")

    def _search_path(self) -> list[bytes]:
        return self.env.get(b"PATH", b"/bin:/usr/bin").split(b":")

    def _is_bound(self, folder: str) -> bool:
        return os.path.isdir(folder) and not self.view.hidden_part(folder)

    def _provide(self, folder: str) -> None:
        if self.view.is_private(folder) and self.view.is_private(trace(folder)[1]):
            self._private_folders.append(folder)
