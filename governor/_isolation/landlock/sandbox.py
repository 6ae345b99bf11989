"""Landlock as a box's isolation. It needs no helper: a one-off run's child, or the spawner, restricts itself."""

from __future__ import annotations

import fcntl
import os
import sys

from governor._isolation.base import Isolation
from governor._isolation.landlock import abi, seccomp
from governor._isolation.landlock.calls import Restriction
from governor._isolation.landlock.hints import hints_for
from governor._isolation.landlock.home import Home
from governor._isolation.landlock.host import abi_and_machine
from governor._isolation.landlock.ruleset import Ruleset
from governor._isolation.landlock.spared import caller_and_helpers
from governor._isolation.landlock.view import View
from governor._isolation.links import check_path
from governor._isolation.owner import give_up_rights, owner_of
from governor._isolation.python import may_start_python, venv_warning
from governor._kernel import calls
from governor._kernel.spawn import Child
from governor.errors import OutsideViewError, SandboxNotAvailable, SandboxPolicyError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from governor._protocol.specs import BoxSpec, CommandSpec

_HELD = ("bind_ro", "bind_rw", "deny_network", "readonly_root")
_UNHELD = {
    "tmp_bytes": "tmp_bytes is not enforced, as TMPDIR is on disk, where write_bytes bounds it",
}

_last_restriction: tuple[object, Restriction | None] = (None, None)


