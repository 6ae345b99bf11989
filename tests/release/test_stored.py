"""Whatever a release stored opens whole."""

import json
import shutil
import time
from pathlib import Path

import pytest
from service.scraping import serving
from support.callers import GOVERNOR, call

from governor import SandboxPolicy, load_config, run_sandboxed


def read(path):
    return json.loads(path.read_text())


def holds(new, old):
    """Whether the JSON of `new` has all that `old` has."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def put(sample, path):
    path.parent.parent.mkdir(0o700, exist_ok=True)
    path.parent.mkdir(0o700)
    shutil.copyfile(sample, path)


def test_a_config_file(samples):
    config, then = load_config(samples / "config.toml"), read(samples / "config.json")
    for name, fields in then["profiles"].items():
        assert config.profile(name) == SandboxPolicy(**fields)
    assert {name: getattr(config.pool("evals"), name) for name in then["pool"]} == then["pool"]


@pytest.mark.parametrize(
    "sample", sorted(Path(__file__).parent.glob("*/drained.json")), ids=lambda path: path.parent.name
)
def test_a_drained_pool_stays_drained(sample, state, cli):
    ((name, text),) = read(sample).items()
    put(sample, state / name)
    (state / name).write_bytes(bytes.fromhex(text))
    assert [(row["pool"], row["drained"]) for row in cli("pool", "--json").json] == [("evals", True)]


def test_a_half_done_batch_is_finished_and_no_job_is_run_twice(samples, tmp_path):
    before = (samples / "results.jsonl").read_bytes()
    (out := tmp_path / "results.jsonl").write_bytes(before)
    done = call(
        [*GOVERNOR, "batch", samples / "jobs.jsonl", "--out", out, "--json", "--profile", "default"], "portable"
    )
    assert json.loads(done.stdout)["outcomes"] == {"exited": 3, "wall_time": 1, "not_started": 1}
    nothing, added = out.read_bytes().split(before[: before.rindex(b"\n") + 1])
    results = {record["id"]: record["stdout"] for record in map(json.loads, added.splitlines())}
    assert (nothing, results) == (b"", {"torn": "again\n", "not begun": "new\n"})


def test_history_is_read_and_added_to(samples, state, cli):
    put(samples / "history.jsonl", state / "history/000000000000.jsonl")
    then = read(samples / "history.json")
    assert then and holds(cli("history", "--json").json, then)
    assert all(record["message"] in " ".join(cli("show", record["run_id"]).out.split()) for record in then)
    new = run_sandboxed(["true"], backend="portable")
    assert {run["run_id"] for run in cli("history", "--json").json} == {new.run_id, *(run["run_id"] for run in then)}


def counted(metrics, then):
    return [[name, labels, metrics(name.removeprefix("governor_"), **labels)] for name, labels, _ in then]


def test_the_services_totals_go_on_from_where_they_were(samples, state):
    """With no history beside them, the figures can come only from the totals."""
    put(samples / "totals", state / "service/totals")
    then = read(samples / "totals.json")
    assert any(value for *_, value in then)
    with serving("--expire", f"{time.time():.0f}s") as service:
        assert counted(service.settled(), then) == then


def test_history_that_the_totals_hold_is_not_counted_again(samples, state):
    put(samples / "totals", state / "service/totals")
    put(samples / "history.jsonl", state / "history/000000000000.jsonl")
    then = read(samples / "totals.json")
    with serving("--expire", f"{time.time():.0f}s") as service:
        assert counted(service.settled(), then) == then
