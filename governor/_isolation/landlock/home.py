"""A box's private HOME and TMPDIR, and the variables that keep programs from what Landlock would refuse.

Under bubblewrap a path outside the view is missing, and programs pass over it. Here it is there but refused, which to
many of them is an error.
"""

from __future__ import annotations

import os

from governor._isolation.git import git_files
from governor._isolation.owner import name_of
from governor._isolation.variables import home_of_user, mend_paths, settings_below

TYPE_CHECKING = False
if TYPE_CHECKING:
    from governor._isolation.landlock.view import View
    from governor._protocol.specs import BoxSpec


class Home:
    """`scratch` holds `home`, `var-tmp` and `work`, and is added to the view."""

    def __init__(self, scratch: str, spec: BoxSpec, view: View, owner: tuple[int, int] | None) -> None:
        self.env = env = dict(spec.env)
        self.fresh_folder = f"{scratch}/work"
        self._owner = owner
        self._git_config: str | None = None
        self._git_files = git_files(spec.policy, spec.env, spec.home_is_given, scratch)
        view.add_private(scratch)
        for path in (scratch, f"{scratch}/home", f"{scratch}/var-tmp", self.fresh_folder):
            self._hand_over(path)

        home = os.fsdecode(env.get(b"HOME", b""))
        if not (home.startswith("/") and view.is_bound(home)):
            env[b"HOME"] = os.fsencode(f"{scratch}/home")
            callers_home = home if home.startswith("/") and not spec.home_is_given else home_of_user()
            self._link_settings(f"{scratch}/home", callers_home, [*spec.policy.bind_ro, *spec.policy.bind_rw])
        mend_paths(env, view, temporary := os.fsencode(f"{scratch}/var-tmp"))
        if not env.get(b"TMPDIR"):
            env[b"TMPDIR"] = temporary
        if b"PATH" in env:  # A shell stops at the first program of that name, even one that it may not run.
            folders = os.fsdecode(env[b"PATH"]).split(":")
            kept = [folder for folder in folders if not folder.startswith("/") or not view.hidden_part(folder)]
            env[b"PATH"] = os.fsencode(":".join(kept)) or temporary
        if owner:
            env |= {name: os.fsencode(name_of(owner[0])) for name in (b"USER", b"LOGNAME") if name in env}
        elif os.geteuid() == 0:  # tar would restore owners, which root can't do without its capabilities.
            env.setdefault(b"TAR_OPTIONS", b"--no-same-owner")
        if view.hidden_part("/etc/gitconfig"):
            self._replace_git_config(f"{scratch}/gitconfig" if spec.is_lasting or spec.policy.bind_rw else None)

    def close(self) -> None:
        """A scratch folder with nothing in it is much quicker to remove."""
        try:
            if self._git_config:
                os.unlink(self._git_config)
        except OSError:
            pass

    def _link_settings(self, home: str, callers_home: str, binds: list[str]) -> None:
        for below, path in settings_below(callers_home, binds):
            folder = home
            for part in below.split("/")[:-1]:
                if not os.path.isdir(folder := f"{folder}/{part}"):
                    os.mkdir(folder)
                    self._hand_over(folder)
            os.symlink(path, f"{home}/{below}")

    def _replace_git_config(self, path: str | None) -> None:
        """git gives up on a system file that it may not read, and makes no commit without an author."""
        if path:
            user = name_of(self._owner[0] if self._owner else os.getuid())
            with open(path, "xb") as file:
                self._git_config = path
                file.write(os.fsencode(f"[user]\nname = {user}\nemail = {user}@localhost\n".replace("\\", "\\\\")))
                file.write(self._git_files.pop(path, b""))  # The user's own settings come last, and so they win.
            for name, content in self._git_files.items():
                with open(name, "xb") as file:
                    file.write(content)
        self.env.setdefault(b"GIT_CONFIG_SYSTEM", os.fsencode(path or os.devnull))

    def _hand_over(self, path: str) -> None:
        if self._owner:
            os.chown(path, *self._owner)
