"""Who the agent is in the sandbox, and how bwrap gets it there for `as_owner`.

bwrap always sets up as the caller, since only root may be able to reach what root binds. For an owner who is root, a
user namespace then shows root as an ordinary user. For any other, the command's real ids change before it starts.
"""

from __future__ import annotations

import os
import stat

from governor._isolation.bubblewrap.mounts import parents_of
from governor._isolation.owner import name_of, owner_of
from governor._kernel.files import read
from governor.errors import SandboxNotAvailable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from governor._isolation.bubblewrap.view import View

_ORDINARY_ID = 1000
_SETPRIV = ("/usr/bin/setpriv", "/bin/setpriv")
# The third lets bwrap enter a working folder that is closed to all but its owner. setpriv gives up all three.
_NEEDED_TO_SWITCH = ("CAP_SETUID", "CAP_SETGID", "CAP_DAC_OVERRIDE")


class Identity:
    def __init__(self, view: View, as_owner: bool, writable_binds: Sequence[str]) -> None:
        self._view = view
        self.uid, self.gid = os.getuid(), os.getgid()  # As the agent sees them.
        self.switch_to: tuple[int, int] | None = None  # The real ids, where they aren't the caller's.
        self.is_disguised = False
        self.why_not: str | None = None
        owner = owner_of(writable_binds) if as_owner else None
        if owner and owner[0] != 0:
            self.switch_to = self.uid, self.gid = owner
        elif owner and (obstacle := _obstacle_to_a_user_namespace(view)):
            self.why_not = f"as_owner leaves commands as root, since {obstacle}. Bind a user's folder first in bind_rw."
        elif owner:
            self.uid = self.gid = _ORDINARY_ID
            self.is_disguised = True
        self.is_changed = self.is_disguised or self.switch_to is not None

    @property
    def name(self) -> str:
        return "agent" if self.is_disguised else name_of(self.uid)

    def options(self, with_setpriv: bool) -> list[str]:
        if self.is_disguised:
            return ["--unshare-user", "--uid", str(self.uid), "--gid", str(self.gid)]
        if self.switch_to and with_setpriv:
            return [word for name in _NEEDED_TO_SWITCH for word in ("--cap-add", name)]
        return []

    def prefix(self) -> list[str]:
        """The words before a command that bwrap itself starts."""
        if not self.switch_to:
            return []
        for path in _SETPRIV:
            if not self._view.hidden_part(path) and os.path.exists(self._view.on_host(path)):
                dropped = ",".join("-" + name.removeprefix("CAP_").lower() for name in _NEEDED_TO_SWITCH)
                ids = [f"--reuid={self.uid}", f"--regid={self.gid}", "--clear-groups"]
                return [path, *ids, f"--inh-caps={dropped}", "--"]
        raise SandboxNotAvailable(
            "as_owner needs /usr/bin/setpriv in the sandbox's view. Install util-linux and bind /usr, "
            "or set as_owner=False (--no-as-owner)."
        )


def _obstacle_to_a_user_namespace(view: View) -> str | None:
    if read("/proc/sys/user/max_user_namespaces") == b"0\n":
        return "user namespaces are off"
    sources = (source for point, (_, source) in view.mounts.table.items() if source and point not in view.settings)
    for folder in {parent for source in sources for parent in parents_of(source)}:
        status = os.stat(folder)
        may_enter = stat.S_IXGRP if status.st_gid == os.getgid() else stat.S_IXOTH
        if status.st_uid != 0 and not status.st_mode & may_enter:  # In there, root has no power over others' files.
            return f"a bind lies in {folder}, which only its owner may enter"
    return None
