"""The building blocks, for those who call `subprocess.Popen` themselves. No keeper stands behind these."""

from __future__ import annotations

import math
import os
import shutil
import sys
from collections.abc import Callable

from governor._client.arguments import Argv, checked_argv, checked_env
from governor._client.box_arguments import check_paths, inherited_env
from governor._client.settings import environment
from governor._policy.limits import in_force
from governor._text.warnings import warn_of
from governor.errors import SandboxPolicyError
from governor.policy import SandboxPolicy


def detect_isolation_tools() -> dict[str, str | None]:
    """Where bubblewrap and firejail are on PATH. `governor doctor` also tries whether bubblewrap works."""
    return {"bubblewrap": shutil.which("bwrap"), "firejail": shutil.which("firejail")}


def apply_rlimits_in_child(policy: SandboxPolicy) -> Callable[[], None]:
    """A `preexec_fn` that sets the policy's rlimits, each for one process, and starts a session if the policy says so.

    With no cgroup to lean on, `memory_bytes` is RLIMIT_AS here. RLIMIT_NPROC counts all of the user's tasks, so
    `nproc` is set only for a policy with bubblewrap, and then on top of the tasks that the user has now.
    """
    limits = in_force(vars(policy))
    if sys.platform == "win32":
        warn_of({"rlimits": "Windows has no rlimits, so apply_rlimits_in_child does nothing."})
        return lambda: None
    import resource

    from governor._limits import rlimits
    from governor._linux import procfs

    if space := [limits[name] for name in ("memory_bytes", "address_space_bytes") if name in limits]:
        limits["address_space_bytes"] = min(space)
    chosen, lowered = rlimits.exact(limits)
    notes = rlimits.lowered_notes(limits, lowered)
    if space and "address_space_bytes" not in rlimits.EXACT:
        notes["memory_bytes"] = "This system has no usable RLIMIT_AS, so apply_rlimits_in_child can't limit memory."
    warn_of(notes)
    others = {resource.RLIMIT_CPU: math.ceil(policy.cpu_seconds)} if policy.cpu_seconds else {}
    if policy.nproc and policy.use_bubblewrap and sys.platform == "linux":
        others[resource.RLIMIT_NPROC] = procfs.tasks_of_user(os.getuid()) + policy.nproc + 2  # bwrap adds two
    chosen = dict(chosen) | {which: (rlimits.clamped(which, value),) * 2 for which, value in others.items()}

    def apply() -> None:
        if policy.new_session and os.getsid(0) != os.getpid():
            os.setsid()
        for which, bounds in chosen.items():
            resource.setrlimit(which, bounds)

    return apply


def wrap_with_bubblewrap(argv: Argv, policy: SandboxPolicy) -> list[str]:
    """The command line that runs `argv` in the policy's view; `argv` itself for a policy without isolation."""
    words = list(map(os.fsdecode, checked_argv(argv)))
    if policy.allow_hosts or policy.host_ports or policy.secrets:
        raise SandboxPolicyError(
            "secrets, allow_hosts and host_ports need Governor's proxy, which a command line can't bring. "
            "Use run_sandboxed, SandboxedProcess or Sandbox."
        )
    if name := next((name for name in ("bind_cow", "image", "home") if getattr(policy, name)), None):
        raise SandboxPolicyError(
            f"{name} needs a keeper to mount it, which a command line can't bring. "
            "Use run_sandboxed, SandboxedProcess or Sandbox."
        )
    if policy.use_landlock and not policy.use_bubblewrap:
        raise SandboxPolicyError(
            "A command line can't bring Landlock, so the command would not be isolated. "
            "Set use_bubblewrap=True, or use run_sandboxed, SandboxedProcess or Sandbox."
        )
    check_paths(policy, with_workdir=policy.use_bubblewrap)
    if not policy.use_bubblewrap:
        return words
    from governor._isolation.bubblewrap.diagnosis import find_bwrap

    bwrap = find_bwrap()
    if sys.platform != "linux":
        raise AssertionError("find_bwrap refuses every other system")
    from governor._client.request import policy_record
    from governor._isolation.bubblewrap.abilities import abilities_of
    from governor._isolation.bubblewrap.command_line import words_before_program
    from governor._isolation.bubblewrap.plan import plan_bubblewrap
    from governor._isolation.bubblewrap.repositories import make_hooks_folders
    from governor._isolation.host import BoxPaths, Host
    from governor._protocol.specs import BoxSpec

    abilities, system, everything = abilities_of(bwrap), os.uname(), environment()
    env = inherited_env(policy) | {name: value for name, value in everything.items() if name == b"HOME"}
    env |= checked_env("env", dict(policy.env))
    spec = BoxSpec(policy=policy_record(policy), env=env, folder=policy.workdir, callers_folder=os.getcwd())
    host = Host(os.getuid(), os.getgid(), system.nodename, system.machine, abilities)
    plan = plan_bubblewrap(spec, host, BoxPaths(), can_make_files=False)
    make_hooks_folders(plan.view)
    warn_of(dict(plan.warnings))
    return [bwrap, *words_before_program(plan, everything), *words]
