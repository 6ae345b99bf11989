"""A container as `docker inspect` and `docker ps` show it."""

from __future__ import annotations

import shlex
import time

from governor._engine.container import Container
from governor._engine.fields import Json
from governor._engine.fittings import shown_mounts
from governor._engine.record import State
from governor._engine.times import NS_PER_S, rfc3339, rough_duration

# Clients read these without asking whether they are there.
_USUAL_HOST_CONFIG = {
    "NetworkMode": "bridge",
    "LogConfig": {"Type": "json-file", "Config": {}},
    "RestartPolicy": {"Name": "no", "MaximumRetryCount": 0},
    "PortBindings": {},
    "Runtime": "runc",
    "Binds": None,
    "AutoRemove": False,
    "Privileged": False,
    "ReadonlyRootfs": False,
    "Memory": 0,
    "NanoCpus": 0,
}


def inspected(container: Container) -> Json:
    record = container.record
    host_config = _USUAL_HOST_CONFIG | {name: value for name, value in record.host_config.items() if value is not None}
    log_config = record.host_config.get("LogConfig") or {}
    host_config["LogConfig"] = {"Type": log_config.get("Type") or "json-file", "Config": log_config.get("Config") or {}}
    execs = container.engine.containers.execs_of(container)
    return {
        "Id": record.id,
        "Name": f"/{record.name}",
        "Created": rfc3339(record.created_ns),
        "Path": record.argv[0],
        "Args": record.argv[1:],
        "State": _state(container),
        "Image": f"sha256:{record.image_id}",
        "RestartCount": record.restart_count,
        "Driver": "governor",
        "Platform": "linux",
        "ExecIDs": [command.id for command in execs if command.exit_code is None] or None,
        "Config": record.config,
        "HostConfig": host_config,
        "Mounts": shown_mounts(container),
        "NetworkSettings": container.engine.networks.settings_of(container) | {"Ports": _ports(container)},
    }


def listed(container: Container) -> Json:
    record = container.record
    return {
        "Id": record.id,
        "Names": [f"/{record.name}"],
        "Image": record.config["Image"],
        "ImageID": f"sha256:{record.image_id}",
        "Command": shlex.join(record.argv),
        "Created": record.created_ns // NS_PER_S,
        "Labels": container.labels,
        "State": record.state,
        "Status": _status(container),
        "Ports": _listed_ports(container),
        "HostConfig": {"NetworkMode": record.host_config.get("NetworkMode") or "bridge"},
        "Mounts": shown_mounts(container),
        "NetworkSettings": {"Networks": container.engine.networks.settings_of(container)["Networks"]},
    }


def _state(container: Container) -> Json:
    record = container.record
    state = {
        "Status": record.state,
        "Running": container.is_live or record.state is State.RESTARTING,
        "Paused": record.state is State.PAUSED,
        "Restarting": record.state is State.RESTARTING,
        "OOMKilled": record.was_oom_killed,
        "Dead": False,
        "Pid": container.program.process.pid if container.program else 0,
        "ExitCode": record.exit_code,
        "Error": record.error,
        "StartedAt": rfc3339(record.started_ns),
        "FinishedAt": rfc3339(record.finished_ns),
    }
    return state | {"Health": container.health.shown()} if container.health else state


def _status(container: Container) -> str:
    record = container.record
    if record.state is State.CREATED:
        return "Created"
    if record.state is State.REMOVING:
        return "Removal In Progress"
    if not container.is_live:
        return f"{record.state.title()} ({record.exit_code}) {rough_duration(time.time_ns() - record.finished_ns)} ago"
    status = f"Up {rough_duration(time.time_ns() - record.started_ns)}"
    if record.state is State.PAUSED:
        return f"{status} (Paused)"
    if container.health:
        return f"{status} ({container.health.status.replace('starting', 'health: starting')})"
    return status


def _ports(container: Container) -> Json:
    if not container.is_live:
        return {}
    return dict.fromkeys(container.record.config["ExposedPorts"] or ()) | container.ports


def _listed_ports(container: Container) -> list[Json]:
    rows = []
    for name, places in _ports(container).items():
        port, _, protocol = name.partition("/")
        if not port.isdecimal():
            continue
        inside = {"PrivatePort": int(port), "Type": protocol or "tcp"}
        published = [inside | {"IP": place["HostIp"], "PublicPort": int(place["HostPort"])} for place in places or ()]
        rows += published or [inside]
    return rows
