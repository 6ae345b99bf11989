"""Saying why git did not do in the sandbox what it does on the host, where its output and the binds agree on that."""

from __future__ import annotations

import contextlib
import os
import re
import stat

from governor._files.owned import OwnedFolder, folder_at
from governor._git.layout import is_git_folder, linked_worktree, path_in
from governor._policy.binds import holds
from governor._text.names import printable

_UNSAVED = re.compile(rb"could not write config file .*(busy|Read-only)|could not set 'branch\.")
_NO_REPOSITORY = re.compile(rb"not a git repository|Permission denied|error reading '.*\.git'")
_NO_PROGRAM = re.compile(rb"not found|cannot (run|exec)|No such file|Permission denied")
_NO_OBJECT = re.compile(rb"alternate|bad object|unable to (access|open object pack)|could not get object info")
_MOST_LENDERS = 8
_MOST_ALTERNATES_BYTES = 1 << 16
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
    checkout = _checkout_around(folder)
    if not checkout:
        return []
    git_folder = _git_folder_of(checkout)
    is_brought = linked_worktree(checkout) and checkout in binds

    def is_bound(path: str) -> bool:
        return any(holds(bind, path) for bind in binds)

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


def borrowed_objects(tail: bytes, folder: str, binds: list[str]) -> list[str]:
    """A clone made with `--shared` or `--reference` reads the objects of another. The arguments are `out_of_view`'s."""
    checkout = _checkout_around(folder) if _NO_OBJECT.search(tail) else None
    if not checkout:
        return []
    lenders = _lenders_to(f"{_git_folder_of(checkout)}/objects")
    unseen = [path for path in lenders if not any(holds(bind, path) for bind in binds)]
    if not unseen:
        return []
    hint = f"The repository of {folder} borrows objects from outside the sandbox's view"
    return [printable(f"{hint}: bind {' and '.join(unseen)} with bind_ro.")]


def _lenders_to(objects: str) -> list[str]:
    """The real paths of the folders of objects that this one borrows from, directly or through each other."""
    lenders: list[str] = []
    pending = [objects]
    while pending:
        borrower = pending.pop(0)
        for line in _alternates_in(borrower)[:_MOST_LENDERS]:
            path = os.path.realpath(os.path.join(borrower, line))
            # An agent can write the list, so a path is named only if it really holds a repository's objects.
            is_real = os.path.basename(path) == "objects" and is_git_folder(os.path.dirname(path))
            if is_real and path not in lenders and len(lenders) < _MOST_LENDERS:
                lenders.append(path)
                pending.append(path)
    return lenders


def _alternates_in(objects: str) -> list[str]:
    with contextlib.suppress(OSError), OwnedFolder(objects, "", (0, 0)).open("info/alternates") as file:
        lines = file.read(_MOST_ALTERNATES_BYTES).splitlines()
        return [os.fsdecode(line) for line in lines if line and not line.startswith(b"#") and b"\0" not in line]
    return []


def _checkout_around(folder: str) -> str | None:
    while not os.path.lexists(f"{folder}/.git"):
        if folder == os.path.dirname(folder):
            return None
        folder = os.path.dirname(folder)
    return folder


def _git_folder_of(checkout: str) -> str:
    if worktree := linked_worktree(checkout):
        return worktree[0]
    return path_in(f"{checkout}/.git", prefix="gitdir: ") or f"{checkout}/.git"
