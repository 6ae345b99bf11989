"""From a request to a child that is ready to start. Every check that needs no change to the host is made here."""

from __future__ import annotations

import os
import resource

from governor._isolation.bubblewrap.command import Command
from governor._isolation.bubblewrap.sandbox import Sandbox
from governor._kernel import mark, procfs
from governor._kernel.program import candidates, interpreter_of, missing_interpreter
from governor._kernel.spawn import Child
from governor._limits import rlimits

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from governor._values.limits import Limits

_CAN_MARK = mark.can_mark()
_CAN_COUNT_WRITES = procfs.children_io() is not None


class Plan:
    """`enforced` and `unenforced` cover the limits that don't depend on the backend."""

    def __init__(self, request: dict[str, Any], limits: Limits, fds: list[int]) -> None:
        policy = request["policy"]
        self.enforced: dict[str, str] = {}
        self.unenforced: dict[str, str] = {}  # field: why
        self.sandbox: Sandbox | None = None
        agent_fds = dict(zip(request["fd_numbers"], fds, strict=False))
        if policy["use_bubblewrap"]:
            self.child = self._isolated(request, agent_fds)
        else:
            cwd_fd = fds[-1] if request["has_cwd_fd"] else None
            argv, env = request["argv"], request["env"]
            self.child = Child(next(candidates(argv[0], env, cwd_fd)), argv, env)
            self.child.fds, self.child.cwd_fd = agent_fds, cwd_fd
            self.child.terminal_fd = request["terminal_fd"]
            for name in ("bind_ro", "bind_rw", "tmp_bytes"):
                if policy[name]:
                    self._cannot(name, f"{name} does nothing without use_bubblewrap=True.")
        self.child.umask = request["umask"]
        if not policy["new_session"] and request["terminal_fd"] is None:
            self.child.process_group = request["process_group"]
        self._add_rlimits(request, limits)
        self.note_watched(limits)
        if "output_bytes" in limits and request["captures"]:
            self.enforced["output_bytes"] = "watchdog"
        elif "output_bytes" in limits and "output" in policy["kill_on"] and not request["has_output_pipe"]:
            self._cannot("output_bytes", "output_bytes bounds only what is captured. Leave stdout or stderr as PIPE.")

    def note_watched(self, limits: Limits) -> None:
        for name in ("wall_seconds", "write_bytes"):
            self.enforced.pop(name, None)
            if name in limits:
                self.enforced[name] = "watchdog"
        if "write_bytes" in limits and not _CAN_COUNT_WRITES:
            self._cannot("write_bytes", "write_bytes needs /proc/PID/io, which this host lacks.")

    def explained(self, error: OSError) -> OSError:
        """When exec can't find a program that is there, it means the interpreter."""
        folder = "" if self.child.cwd_fd is None else f"/proc/self/fd/{self.child.cwd_fd}"
        words = interpreter_of(os.path.join(folder, os.fsdecode(self.child.path)))
        if words and not os.path.exists(os.path.join(folder, words[0])):
            return missing_interpreter(words[0], self.child.name)
        return error

    def _isolated(self, request: dict[str, Any], agent_fds: dict[int, int]) -> Child:
        policy = request["policy"]
        command = Command(policy, request["env"], request["home_is_given"])
        command.start_in(request["folder"], request["callers_folder"])
        command.check_program(request["argv"][0])
        self.sandbox = Sandbox(request["bwrap"], command, request["argv"], max([2, *agent_fds]) + 1)
        argv, agent_takes_terminal = self.sandbox.argv(policy["new_session"], request["terminal_fd"])
        child = Child(argv[0], argv, {})
        child.fds = agent_fds | self.sandbox.child_fds
        child.terminal_fd = None if agent_takes_terminal else request["terminal_fd"]
        for name in ("bind_ro", "bind_rw", "tmp_bytes", "deny_network"):
            if policy[name]:
                self.enforced[name] = "namespace"
        return child

    def _add_rlimits(self, request: dict[str, Any], limits: Limits) -> None:
        chosen, lowered = rlimits.exact(limits)
        for name in ("fsize_bytes", "nofile", "core_size", "address_space_bytes"):
            if name in limits and name in rlimits.EXACT:
                self.enforced[name] = "rlimit"
            elif name in limits:
                self._cannot(name, f"{name} has no effect on this system.")
        for name, value in lowered.items():
            self.unenforced[name] = rlimits.lowered_note(name, value)
        limits |= lowered
        if "cpu_seconds" in limits:
            chosen.append(rlimits.cpu_backstop(limits["cpu_seconds"]))
        if "nofile" not in limits:  # the caller's, not the one that the template raised for itself
            soft, hard = (rlimits.clamped(resource.RLIMIT_NOFILE, n if n >= 0 else None) for n in request["nofile"])
            chosen.append((resource.RLIMIT_NOFILE, (soft, hard)))
        if _CAN_MARK:
            chosen.append((mark.RLIMIT_LOCKS, (mark.mark_of(request["run_id"]), resource.RLIM_INFINITY)))
        self.child.rlimits = chosen

    def _cannot(self, name: str, why: str) -> None:
        self.enforced[name], self.unenforced[name] = "none", why
