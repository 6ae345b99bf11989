"""A new container's Config: what its client gave, checked, and laid over its image's settings."""

from __future__ import annotations

import signal

from governor._engine import fields
from governor._engine.errors import BadRequest, refusal
from governor._engine.fields import Json, field
from governor._text.names import quoted

_SWITCHES = ("AttachStdin", "AttachStdout", "AttachStderr", "Tty", "OpenStdin", "StdinOnce")
_HEALTH_TIMES = ("Interval", "Timeout", "StartPeriod", "StartInterval")
_LEAST_HEALTH_TIME_NS = 10**6


def config_from(body: Json, image_config: Json, container_id: str) -> Json:
    for name in ("Domainname", "MacAddress"):
        if body.get(name):
            raise refusal(name)
    config: Json = {name: field(body, name, bool) for name in _SWITCHES}
    config["Image"] = field(body, "Image", str)
    config["Hostname"] = field(body, "Hostname", str) or container_id[:12]
    config["Domainname"] = ""
    for name in ("User", "WorkingDir", "StopSignal"):
        config[name] = field(body, name, str) or field(image_config, name, str)
    for name in ("ExposedPorts", "Volumes"):
        config[name] = field(image_config, name, dict) | field(body, name, dict) or None
    config["Labels"] = fields.labels(image_config) | fields.labels(body)
    config["Env"] = _merged_env(fields.words(body, "Env"), fields.words(image_config, "Env"))
    config["Entrypoint"], config["Cmd"] = _entrypoint_and_command(body, image_config)
    healthcheck = _healthcheck(field(body, "Healthcheck", dict), field(image_config, "Healthcheck", dict))
    if healthcheck:
        config["Healthcheck"] = healthcheck
    if body.get("StopTimeout") is not None:
        config["StopTimeout"] = field(body, "StopTimeout", int)
    if field(body, "NetworkDisabled", bool):
        config["NetworkDisabled"] = True
    if config["StopSignal"]:
        signal_number(config["StopSignal"])
    check_workdir(config["WorkingDir"])
    return config


def check_workdir(path: str) -> None:
    if path and not path.startswith("/"):
        raise BadRequest(f"the working directory {quoted(path)} is invalid, it needs to be an absolute path.")


def variables_in(settings: list[str]) -> dict[str, str]:
    """A name with no `=` after it sets nothing."""
    variables = {}
    for setting in settings:
        name, has_value, value = setting.partition("=")
        if not name:
            raise BadRequest("invalid environment variable: one has no name. Write NAME=VALUE.")
        if has_value:
            variables[name] = value
    return variables


def signal_number(text: str) -> int:
    """Read `9`, `KILL` or `SIGKILL`."""
    name = "SIG" + text.upper().removeprefix("SIG")
    if name in signal.Signals.__members__:
        return signal.Signals[name].value
    if text in map(str, map(int, signal.valid_signals())):
        return int(text)
    raise BadRequest(f"invalid signal: {quoted(text)}. Give a name such as SIGTERM, or a number.")


def _merged_env(given: list[str], of_image: list[str]) -> list[str]:
    variables_in(given)
    names = {setting.partition("=")[0] for setting in given}
    return given + [setting for setting in of_image if setting.partition("=")[0] not in names]


def _entrypoint_and_command(body: Json, image_config: Json) -> tuple[list[str] | None, list[str] | None]:
    """An entrypoint of the client's also drops the image's command. The entrypoint [""] means none."""
    entrypoint = fields.words(body, "Entrypoint")
    command = fields.words(body, "Cmd")
    if not entrypoint and not command:
        command = fields.words(image_config, "Cmd")
    if body.get("Entrypoint") is None:
        entrypoint = fields.words(image_config, "Entrypoint")
    if entrypoint == [""]:
        entrypoint = []
    if not entrypoint and not command:
        raise BadRequest("no command specified. The image has none, so give the container one.")
    return entrypoint or None, command or None


def _healthcheck(given: Json, of_image: Json) -> Json:
    healthcheck = of_image | {name: value for name, value in given.items() if value}
    test = fields.words(healthcheck, "Test")
    if test and test[0] != "NONE" and (test[0] not in ("CMD", "CMD-SHELL") or len(test) < 2):
        raise BadRequest(f"A health check's Test must be NONE, or CMD or CMD-SHELL and a command, not {quoted(test)}.")
    for name in _HEALTH_TIMES:
        time_ns = field(healthcheck, name, int)
        if time_ns and time_ns < _LEAST_HEALTH_TIME_NS:
            raise BadRequest(f"{name} in Healthcheck cannot be less than 1ms. It is in nanoseconds.")
    if field(healthcheck, "Retries", int) < 0:
        raise BadRequest("Retries in Healthcheck cannot be negative.")
    return healthcheck
