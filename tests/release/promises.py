"""What a program can rely on, as one line of text for each fact. It observes whichever Governor is imported."""

import contextlib
import dataclasses
import enum
import functools
import inspect
import io
import json
import re
import sys
from importlib import import_module

from service.scraping import serving
from support.callers import GOVERNOR, call

import governor
from governor.cli import COMMANDS, main

OTHER_NAMES = {"governor.config": ["Config", "policy_with"], "governor.errors": ["OutsideViewError"]}
SPECIAL_METHODS = ("__enter__", "__exit__", "__aenter__", "__aexit__")
EXITS = [
    "--help",
    "no-such-command",
    "run -- true",
    "run -- sh exit-3",
    "run -- sh kill-self",
    "run --timeout 50ms -- sleep 60",
    "run --memory lots -- true",
    "run --no-such-flag -- true",
    "run -- ./exit-3",
    "run -- no-such-program",
    "batch jobs.jsonl",
    "batch no-such-file --out results.jsonl",
    "kill ffffffffffffffff",
    "show ffffffffffffffff",
]
JOBS = [{"id": 1, "argv": ["printf", "\\377"]}, {"id": 2, "argv": ["no-such-program"]}]


def say(*words):
    """What a command prints. It runs in this process, which is quicker."""
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main(list(words)) == 0, words
    return out.getvalue()


def library():
    for module, names in ({"governor": governor.__all__} | OTHER_NAMES).items():
        for name in names:
            yield from _of_value(f"{module}.{name}", getattr(import_module(module), name))


def _of_value(name, value):
    if dataclasses.is_dataclass(type(value)):
        for field, setting in vars(value).items():
            # Of the system's folders, a profile binds those that the host has.
            yield f"{name}.{field} is {setting[:1] if field == 'bind_ro' else setting!r}"
        return
    assert getattr(import_module(value.__module__), value.__name__) is value
    yield f"{name} is defined in {value.__module__}"
    if not inspect.isclass(value):
        yield from _of_function(name, value)
        return
    yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:] if base.__module__ == "builtins")
    if issubclass(value, enum.Enum):
        yield from (f"{name}.{member.name} is {member.value!r}" for member in value)
        return
    for key, member in inspect.getmembers(value):
        if (key[0] != "_" or key in SPECIAL_METHODS) and not hasattr(Exception, key):
            yield f"{name} has {key}"
        if inspect.isfunction(member) and (key[0] != "_" or key == "__init__"):
            yield from _of_function(f"{name}.{key}", member)


def _of_function(name, function):
    parameters = inspect.signature(function).parameters.values()
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    yield f"{name} is {'awaited' if inspect.iscoroutinefunction(function) else 'called'} with ({', '.join(required)})"
    for position, p in enumerate(parameters):
        if p.name != "self":
            place = f"at {position}" if p.kind is p.POSITIONAL_OR_KEYWORD else f"as {p.kind.description}"
            yield f"{name} takes {p.name} {place}" + (
                "" if p.default is p.empty else f", by default {_named(p.default)}"
            )


def _named(default):
    known = {name: getattr(governor, name) for name in governor.__all__} | {"sys.executable": sys.executable}
    return next((name for name, value in known.items() if value is default), repr(default))


def flags():
    for command in COMMANDS:
        for entry in re.findall(r"^  (-\S+(?: \S+)*)", say(command, "--help"), re.MULTILINE):
            for flag, value in re.findall(r"(--[\w-]+)( [A-Z{])?", re.sub(r" [a-z].*", "", entry)):
                yield f"governor {command} takes {flag}{' VALUE' if value else ''}"


def exit_statuses():
    """It needs a scratch folder as its own."""
    for name, text in {"exit-3": "exit 3", "kill-self": "kill $$"}.items():
        with open(name, "w") as file:
            file.write(text)
    for line in EXITS:
        yield f"governor {line} exits {call([*GOVERNOR, *line.split()], 'portable').returncode}"


def json_and_metrics():
    """It needs a scratch folder as its own, and an empty state folder."""
    with open("jobs.jsonl", "w") as file:
        file.writelines(json.dumps(job) + "\n" for job in JOBS)
    summary = call([*GOVERNOR, "batch", "jobs.jsonl", "--out", "results.jsonl", "--json"], "portable").stdout
    yield from _keys("batch", json.loads(summary))
    with open("results.jsonl") as file:
        yield from _keys("a batch's results", [json.loads(line) for line in file])
    call([*GOVERNOR, "run", "--result", "result.json", "--timeout", "50ms", "--", "sleep", "60"], "portable")
    with open("result.json") as file:
        result = json.load(file)
    yield from _keys("run --result", result)
    yield from _keys("show, of a past run", json.loads(say("show", result["run_id"], "--json")))
    yield from _keys("doctor", json.loads(call([*GOVERNOR, "doctor", "--json"]).stdout))
    pool = governor.Pool("pinned", memory_bytes=4 << 30, nproc=100)
    start = functools.partial(governor.SandboxedProcess, ["sleep", "200"], pool=pool, backend="portable")
    with start(governor.SANDBOX_DEFAULT) as run, serving() as service:
        yield from _metrics(service)
        for line in ("ps", "top", "show RUN", "pause RUN", "resume RUN", "set RUN --memory 1G", "kill RUN"):
            yield from _keys(line, json.loads(say(*line.replace("RUN", run.run_id).split(), "--json")))
    for line in ("history", "history --summary"):
        yield from _keys(line, json.loads(say(*line.split(), "--json")))


def _keys(source, value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from _keys(source, item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"the JSON of {source} has {path}.{key}"
            yield from _keys(source, item, f"{path}.{key}")


def _metrics(service):
    yield f"/healthz says {service.get('/healthz')!r}"
    for name, kind in re.findall(r"^# TYPE (governor\S+) (\w+)", service.get("/metrics"), re.MULTILINE):
        yield f"{name} is a {kind}"
    for sample in service.scrape().samples:
        if sample.name.startswith("governor"):
            yield f"{sample.name} has the labels ({', '.join(sorted(sample.labels))})"
            if "le" in sample.labels:
                yield f"{sample.name} has the bound {sample.labels['le']}"


KINDS = {kind.__name__: kind for kind in (library, flags, exit_statuses, json_and_metrics)}
