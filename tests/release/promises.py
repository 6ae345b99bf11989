"""The names, flags, JSON keys and metrics of whichever Governor is imported, as one line of text for each."""

import contextlib
import dataclasses
import functools
import inspect
import io
import json
import re
from importlib import import_module

from service.scraping import serving
from support.callers import GOVERNOR, call

import governor
from governor.cli import COMMANDS, main

OTHER_NAMES = {"governor.config": ["Config", "policy_with"], "governor.errors": ["OutsideViewError"]}
JOBS = [{"id": 1, "argv": ["printf", "\\377"]}, {"id": 2, "argv": ["no-such-program"]}]


def say(*words):
    """What a command prints. It runs in this process, which is quicker."""
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main(list(words)) == 0, words
    return out.getvalue()


def names():
    for module, public in ({"governor": governor.__all__} | OTHER_NAMES).items():
        for name in public:
            yield f"{module} has {name}"
            if inspect.isclass(value := getattr(import_module(module), name)):
                fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
                for key in (*dir(value), *fields):
                    if key[0] != "_" and not hasattr(Exception, key) and not hasattr(str, key):
                        yield f"{module}.{name} has {key}"


def flags():
    for command in COMMANDS:
        for entry in re.findall(r"^  (-\S+(?: \S+)*)", say(command, "--help"), re.MULTILINE):
            for flag in re.findall(r"--[\w-]+", re.sub(r" [a-z].*", "", entry)):
                yield f"governor {command} takes {flag}"


def json_and_metrics():
    """It needs a scratch folder as its own, and an empty state folder."""
    with open("jobs.jsonl", "w") as file:
        file.writelines(json.dumps(job) + "\n" for job in JOBS)
    summary = call(
        [*GOVERNOR, "batch", "jobs.jsonl", "--out", "results.jsonl", "--json", "--profile", "default"], "portable"
    ).stdout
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
    for name in re.findall(r"^# TYPE (governor\S+) ", service.get("/metrics"), re.MULTILINE):
        yield f"the metrics have {name}"
    for sample in service.scrape().samples:
        if sample.name.startswith("governor"):
            yield from (f"{sample.name} has the label {label}" for label in sample.labels)


KINDS = {kind.__name__: kind for kind in (names, flags, json_and_metrics)}
