"""The plan for a box under Landlock: its view, its private HOME and TMPDIR, and its variables.

Under bubblewrap a path outside the view is missing, and programs pass over it. Here it is there but refused, which to
many of them is an error. So the variables keep programs away from what Landlock would refuse.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from governor._isolation.base import Plan
from governor._isolation.clients import add_java_properties, client_files
from governor._isolation.git import git_files
from governor._isolation.host import BoxPaths, Host
from governor._isolation.landlock.hints import hints_for
from governor._isolation.landlock.view import LandlockView
from governor._isolation.links import check_path
from governor._isolation.owner import name_of, owner_of
from governor._isolation.python import may_start_python, venv_warning
from governor._isolation.variables import callers_home, mend_paths, settings_below
from governor._protocol.specs import BoxSpec
from governor.errors import OutsideViewError, SandboxPolicyError

_HELD = ("bind_ro", "bind_rw", "deny_network", "readonly_root")


@dataclass(frozen=True, kw_only=True)
class LandlockPlan(Plan):
    isolation = "landlock"

    view: LandlockView
    abi: int
    machine: str
    scratch: str
    callers_path: bytes  # PATH, before the folders outside the view were taken off it.
    links: Mapping[str, str]  # Symlinks to make in the scratch folder, with their targets.

    def check_program(self, name: bytes, env: Mapping[bytes, bytes], folder: str) -> None:
        try:
            self.view.check_program(name, env, folder)
        except OutsideViewError:
            raise
        except FileNotFoundError:  # It may be in a folder that was taken off PATH, which the error should name.
            self.view.check_program(name, {b"PATH": self.callers_path} if self.callers_path else {}, folder)
            raise

    def warnings_for(self, argv: list[bytes]) -> dict[str, str]:
        warning = may_start_python(argv) and venv_warning(os.fsdecode(self.callers_path), self.view.shows_python)
        return {"python": warning} if warning else {}

    def explain(self, output_tail: bytes, folder: str) -> list[str]:
        return hints_for(output_tail, self.view, folder, self.abi, self.policy.deny_network)

    def writable_folders(self, argv: list[bytes], folder: str) -> tuple[dict[str, str], list[str]]:
        return {path: path for path in self.view.writable}, []


def checked_view(
    spec: BoxSpec, paths: BoxPaths, owner: tuple[int, int] | None, unmade: Collection[str] = ()
) -> LandlockView:
    """Make every check of the policy. `unmade` is as for `LandlockView`."""
    policy = spec.policy
    assert paths.scratch
    view = LandlockView(policy, paths.scratch, unmade, paths.home)
    check_path("The working folder", spec.folder, policy.bind_rw)
    check_path("HOME", os.fsdecode(spec.env.get(b"HOME", b"")), policy.bind_rw)
    if owner:
        view.check_reachable_by(owner)
    if spec.folder is not None:
        try:
            view.require(spec.folder, "The working folder")
        except OutsideViewError as error:
            raise SandboxPolicyError(str(error)) from None
    return view


def plan_landlock(spec: BoxSpec, host: Host, paths: BoxPaths) -> LandlockPlan:
    policy = spec.policy
    scratch = paths.scratch
    assert scratch and host.landlock_abi
    owner = owner_of(policy.bind_rw) if policy.as_owner else None
    if owner and owner[0] == 0:
        owner = None
    view = checked_view(spec, paths, owner)

    home = os.fsdecode(spec.env.get(b"HOME", b""))
    env = dict(spec.env)
    links = {}
    settings = settings_below(callers_home(spec), [*policy.bind_ro, *policy.bind_rw])
    if paths.home:
        env[b"HOME"] = os.fsencode(paths.home)
    elif not (home.startswith("/") and view.is_bound(home)):
        env[b"HOME"] = os.fsencode(f"{scratch}/home")
        links = {f"{scratch}/home/{below}": path for below, path in settings}
    warnings = mend_paths(env, view, temporary := os.fsencode(f"{scratch}/var-tmp"))
    env[b"TMPDIR"] = env.get(b"TMPDIR") or temporary
    if b"PATH" in env:  # A shell stops at the first program of that name, even one that it may not run.
        folders = os.fsdecode(env[b"PATH"]).split(":")
        kept = [folder for folder in folders if not folder.startswith("/") or not view.hidden_part(folder)]
        env[b"PATH"] = os.fsencode(":".join(kept)) or temporary
    if owner:
        env |= {name: os.fsencode(name_of(owner[0])) for name in (b"USER", b"LOGNAME") if name in env}
    elif host.uid == 0:  # tar would restore owners, which root can't do without its capabilities.
        env.setdefault(b"TAR_OPTIONS", b"--no-same-owner")
    files = {}
    if view.hidden_part("/etc/gitconfig"):  # git gives up on a system file that it may not read.
        files = _git_files(spec, scratch, owner[0] if owner else host.uid) if spec.is_lasting or policy.bind_rw else {}
        env.setdefault(b"GIT_CONFIG_SYSTEM", os.fsencode(f"{scratch}/gitconfig" if files else os.devnull))
    files |= client_files(spec, scratch, env)
    # The JVM ignores TMPDIR and HOME.
    add_java_properties(env, {"java.io.tmpdir": os.fsdecode(env[b"TMPDIR"]), "user.home": os.fsdecode(env[b"HOME"])})

    enforced = {name: "landlock" for name in _HELD if getattr(policy, name)}
    others = {"protect_git": "guard", "deny_syscalls": "seccomp", "tmp_bytes": "none"}
    is_fresh = spec.is_lasting and not policy.bind_rw and spec.folder is None
    return LandlockPlan(
        policy=policy,
        env=env,
        workdir=f"{scratch}/work" if is_fresh else _chosen_folder(spec, view) or os.fsdecode(env[b"HOME"]),
        enforced=enforced | {name: holder for name, holder in others.items() if getattr(policy, name)},
        warnings={warning: warning for warning in warnings} | _shortfall(bool(policy.tmp_bytes), host.obstacle),
        owner=owner,
        view=view,
        abi=host.landlock_abi,
        machine=host.machine,
        scratch=scratch,
        callers_path=spec.env.get(b"PATH", b""),
        files=files,
        links=links,
        home_links=dict(settings) if paths.home else {},
    )


def _git_files(spec: BoxSpec, scratch: str, uid: int) -> dict[str, bytes]:
    """git makes no commit without an author. The user's own settings come last, and so they win."""
    files, user = git_files(spec.policy, spec.env, spec.home_is_given, scratch), name_of(uid)
    author = os.fsencode(f"[user]\nname = {user}\nemail = {user}@localhost\n".replace("\\", "\\\\"))
    return files | {f"{scratch}/gitconfig": author + files.get(f"{scratch}/gitconfig", b"")}


def _chosen_folder(spec: BoxSpec, view: LandlockView) -> str | None:
    """The folder that was asked for, or else the caller's if it is bound, or else the first writable bind."""
    if spec.folder is None:
        choices = filter(None, [spec.callers_folder, *spec.policy.bind_rw])
        return next((path for path in choices if view.is_bound(path) and os.path.isdir(path)), None)
    return spec.folder


def _shortfall(has_tmp_bytes: bool, obstacle: str | None) -> dict[str, str]:
    """One warning, for the fall-back and for what is not enforced."""
    gap = "tmp_bytes is not enforced, as TMPDIR is on disk, where write_bytes bounds it" * has_tmp_bytes
    if obstacle:
        warning = f"Isolating with Landlock, since {obstacle}{gap and '. Under it, ' + gap}."
        return {"isolation": f"{warning} Run `governor doctor` for what stays open, and for the fix."}
    return {"isolation": f"Under Landlock, {gap}. Only bubblewrap can hold that."} if gap else {}
