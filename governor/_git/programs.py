"""Moving aside the hooks and settings that would make the host's git run a program."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterator

from governor._files.owned import File, OwnedFolder, folder_at
from governor._git.program import GitError, git
from governor._git.records import Records

Setting = tuple[str, str]
Included = dict[str, File | None]  # By real path, each included file that the agent can write.

ASIDE = "governor-aside"
_INCLUDE = re.compile(r"include\.path|includeif\..*\.path")
_NAMES_A_PROGRAM = re.compile(
    r"""core\.(hookspath|sshcommand|gitproxy|askpass|editor|pager|alternaterefscommand)
    | sequence\.editor | diff\.external | interactive\.difffilter | init\.templatedir | imap\.tunnel
    | (web|help|instaweb)\.browser | instaweb\.(httpd|modulepath) | man\.viewer | (diff|merge)\.(gui)?tool
    | (gpg|credential|filter|diff|merge|difftool|mergetool|browser|man|guitool|trailer|tar|hook|remote|sendemail)
      \.(.*\.)?(program|helper|clean|smudge|process|textconv|driver|path|uploadpack|receivepack|vcs|smtpserver
                |[a-z]*cmd|[a-z]*command)
    | protocol\.(ext\.)?allow | uploadpack\.packobjectshook | gc\.recentobjectshook
    | lfs\.(customtransfer|extension)\..* | lfs\.(.*\.)?standalonetransferagent""",
    re.VERBOSE | re.DOTALL,
)
# An alias can pass git such options as `-c` and `--exec`, so only one that is a plain query or edit is harmless.
_PLAIN_ALIAS = re.compile(r"(status|log|diff|show|branch|checkout|switch|commit|add|restore|reset|stash)( [-\w=%: ]*)?")
_SWITCHES = ("", "true", "false", "yes", "no", "on", "off", "0", "1")
_MOST_INCLUDES = 10


def is_config(name: str) -> bool:
    return bool(re.fullmatch(r"config|(worktrees/[^/]+/)?config\.worktree", name))


def settings_in(content: bytes) -> list[Setting]:
    return split_settings(git("config", "--file", "-", "--no-includes", "--list", "-z", given=content))


def split_settings(listing: bytes) -> list[Setting]:
    entries = (entry.partition("\n") for entry in os.fsdecode(listing).split("\0")[:-1])
    return [(key, value if has_value else "true") for key, has_value, value in entries]


def names_a_program(key: str, value: str) -> bool:
    if key == "core.fsmonitor" or key.startswith("pager."):
        return value.lower() not in _SWITCHES
    if key.startswith("alias."):
        return not _PLAIN_ALIAS.fullmatch(value)
    if key.startswith("submodule.") and key.endswith(".update"):
        return value.startswith("!")
    return bool(_NAMES_A_PROGRAM.fullmatch(key) or _INCLUDE.fullmatch(key))


def read_included(folder: OwnedFolder, records: Records, roots: list[str]) -> Included:
    found: Included = {}
    pending = [(folder.path(name), file) for name, file in records.items() if is_config(name)]
    while pending:
        path, file = pending.pop()
        if stat.S_ISLNK(file.mode):
            targets = [os.fsdecode(file.content)]
        else:
            settings = _readable_settings(file) if b"include" in file.content.lower() else []
            targets = [value for key, value in settings if _INCLUDE.fullmatch(key)]
        for target in (_target(path, target) for target in targets):
            if target not in found and (place := folder_at(target, roots)):
                found[target] = included = _read_or_link(place)
                pending += [(target, included)] if included else []
    return found


def disarm(
    folder: OwnedFolder, now: Records, before: Records, included: tuple[Included, Included], draft: str
) -> Iterator[str]:
    """`included` is as it is now and as it was before. `draft` is a path in the vault."""
    for name, file in now.items():
        old = before.get(name)
        if is_config(name) and (file != old or included[0] != included[1]):
            yield from _disarm_config(folder, name, file, old, included, draft)
        elif file != old and (_is_hook(name) or _leads_astray(folder, name, file)):
            aside = folder.move_aside(name, ASIDE)
            if old:
                folder.write(name, *old)
            yield f"moved {folder.path(name)}, which can make git run a program, to {aside}"
    for name in ("worktrees", "modules"):  # The settings behind a link would go unchecked.
        if (link := folder.status(name)) and stat.S_ISLNK(link.st_mode) and name not in before:
            yield f"moved the link {folder.path(name)} to {folder.move_aside(name, ASIDE)}"


def _is_hook(name: str) -> bool:
    return name == "hooks" or name.startswith("hooks/")


def _leads_astray(folder: OwnedFolder, name: str, file: File) -> bool:
    """git takes its config and hooks from the folder that `commondir` names."""
    if name == "commondir" or not re.fullmatch(r"worktrees/[^/]+/commondir", name):
        return name == "commondir"
    target = os.path.join(folder.path(os.path.dirname(name)), os.fsdecode(file.content).rstrip("\r\n"))
    return not stat.S_ISREG(file.mode) or "\0" in target or os.path.realpath(target) != folder.path()


def _disarm_config(
    folder: OwnedFolder, name: str, file: File, old: File | None, included: tuple[Included, Included], draft: str
) -> Iterator[str]:
    path = folder.path(name)
    try:
        settings = settings_in(file.content) if stat.S_ISREG(file.mode) else None
    except GitError:
        settings = None
    if settings is None:
        if file != old:
            aside = folder.move_aside(name, ASIDE)
            if old:
                folder.write(name, *old)
            yield f"moved {path}, which was no longer a plain config file, to {aside}"
        return
    earlier = _readable_settings(old)
    trusted = {each for setting in earlier for each in _programs(path, setting, included[1])}
    new = [setting for setting in dict.fromkeys(settings) if _programs(path, setting, included[0]) - trusted]
    if not new:
        return
    with open(draft, "wb") as opened:
        opened.write(file.content)
    keys = dict.fromkeys(key for key, _ in new)
    for key in keys:
        git("config", "--file", draft, "--unset-all", key)
        for setting in dict.fromkeys(earlier):
            if setting[0] == key and setting not in new:
                git("config", "--file", draft, "--add", "--", *setting)
    folder.write(aside := folder.aside_name(name, ASIDE), *file)
    with open(draft, "rb") as edited:
        folder.write(name, file.mode, edited, replace=True)
    yield (
        f"took {', '.join(list(keys)[:5])} out of {path}, since that can make git run a program, "
        f"and left the file as it was in {folder.path(aside)}"
    )


def _programs(path: str, setting: Setting, included: Included, depth: int = 0) -> set[Setting]:
    """The setting itself if it can run a program, and those that it includes."""
    found = {setting} if names_a_program(*setting) else set()
    if _INCLUDE.fullmatch(setting[0]) and depth < _MOST_INCLUDES:
        file = included.get(target := _target(path, setting[1]))
        is_link = file and stat.S_ISLNK(file.mode)
        for inner in [("include.path", os.fsdecode(file.content))] if file and is_link else _readable_settings(file):
            found |= _programs(target, inner, included, depth + 1)
    return found


def _read_or_link(place: OwnedFolder) -> File | None:
    """A link among the file's folders counts as a link to the file."""
    real = os.path.realpath(place.path())
    return place.read("") if real == place.path() else File(stat.S_IFLNK, os.fsencode(real))


def _target(config_path: str, value: str) -> str:
    return os.path.normpath(os.path.join(os.path.dirname(config_path), os.path.expanduser(value)))


def _readable_settings(file: File | None) -> list[Setting]:
    try:
        return settings_in(file.content) if file and stat.S_ISREG(file.mode) else []
    except GitError:
        return []
