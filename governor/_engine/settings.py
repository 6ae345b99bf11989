"""From Docker's settings to a policy, or to a refusal. Nothing here looks at the host."""

from __future__ import annotations

from typing import Any, NamedTuple

from governor._engine import fields
from governor._engine.errors import BadRequest, refusal
from governor._engine.fields import Json, field
from governor._policy.limits import PLENTY_OF_FILES
from governor._policy.quantities import format_size
from governor._text.names import quoted
from governor.policy import SANDBOX_WORKSPACE, SandboxPolicy

RESERVED_BYTES = 32 << 20
_LEAST_MEMORY_BYTES = 6 << 20
_USUAL_CPU_PERIOD_US = 100_000

# A container has no budget that it didn't ask for. The limit on tasks only stops a fork bomb.
CONTAINER_DEFAULTS = SANDBOX_WORKSPACE.replace(
    memory_bytes=None,
    memory_reserved_bytes=RESERVED_BYTES,
    nproc=4096,
    nofile=PLENTY_OF_FILES,
    cpu_cores=None,
    wall_seconds=None,
    write_bytes=None,
    protect_git=False,
)

# Each of these would change what a task can do, and a sandbox can't give it.
_REFUSED = {
    "Privileged": "a privileged container",
    "Devices": "the host's devices",
    "DeviceRequests": "GPUs and other devices",
    "DeviceCgroupRules": "rules for devices",
    "CgroupParent": "a parent cgroup",
    "Cgroup": "another container's cgroup",
    "GroupAdd": "added groups",
    "Dns": "its own name servers",
    "DnsSearch": "search domains",
    "Sysctls": "sysctls",
    "MaskedPaths": "its own masked paths",
    "ReadonlyPaths": "its own read-only paths",
    "StorageOpt": "storage options",
    "OomKillDisable": "a memory limit that kills nothing",
    "CpuRealtimePeriod": "real-time scheduling",
    "CpuRealtimeRuntime": "real-time scheduling",
}
# These are honoured only with one of the values here.
_CHOICES = {
    "PidMode": ("private",),
    "IpcMode": ("private", "shareable"),
    "UTSMode": ("private",),
    "UsernsMode": ("private",),
    "CgroupnsMode": ("private",),
    "Runtime": ("runc",),
    "Isolation": ("default",),
    "VolumeDriver": ("local",),
}
# These change how fast a task runs, or nothing at all.
_PASSED_OVER = (
    "CpuShares",
    "CpusetMems",
    "BlkioWeight",
    "BlkioWeightDevice",
    "BlkioDeviceReadBps",
    "BlkioDeviceWriteBps",
    "BlkioDeviceReadIOps",
    "BlkioDeviceWriteIOps",
    "OomScoreAdj",
    "DnsOptions",
)
_ULIMITS = {
    "nofile": "nofile",
    "core": "core_size",
    "stack": "stack_bytes",
    "fsize": "fsize_bytes",
    "as": "address_space_bytes",
}
_TRUE_OF_EVERY_SANDBOX = ("no-new-privileges", "no-new-privileges=true", "apparmor=unconfined", "label=disable")
_LOG_DRIVERS = ("", "json-file", "local", "none")
_RESTART_POLICIES = ("", "no", "always", "unless-stopped", "on-failure")


class Translation(NamedTuple):
    policy: SandboxPolicy
    asked_for: frozenset[str]  # These are the outcomes of the limits that the container chose itself.
    warnings: list[str]