class Landlock(Isolation):
    """`instead_of_bubblewrap` says why that could not be used, if the policy preferred it."""

    name = "landlock"
    explains_errors = True

    def __init__(self, spec: BoxSpec, scratch: Callable[[], str], instead_of_bubblewrap: str | None = None) -> None:
        super().__init__(spec)
        policy = spec.policy
        self._abi, self._machine = abi_and_machine()
        self._view = view = View(policy)
        check_path("The working folder", spec.folder, policy.bind_rw)
        check_path("HOME", os.fsdecode(spec.env.get(b"HOME", b"")), policy.bind_rw)
        self._ruleset: Ruleset | None = None
        owner = owner_of(policy.bind_rw) if policy.as_owner else None
        self.owner = owner if owner and owner[0] else None
        if self.owner:
            view.check_reachable_by(self.owner)
        folder = self._chosen_folder()
        self._home = home = Home(scratch(), spec, view, self.owner)
        self.env = home.env
        is_fresh = spec.is_lasting and not policy.bind_rw and spec.folder is None
        self.workdir = home.fresh_folder if is_fresh else folder or os.fsdecode(home.env[b"HOME"])
        self.enforced = {name: "landlock" for name in _HELD if getattr(policy, name)}
        self.enforced |= {"protect_git": "guard"} if policy.protect_git else {}
        self.enforced |= {name: "none" for name in _UNHELD if getattr(policy, name)}
        self.unenforced = {warning: warning for warning in view.warnings} | self._shortfall(instead_of_bubblewrap)

    def check_program(self, name: bytes, env: dict[bytes, bytes], folder: str) -> None:
        self._find_program(name, env, folder)

    def warnings_for(self, argv: list[bytes]) -> dict[str, str]:
        search_path = os.fsdecode(self.spec.env.get(b"PATH", b""))
        warning = venv_warning(search_path, self._view.shows_python) if may_start_python(argv) else None
        return {"python": warning} if warning else {}

    def explain(self, output_tail: bytes, folder: str) -> list[str]:
        return hints_for(output_tail, self._view, folder, self._abi, self.spec.policy.deny_network)

    def writable_folders(self, argv: list[bytes], folder: str) -> tuple[dict[str, str], list[str]]:
        return {path: path for path in self._view.writable}, []

    def close(self) -> None:
        self._home.close()
        if self._ruleset:
            self._ruleset.close()

    def child(self, command: CommandSpec, fds: dict[int, int], folder_fd: int | None) -> Child:
        child = Child(self._find_program(command.argv[0], self.env, self.workdir), command.argv, self.env)
        self.unenforced |= self.warnings_for(command.argv)
        ruleset = self._make_ruleset()
        for number in command.streams.file_numbers:
            ruleset.allow_reopening(fds[number], fcntl.fcntl(fds[number], fcntl.F_GETFL))
        # In the caller's process group, the target 0 would reach the caller.
        own_group = () if self.spec.policy.new_session or command.streams.terminal_number is not None else (0,)
        ready = self._restriction(()) if self._abi >= abi.SCOPES else None
        owner, workdir = self.owner, self.workdir

        def confine() -> None:
            # The helpers are listed only now, since a scope's anchor starts just before this process.
            restriction = ready or self._restriction((*own_group, *caller_and_helpers(self.spec.caller_pid)))
            os.chdir(workdir)
            if owner and sys.platform == "linux":
                os.setgroups([])
                os.setresgid(owner[1], owner[1], owner[1])
                os.setresuid(owner[0], owner[0], owner[0])
                calls.die_with_parent()  # A change of user cancels that.
            restriction.apply(ruleset.fd)

        child.fds, child.terminal_fd, child.before_exec = fds, command.streams.terminal_number, confine
        return child

    def enter(self, holder_pid: int | None) -> None:
        ruleset = self._make_ruleset()
        # Commands share the spawner's ruleset, so on any kernel only the filter keeps their signals from it.
        outside = () if self._abi >= abi.SCOPES else caller_and_helpers(self.spec.caller_pid)
        restriction = self._restriction((os.getpid(), -os.getpid(), *outside))
        give_up_rights(self.owner)
        try:
            restriction.apply(ruleset.fd)
        except OSError as error:
            raise SandboxNotAvailable(
                f"The kernel refused Landlock's ruleset or its filter: {error.strerror}. Run `governor doctor`."
            ) from None
        finally:
            ruleset.close()

    def _chosen_folder(self) -> str | None:
        """The folder that was asked for, or else the caller's if it is bound, or else the first writable bind."""
        spec, view = self.spec, self._view
        if spec.folder is None:
            choices = filter(None, [spec.callers_folder, *spec.policy.bind_rw])
            return next((path for path in choices if view.is_bound(path) and os.path.isdir(path)), None)
        try:
            view.require(spec.folder, "The working folder")
        except OutsideViewError as error:
            raise SandboxPolicyError(str(error)) from None
        return spec.folder

    def _find_program(self, name: bytes, env: dict[bytes, bytes], folder: str) -> bytes:
        try:
            return self._view.find_program(name, env, folder)
        except OutsideViewError:
            raise
        except FileNotFoundError:  # It may be in a folder that was taken off PATH, which the error should name.
            self._view.find_program(name, self.spec.env, folder)
            raise

    def _shortfall(self, instead_of_bubblewrap: str | None) -> dict[str, str]:
        """One warning, for the fall-back and for all that is not enforced."""
        gaps = "; ".join(gap for name, gap in _UNHELD.items() if name in self.enforced)
        if instead_of_bubblewrap:
            warning = f"Isolating with Landlock, since {instead_of_bubblewrap}{gaps and '. Under it, ' + gaps}."
            return {"isolation": f"{warning} Run `governor doctor` for what stays open, and for the fix."}
        return {"isolation": f"Under Landlock, {gaps}. Only bubblewrap can hold that."} if gaps else {}

    def _make_ruleset(self) -> Ruleset:
        self._ruleset = Ruleset(self._abi)
        self._view.add_rules(self._ruleset)
        return self._ruleset

    def _restriction(self, spared_pids: tuple[int, ...]) -> Restriction:
        global _last_restriction
        key = (self.spec.policy.deny_network, spared_pids)
        last_key, restriction = _last_restriction
        if restriction is None or key != last_key:
            restriction = Restriction(self._machine.seccomp, seccomp.build(self._machine, self._abi, *key))
            _last_restriction = key, restriction
        return restriction
