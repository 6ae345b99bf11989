"""Five harnesses from PyPI, unchanged, under `governor docker`. Each scores a right and a wrong solution."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support.command import pull
from support.host import CHECKOUT
from support.images import entry, folder, tar_of, write_layout
from support.insides import remove_folder

BIN = Path(sys.executable).parent
HERE = Path(__file__).parent
IMAGE = "harness/adder:1"
BROKEN = "def add(a, b):\n    return a - b\n"
CHECK = "python3 -B -c 'import adder; assert adder.add(2, 3) == 5'"
OPERATORS = {"right": "+", "wrong": "*"}
FIXES = {name: f"sed -i 's/a - b/a {operator} b/' /testbed/adder.py" for name, operator in OPERATORS.items()}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (plugins := home / ".docker/cli-plugins").mkdir(parents=True)
    (plugins / "docker-compose").symlink_to(CHECKOUT / "build/docker/bin/docker-compose")
    layers = [(CHECKOUT / f"build/harness-image/{name}.tar").read_bytes() for name in ("debian", "server")]
    layers.append(tar_of(folder("testbed"), entry("testbed/adder.py", BROKEN.encode())))
    settings = {"WorkingDir": "/testbed", "Env": ["PATH=/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("GOVERNOR_STORE_DIR", str(home / "store"))
        pull(write_layout(home / "image", layers, compression="", **settings), IMAGE)
        yield home
    remove_folder(str(home / "store"))


@pytest.fixture
def under_governor(home, tmp_path, monkeypatch):
    monkeypatch.setenv("GOVERNOR_STORE_DIR", str(home / "store"))

    def run(*argv):
        command = [BIN / "governor", "docker", "--", *argv]
        return subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True).stdout

    return run


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def test_swe_bench(under_governor, tmp_path):
    script = [
        "#!/bin/bash",
        "set -uxo pipefail",
        "cd /testbed",
        ": '>>>>> Start Test Output'",
        f"{CHECK} && echo PASSED test_add || echo FAILED test_add",
        ": '>>>>> End Test Output'",
    ]
    instance = {
        "image": IMAGE,
        "repo": "harness/adder",
        "version": "1",
        "eval_script": "\n".join(script),
        "log_parser": "parse_log_pytest",
        "eval_type": "pass_and_fail",
        "FAIL_TO_PASS": ["test_add"],
        "PASS_TO_PASS": [],
    }
    patch = "--- a/adder.py\n+++ b/adder.py\n@@ -1,2 +1,2 @@\n def add(a, b):\n-    return a - b\n+    return a {} b\n"
    predictions = [
        {"instance_id": name, "model_name_or_path": "script", "model_patch": patch.format(operator)}
        for name, operator in OPERATORS.items()
    ]
    (tmp_path / "tasks.json").write_text(json.dumps([instance | {"instance_id": name} for name in OPERATORS]))
    (tmp_path / "predictions.json").write_text(json.dumps(predictions))
    options = ["--dataset_name", "tasks.json", "--predictions_path", "predictions.json", "--run_id", "trial"]
    under_governor(sys.executable, "-m", "swebench.harness.run_evaluation", *options)
    [report] = [json.loads(text) for path in tmp_path.rglob("*.json") if "resolved_ids" in (text := path.read_text())]
    assert (report["resolved_ids"], report["unresolved_ids"], report["error_ids"]) == (["right"], ["wrong"], [])
    assert report["unstopped_containers"] == []


# The solution comes from a second container, so a score shows that the two reach each other.
def sidecar(fixes):
    listens = "import socket; socket.create_connection(('localhost', 80))"
    writes = "".join(f'echo "{fix}" >{name}; ' for name, fix in fixes.items())
    return {
        "image": IMAGE,
        "init": True,
        "command": ["sh", "-c", f"{writes} exec python3 -m http.server 80"],
        "healthcheck": {"test": ["CMD", "python3", "-c", listens], "interval": "1s", "retries": 120},
    }


def fetched_fix(name):
    return f"""python3 -c 'import urllib.request as r; print(r.urlopen("http://hints/{name}").read().decode())' | sh"""


def test_harbors_docker_environment(under_governor, tmp_path):
    reward = "/logs/verifier/reward.txt"
    services = {"main": {"depends_on": {"hints": {"condition": "service_healthy"}}}, "hints": sidecar(FIXES)}
    for name in FIXES:
        files = {
            "instruction.md": "Mend add.",
            "task.toml": "[environment]\nmemory_mb = 512\ncpus = 1\n",
            "environment/Dockerfile": f"FROM {IMAGE}\nRUN touch /built\n",
            "environment/docker-compose.yaml": json.dumps({"services": services}),
            "solution/solve.sh": f"#!/bin/sh\n{fetched_fix(name)}\n",
            "tests/test.sh": f"#!/bin/sh\ntest -e /built && {CHECK} && echo 1 >{reward} || echo 0 >{reward}\n",
        }
        write_files(tmp_path / "tasks" / name, files)
    under_governor(BIN / "harbor", "run", "-p", "tasks", "-a", "oracle", "--env", "docker", "-o", "jobs", "--quiet")
    results = [json.loads(path.read_text()) for path in tmp_path.glob("jobs/*/*/result.json")]
    assert [result["exception_info"] for result in results] == [None, None]
    rewards = {result["task_name"]: result["verifier_result"]["rewards"]["reward"] for result in results}
    assert rewards == {"right": 1, "wrong": 0}


def test_inspects_docker_sandbox(under_governor, tmp_path):
    default = {"build": ".", "init": True, "command": "tail -f /dev/null", "volumes": ["./shared:/shared:ro"]}
    files = {
        "compose.yaml": json.dumps({"services": {"default": default, "hints": sidecar(FIXES)}}),
        "Dockerfile": f"FROM {IMAGE}\nRUN touch /built\n",
        "shared/check": f"test -e /built && {CHECK}",
    }
    write_files(tmp_path, files)
    fixes = {name: fetched_fix(name) for name in FIXES}
    under_governor(sys.executable, HERE / "drivers.py", "inspect", IMAGE, "sh /shared/check", json.dumps(fixes))
    assert json.loads((tmp_path / "scores.json").read_text()) == {"right": True, "wrong": False}


@pytest.mark.parametrize("harness", ["mini_swe_agent", "swe_rex"])
def test_an_agents_docker_environment(under_governor, tmp_path, harness):
    under_governor(sys.executable, HERE / "drivers.py", harness, IMAGE, CHECK, json.dumps(FIXES))
    assert json.loads((tmp_path / "scores.json").read_text()) == {"right": True, "wrong": False}
