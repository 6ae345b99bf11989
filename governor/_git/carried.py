"""The user's own git settings that decide what is committed, as files for the sandbox. No credential is among them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from governor._git.layout import linked_worktree
from governor._git.program import git
from governor._git.programs import split_settings
from governor._policy.binds import holds

_CARRIED = re.compile(
    r"""(user|author|committer)\.(name|email) | filter\..+\.(clean|smudge|process|required)
    | core\.(autocrlf|eol|safecrlf|whitespace|checkroundtripencoding) | i18n\.commitencoding | commit\.cleanup
    | init\.defaultbranch | pull\.(rebase|ff) | merge\.(ff|renormalize)""",
    re.VERBOSE,
)
_LISTS = {"excludesfile": "ignore", "attributesfile": "attributes"}
_LOCATORS = (b"XDG_CONFIG_HOME", b"GIT_CONFIG_GLOBAL", b"GIT_CONFIG_SYSTEM", b"GIT_CONFIG_NOSYSTEM")
_MOST_LIST_BYTES = 1 << 16


def carried_files(
    env: dict[bytes, bytes], home: str, binds: tuple[str, ...], folder: str, hidden: Iterable[str] = ()
) -> dict[str, bytes]:
    """By their paths in `folder`. One is `gitconfig`, to be the system's, so that the repository's settings win.

    `hidden` has the host's paths that the sandbox shows as empty. git is told to ignore them, or it would add them.
    """
    writable = [os.path.realpath(path) for path in binds]
    locators = {name.decode(): os.fsdecode(env[name]) for name in _LOCATORS if name in env} | {"HOME": home}
    own = f"{locators.get('XDG_CONFIG_HOME') or home + '/.config'}/git"
    sources = (f"{home}/.gitconfig", own, "/etc/gitconfig", locators.get("GIT_CONFIG_GLOBAL", ""))
    ignored = b"".join(map(_ignore_line, sorted(hidden)))
    if not writable or not (ignored or any(map(os.path.exists, sources))):
        return {}
    # The git folder decides which of the conditional includes count.
    checkout = next((path for path in writable if os.path.exists(f"{path}/.git")), writable[0])
    git_folder = worktree[1] if (worktree := linked_worktree(checkout)) else f"{checkout}/.git"
    try:
        listing = git("config", "--list", "-z", "--show-scope", git_folder=git_folder, env=locators, timeout_s=10)
    except OSError:
        return {}  # The host's git makes no commit either.
    parts = listing.split(b"\0")
    users = (entry for scope, entry in zip(parts[::2], parts[1::2], strict=False) if scope in (b"system", b"global"))
    settings = dict(split_settings(b"".join(entry + b"\0" for entry in users)))
    carried = {key: value for key, value in settings.items() if _CARRIED.fullmatch(key)}
    files = {}
    for key, name in _LISTS.items():
        path = re.sub(r"^~(?=/)", lambda _: home, settings.get(f"core.{key}", f"{own}/{name}"))
        # An agent could have made a list in its binds a link to any file, and can read the list itself anyway.
        if any(holds(bind, os.path.normpath(path)) for bind in (*binds, *writable)):
            carried[f"core.{key}"] = path
        elif os.path.isabs(path) and os.path.isfile(path) and os.access(path, os.R_OK):
            with open(path, "rb") as file:
                files[f"{folder}/git{name}"] = file.read(_MOST_LIST_BYTES)
            carried[f"core.{key}"] = f"{folder}/git{name}"
    if ignored and carried.setdefault("core.excludesfile", f"{folder}/gitignore") == f"{folder}/gitignore":
        files[f"{folder}/gitignore"] = files.get(f"{folder}/gitignore", b"") + ignored
    return files | {f"{folder}/gitconfig": os.fsencode("".join(map(_entry, carried.items())))} if carried else {}


def _ignore_line(path: str) -> bytes:
    """The pattern for exactly this path in its checkout. It is empty for a path outside any."""
    checkout = path
    while (checkout := os.path.dirname(checkout)) != "/":
        if os.path.exists(f"{checkout}/.git"):
            return os.fsencode("\n" + re.sub(r"[][*?\\ ]", r"\\\g<0>", path[len(checkout) :]).replace("\n", "?"))
    return b""


def _entry(setting: tuple[str, str]) -> str:
    section, _, rest = setting[0].partition(".")
    subsection, _, name = rest.rpartition(".")
    return f"[{section}{subsection and ' ' + _quoted(subsection)}]\n{name} = {_quoted(setting[1])}\n"


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
