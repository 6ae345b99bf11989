"""Saying why git did not do in the sandbox what it does on the host, where its output and the binds agree on that."""

from __future__ import annotations

import contextlib
import os
import re
import stat

from governor._git.folder import folder_at, is_within
from governor._git.layout import linked_worktree, path_in
from governor._values.names import printable

_UNSAVED = re.compile(rb"could not write config file .*(busy|Read-only)|could not set 'branch\.")
_NO_REPOSITORY = re.compile(rb"not a git repository|Permission denied|error reading '.*\.git'")
_NO_PROGRAM = re.compile(rb"not found|cannot (run|exec)|No such file|Permission denied")
_INTERPRETER = re.compile(rb"(?m)^(?:#! ?|INSTALL_PYTHON=['\"]?)(/[^\s'\"]+)")


def unsaved_settings(tail: bytes) -> list[str]:
    """git reports this and often exits with 0 all the same."""
    # The second is from deleting a branch, which only leaves its settings behind.
    if not _UNSAVED.search(tail) or b"update of config-file failed" in tail.lower():
        return []
    return [
        "protect_git keeps .git/config as it is, so git saved no setting, upstream or submodule there. Pass "
        "settings with `git -c`, name the remote and the branch in each pull or push, and run `git submodule init` "
        "on the host; or set protect_git=False."
    ]


def out_of_view(tail: bytes, folder: str, binds: list[str]) -> list[str]:
    """`folder` is where the command started, and `binds` are real paths, all as they are on the host."""
    checkout = folder
    while not os.path.lexists(f"{checkout}/.git"):
        if checkout == (checkout := os.path.dirname(checkout)):
            return []
    worktree = linked_worktree(checkout)
    git_folder = worktree[0] if worktree else path_in(f"{checkout}/.git", prefix="gitdir: ") or f"{checkout}/.git"
    is_brought = worktree and checkout in binds

    def is_bound(path: str) -> bool:
        return any(is_within(path, bind) for bind in binds)

    if not is_brought and not is_bound(git_folder):
        if not (_NO_REPOSITORY.search(tail) and b"fatal:" in tail and os.path.exists(f"{git_folder}/HEAD")):
            return []
        to_bind = git_folder.partition("/.git/")[0] if is_bound(checkout) else checkout
        return [printable(f"The repository of {folder} is outside the sandbox's view: bind {to_bind} with bind_rw.")]
    if _NO_PROGRAM.search(tail) and (place := folder_at(git_folder, [*binds, git_folder])):
        with contextlib.suppress(OSError):
            for name in place.entries("hooks"):
                is_named = os.fsencode(os.path.basename(name)) in tail
                hook = place.read(name) if is_named else None
                content = hook.content if hook and stat.S_ISREG(hook.mode) else b""
                for program in map(os.fsdecode, _INTERPRETER.findall(content.replace(b"\0", b" "))):
                    if os.path.exists(program) and not is_bound(os.path.realpath(os.path.dirname(program))):
                        prefix = os.path.dirname(program).removesuffix("/bin") or "/bin"
                        hint = f"git's {name} needs {program}, which is outside the sandbox's view"
                        return [printable(f"{hint}: bind {prefix} with bind_ro.")]
    return []
