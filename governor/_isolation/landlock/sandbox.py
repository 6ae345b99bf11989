"""Landlock as a box's isolation. It needs no helper program: the spawner restricts itself."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Callable

from governor._isolation import seccomp
from governor._isolation.base import Isolation, Plan
from governor._isolation.landlock import abi, metadata, rules
from governor._isolation.landlock.plan import LandlockPlan
from governor._isolation.landlock.ruleset import Ruleset
from governor._isolation.landlock.spared import caller_and_helpers
from governor._isolation.owner import give_up_rights
from governor._linux.namespaces import Namespaces
from governor._protocol.specs import BoxSpec


class Landlock(Isolation):
    plan: LandlockPlan

    def __init__(self, plan: Plan, spec: BoxSpec) -> None:
        super().__init__(plan)
        self._spec = spec
        self._ruleset = Ruleset(self.plan.abi)
        self._duties: dict[int, Callable[[], None]] = {}

    def prepare(self, streams: list[int]) -> list[int]:
        plan = self.plan
        for path, content in plan.files.items():
            with open(path, "xb") as file:
                file.write(content)
        for path, target in plan.links.items():
            os.makedirs(os.path.dirname(path), exist_ok=True)
            os.symlink(target, path)
        for folder, _, _ in os.walk(plan.scratch) if plan.owner else ():
            os.chown(folder, *plan.owner or ())
        plan.view.add_rules(self._ruleset)
        for fd in streams:
            self._ruleset.allow_reopening(fd, fcntl.fcntl(fd, fcntl.F_GETFL))
        return [self._ruleset.fd]

    def enter(self, namespaces: Namespaces) -> None:
        plan, policy = self.plan, self.plan.policy
        # Commands share the spawner's ruleset, so on any kernel only the filter keeps their signals from it.
        spared: tuple[int, ...] = (os.getpid(), -os.getpid())
        if plan.abi < abi.SCOPES:
            spared += caller_and_helpers(self._spec.caller_pid)
        give_up_rights(plan.owner)
        self._ruleset.apply()
        self._ruleset.close()
        seccomp.install(
            rules.build(plan.machine, plan.abi, policy.deny_network, seccomp.groups_for(self._spec), spared)
        )
        self._duties = metadata.listen(plan.machine, plan.view.holds_writable)

    def duties(self) -> dict[int, Callable[[], None]]:
        return self._duties

    def close(self) -> None:
        self._ruleset.close()
        for path in self.plan.files:  # A scratch folder with nothing in it is much quicker to remove.
            with contextlib.suppress(OSError):
                os.unlink(path)
