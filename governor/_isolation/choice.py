"""Choosing a box's kind of isolation, and planning its view.

Each kind is imported on its first use, so that a caller who never isolates doesn't wait for it to load.
"""

from __future__ import annotations

import os
from collections.abc import Collection

from governor._isolation.base import Isolation, Plan
from governor._isolation.bubblewrap.abilities import abilities_of
from governor._isolation.bubblewrap.trial import obstacle_to_bubblewrap
from governor._isolation.host import BoxPaths, Host
from governor._policy.limits import USUALLY_DENIED
from governor._protocol.specs import BoxSpec
from governor.errors import SandboxNotAvailable


def read_host(spec: BoxSpec) -> Host:
    """Raises if the host has no isolation that the policy accepts."""
    policy, system = spec.policy, os.uname()
    host = Host(os.getuid(), os.getgid(), system.nodename, system.machine)
    obstacle = obstacle_to_bubblewrap(spec) if policy.use_bubblewrap and policy.use_landlock else None
    if spec.bwrap and not obstacle:
        return host._replace(bwrap=abilities_of(spec.bwrap)._replace(is_setuid=False))  # See `start_bwrap`.
    if policy.image:
        raise SandboxNotAvailable(
            f"An image needs bubblewrap, and {obstacle or 'the policy has only Landlock'}. "
            + ("`governor doctor` prints the fix." if obstacle else "Set use_bubblewrap=True.")
        )
    if not policy.use_landlock:
        return host
    from governor._isolation.landlock.abi import abi_of_host

    try:
        return host._replace(landlock_abi=abi_of_host(), obstacle=obstacle)
    except SandboxNotAvailable as error:
        raise _as_fallback(error, obstacle) from None


def needs_scratch(spec: BoxSpec, host: Host) -> bool:
    """Whether the box has private folders on disk. Under bubblewrap, a one-off run's are in memory."""
    if spec.image:
        return False
    if spec.snapshot:  # It may be a sandbox's, and hold files for those folders.
        return True
    return bool(host.landlock_abi) or (spec.is_lasting and (host.bwrap is not None or spec.folder is None))


def plan_for(spec: BoxSpec, host: Host, paths: BoxPaths) -> Plan:
    """It looks at the host's files, and changes none. Every check of the view is made here."""
    if spec.image:
        from governor._isolation.bubblewrap.image import plan_image

        return plan_image(spec, host, paths)
    if host.bwrap:
        from governor._isolation.bubblewrap.plan import plan_bubblewrap

        return plan_bubblewrap(spec, host, paths)
    if host.landlock_abi:
        from governor._isolation.landlock.plan import plan_landlock

        try:
            return plan_landlock(spec, host, paths)
        except SandboxNotAvailable as error:
            raise _as_fallback(error, host.obstacle) from None
    policy = spec.policy
    is_set = {"tmp_bytes": policy.tmp_bytes, "deny_syscalls": set(policy.deny_syscalls) - set(USUALLY_DENIED)}
    warnings = {
        name: f"{name} does nothing without isolation. Set use_bubblewrap=True." for name in is_set if is_set[name]
    }
    workdir = f"{paths.scratch}/work" if paths.scratch else spec.folder or "/"
    enforced = dict.fromkeys(warnings, "none")
    return Plan(policy=policy, env=spec.env, workdir=workdir, enforced=enforced, warnings=warnings)


def check_before_copying(
    spec: BoxSpec, host: Host, paths: BoxPaths, copies: Collection[str], owner: tuple[int, int] | None
) -> None:
    """For Landlock: raise what `plan_for` would, for a policy that binds copies which have yet to be made."""
    from governor._isolation.landlock.plan import checked_view

    try:
        checked_view(spec, paths, owner, unmade=copies)
    except SandboxNotAvailable as error:
        raise _as_fallback(error, host.obstacle) from None


def isolation_for(plan: Plan, spec: BoxSpec) -> Isolation:
    if spec.image and spec.bwrap:
        from governor._isolation.bubblewrap.image import InImage

        return InImage(plan, spec.bwrap)
    if plan.isolation == "bubblewrap" and spec.bwrap:
        from governor._isolation.bubblewrap.sandbox import Bubblewrap

        return Bubblewrap(plan, spec.bwrap)
    if plan.isolation == "none":
        return Isolation(plan)
    from governor._isolation.landlock.sandbox import Landlock

    return Landlock(plan, spec)


def _as_fallback(error: SandboxNotAvailable, obstacle: str | None) -> SandboxNotAvailable:
    if obstacle is None:
        return error
    return SandboxNotAvailable(
        f"Landlock is needed, since {obstacle}. {error} `governor doctor` prints the fix for bubblewrap."
    )
