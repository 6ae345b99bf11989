"""Write a release's samples, with that release's own code. They are never changed afterwards.

cd tests && PYTHONPATH=CHECKOUT_OF_THE_RELEASE python -m release.record release/VERSION
"""

import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from service.scraping import serving
from support.callers import GOVERNOR, call

import governor
from release import promises, store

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
bind_rw = ["/srv/project"]
bind_at = { "/srv/project" = "/project" }
hide = ["/srv/project/.env"]
protect_git = true
deny_network = true
allow_hosts = ["*.example.org"]
host_ports = [11434]

[pools.evals]
memory_bytes = "64G"
nproc = 4096
max_running = 32
overcommit = 1.5
shared_queue = true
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
    pool = {name: value for name, value in vars(config.pool("evals")).items() if name != "name" and name[0] != "_"}
    write_json(folder / "config.json", {"profiles": profiles, "pool": pool})


def record_drain(folder, state):
    promises.say("pool", "drain", "evals", "--config", str(folder / "config.toml"))
    (path,) = state.rglob("*.drained")
    write_json(folder / "drained.json", {str(path.relative_to(state)): path.read_bytes().hex()})


def record_batch(folder, state):
    """Three jobs are done, and the driver was killed as it stored the fourth. The service has counted the runs."""
    jobs, results = folder / "jobs.jsonl", folder / "results.jsonl"
    jobs.write_text("".join(json.dumps(job) + "\n" for job in JOBS[:4]))
    call([*GOVERNOR, "batch", jobs, "--out", results, "--jobs", 1, "--profile", "default"], check=True)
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


def record_store(folder, state):
    store.record(folder / "store.tar.gz")


def record_promises(kind):
    def record(folder, state):
        checkout = Path(governor.__file__).parents[1]
        manual = " ".join(page.read_text() for page in (checkout / "README.md", *checkout.glob("docs/*.md")))
        shown = set(re.findall(r"--[\w-]+|\w+", manual))
        shown |= {f"governor_{word}" for word in shown}  # The table of metrics may leave their prefix out.
        lines = sorted({line for line in promises.KINDS[kind]() if re.split(r"[ .]", line)[-1] in shown})
        (folder / f"{kind}.txt").write_text("".join(line + "\n" for line in lines))

    return record


def main(folder):
    folder.mkdir()
    for record in (record_config, record_drain, record_batch, *map(record_promises, promises.KINDS), record_store):
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)
            os.environ |= {"GOVERNOR_STATE_DIR": f"{scratch}/state", "GOVERNOR_BACKEND": "portable"}
            record(folder, Path(scratch, "state"))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
