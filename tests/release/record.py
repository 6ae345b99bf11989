"""Write a release's samples, with that release's own code. They are never changed afterwards.

cd tests && PYTHONPATH=CHECKOUT_OF_THE_RELEASE python -m release.record release/VERSION
"""

import json
import os
import pickle
import shutil
import socket
import sys
import tempfile
from pathlib import Path

from service.scraping import serving
from support.callers import GOVERNOR, call
from support.waiting import until

import governor
from release import promises
from release.stand_in import framed, receive

CONFIG = """\
version = 1

[profiles.workspace]
extends = "off"
memory_bytes = "1.5G"
wall_seconds = "1h30m"
bind_ro = ["/usr"]
use_bubblewrap = true
keep_env = ["PATH"]

[profiles.build]
extends = "workspace"
wall_seconds = "none"
kill_on = ["memory", "pids"]

[pools.evals]
memory_bytes = "64G"
nproc = 4096
max_running = 32
overcommit = 1.5
"""
JOBS = [
    {"id": "done", "argv": ["cat", "-", "f"], "stdin": "é", "files": {"f": "!"}, "agent": "first"},
    {"id": 2, "argv": ["sleep", "60"], "policy": {"wall_seconds": "100ms", "cpu_seconds": None}},
    {"id": "missing", "argv": ["no-such-program"]},
    {"id": "torn", "argv": ["echo", "again"], "env": {"N": 1}, "cwd": "/"},
    {"id": "not begun", "argv": ["echo", "new"]},
]


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1) + "\n")


def record_config(folder, state):
    (folder / "config.toml").write_text(CONFIG)
    config = governor.load_config(folder / "config.toml")
    profiles = {name: vars(config.profile(name)) for name in ("workspace", "build")}
    write_json(folder / "config.json", {"profiles": profiles, "pool": config.pool("evals")._settings()})


def record_pickles(folder, state):
    policy = governor.SandboxPolicy(wall_seconds=0.1, memory_bytes=1 << 28, bind_rw=["/tmp"], keep_env=["PATH"])
    result = governor.run_sandboxed(["sh", "-c", "echo out; echo err >&2; sleep 60"], policy)
    pool = governor.Pool("evals", memory_bytes=1 << 30, nproc=64, cpu_cores=1.5, max_running=3, overcommit=2.0)
    values = {"policy": policy, "result": result, "pool": pool, "error": governor.SandboxKilled(result)}
    (folder / "values.pickle").write_bytes(pickle.dumps(values | {"warning": governor.BudgetWarning("disk", 8, 10)}))
    write_json(folder / "values.json", {"policy": vars(policy), "result": result.to_dict(), "pool": pool._settings()})


def record_batch(folder, state):
    """Three jobs are done, and the driver was killed as it stored the fourth. The service has counted the runs."""
    jobs, results = folder / "jobs.jsonl", folder / "results.jsonl"
    jobs.write_text("".join(json.dumps(job) + "\n" for job in JOBS[:4]))
    call([*GOVERNOR, "batch", jobs, "--out", results, "--jobs", 1], check=True)
    os.truncate(results, results.stat().st_size - 200)
    jobs.write_text("".join(json.dumps(job) + "\n" for job in JOBS))
    with serving() as service:
        samples = service.settled().samples
        service.process.terminate()
        service.process.wait()
    write_json(folder / "totals.json", [sample[:3] for sample in samples if sample.name.endswith(("_total", "_count"))])
    shutil.copy(state / "service/totals", folder)
    shutil.copy(state / "history/000000000000.jsonl", folder / "history.jsonl")
    (folder / "history.json").write_text(promises.say("history", "--json"))


def record_live_run(folder, state):
    """A keeper's file, and its answers to each request that the operator's commands send."""
    answers = {}
    with governor.SandboxedProcess(["sleep", "200"], governor.SANDBOX_DEFAULT, agent="veteran") as run:
        (path,) = until(lambda: [path for path in state.glob("live/*.run") if b"veteran" in path.read_bytes()])
        shutil.copy(path, folder / "live.run")
        for verb in ("status", "pause", "resume", "update", "terminate"):
            argument = {"update": {"nproc": 9}, "terminate": "an operator (governor kill)"}.get(verb)
            with socket.socket(socket.AF_UNIX) as connection:
                connection.connect(str(path.with_suffix(".sock")))
                connection.sendall(framed((verb, run.run_id, argument)))
                answers[verb] = receive(connection.makefile("rb")).hex()
    write_json(folder / "live.json", answers)


def record_promises(kind):
    def record(folder, state):
        lines = sorted(set(promises.KINDS[kind]()))
        (folder / f"{kind}.txt").write_text("".join(line + "\n" for line in lines))

    return record


def main(folder):
    folder.mkdir()
    for record in (record_config, record_pickles, record_batch, record_live_run, *map(record_promises, promises.KINDS)):
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)
            os.environ |= {"GOVERNOR_STATE_DIR": f"{scratch}/state", "GOVERNOR_BACKEND": "portable"}
            record(folder, Path(scratch, "state"))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