def translate(config: Json, host_config: Json, defaults: SandboxPolicy, pool_bytes: int | None) -> Translation:
    """The policy has neither the container's image nor its mounts, which are not known without the store."""
    _refuse_what_cannot_be_given(host_config)
    warnings = [
        f"{name} is passed over: a sandbox has no such setting." for name in _PASSED_OVER if host_config.get(name)
    ]
    _check_security_options(host_config, warnings)
    asked = _memory(host_config) | _cpu(host_config, warnings) | _ulimits(host_config, warnings)
    if field(host_config, "PidsLimit", int) > 0:
        asked["nproc"] = host_config["PidsLimit"]
    if pool_bytes and asked.get("memory_bytes", 0) > pool_bytes:
        warnings.append(f"Memory is more than the pool has, so the container's limit is {format_size(pool_bytes)}.")
        del asked["memory_bytes"]
        defaults = defaults.replace(memory_bytes=pool_bytes)

    memory_bytes = asked.get("memory_bytes") or defaults.memory_bytes or (pool_bytes and pool_bytes // 2)
    reserved_bytes = field(host_config, "MemoryReservation", int) or defaults.memory_reserved_bytes
    if memory_bytes and reserved_bytes:
        reserved_bytes = min(reserved_bytes, memory_bytes)
    changes = asked | {
        "memory_bytes": memory_bytes,
        "memory_reserved_bytes": reserved_bytes,
        "use_bubblewrap": True,
        "use_landlock": False,
        "home": None,
        "kill_on": (),  # At the memory limit one process is killed, and the others go on.
        "hostname": config["Hostname"],
        "workdir": config["WorkingDir"] or "/",
    }
    limits = {"memory": "memory_bytes", "pids": "nproc", "file_size": "fsize_bytes"}
    asked_for = frozenset(limit for limit, name in limits.items() if name in asked)
    return Translation(defaults.replace(**changes), asked_for, warnings)


def _refuse_what_cannot_be_given(host_config: Json) -> None:
    for name, meaning in _REFUSED.items():
        if host_config.get(name):
            raise refusal(f"{name} ({meaning})")
    for name, choices in _CHOICES.items():
        value = field(host_config, name, str)
        if value and value not in choices:
            raise refusal(f"The {name} {quoted(value)}")
    driver = field(field(host_config, "LogConfig", dict), "Type", str)
    if driver not in _LOG_DRIVERS:
        raise BadRequest(f"Governor has no log driver {quoted(driver)} (LogConfig). Use json-file, local or none.")
    restart_policy = field(host_config, "RestartPolicy", dict)
    name = field(restart_policy, "Name", str)
    if name not in _RESTART_POLICIES:
        raise BadRequest(f"invalid restart policy {quoted(name)}. Use {', '.join(_RESTART_POLICIES[1:])}.")
    if field(restart_policy, "MaximumRetryCount", int) and name != "on-failure":
        raise BadRequest("invalid restart policy: maximum retry count can only be used with 'on-failure'.")
    if field(host_config, "AutoRemove", bool) and name not in ("", "no"):
        raise BadRequest("can't create 'AutoRemove' container with restart policy. Drop one of the two.")


def _memory(host_config: Json) -> dict[str, Any]:
    memory_bytes = field(host_config, "Memory", int)
    with_swap_bytes = field(host_config, "MemorySwap", int)
    if not memory_bytes:
        return {}
    if memory_bytes < _LEAST_MEMORY_BYTES:
        raise BadRequest("Minimum memory limit allowed is 6MB.")
    if not with_swap_bytes:
        return {"memory_bytes": memory_bytes}
    if 0 < with_swap_bytes < memory_bytes:
        raise BadRequest("Minimum memoryswap limit should be larger than memory limit, since it includes that.")
    swap_bytes = None if with_swap_bytes < 0 else with_swap_bytes - memory_bytes
    return {"memory_bytes": memory_bytes, "swap_bytes": swap_bytes}


def _cpu(host_config: Json, warnings: list[str]) -> dict[str, Any]:
    rates = []
    if field(host_config, "NanoCpus", int):
        rates.append(host_config["NanoCpus"] / 1e9)
    if field(host_config, "CpuQuota", int) > 0:
        rates.append(host_config["CpuQuota"] / (field(host_config, "CpuPeriod", int) or _USUAL_CPU_PERIOD_US))
    if field(host_config, "CpusetCpus", str):
        rates.append(_cpus_in(host_config["CpusetCpus"]))
        warnings.append("CpusetCpus limits the container to the time of that many CPUs, and doesn't choose them.")
    return {"cpu_cores": min(rates)} if rates else {}


def _cpus_in(cpuset: str) -> int:
    count = 0
    for span in cpuset.split(","):
        first, _, last = span.partition("-")
        try:
            count += int(last or first) - int(first) + 1
        except ValueError:
            raise BadRequest(f"CpusetCpus takes a list such as 0-2,4, not {quoted(cpuset)}.") from None
    return count


def _ulimits(host_config: Json, warnings: list[str]) -> dict[str, Any]:
    limits = {}
    for ulimit in fields.objects(host_config, "Ulimits"):
        name = field(ulimit, "Name", str)
        soft = field(ulimit, "Soft", int)
        if name in ("memlock", "nproc"):
            warnings.append(f"The ulimit {name} is passed over. Memory and PidsLimit bound the whole container.")
        elif name not in _ULIMITS:
            raise refusal(f"The ulimit {quoted(name)}")
        elif soft >= 0:
            limits[_ULIMITS[name]] = soft
    return limits


def _check_security_options(host_config: Json, warnings: list[str]) -> None:
    for option in fields.words(host_config, "SecurityOpt"):
        setting = option.replace(":", "=", 1)
        if setting == "seccomp=unconfined":
            warnings.append("seccomp=unconfined is passed over. The engine's --deny-syscalls says what is denied.")
        elif setting not in _TRUE_OF_EVERY_SANDBOX:
            raise refusal(f"The SecurityOpt {quoted(option)}")
