"""Reaching a live `governor run` from a second terminal."""

import json
import subprocess
from subprocess import PIPE

import pytest
from support.callers import GOVERNOR, call, environment
from support.command import live_runs
from support.programs import MIB


class Folder:
    """A folder in which a user starts agents, and types further commands."""

    def __init__(self, path, backend):
        self.path = path
        self.backend = backend
        self.agents = []

    def start(self, *flags, script=":"):
        """Start an agent that runs the script, and then each line of its input. Return it once the script is done."""
        argv = [*GOVERNOR, "run", "--timeout", "200s", *flags, "--", "sh", "-c", f"{script}; echo ready; exec sh"]
        streams = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE}
        known = {run["run_id"] for run in live_runs()}
        agent = subprocess.Popen(argv, env=environment(self.backend), cwd=self.path, text=True, **streams)
        self.agents.append(agent)
        assert agent.stdout.readline() == "ready\n", agent.stderr.read()
        (agent.id,) = {run["run_id"] for run in live_runs()} - known
        return agent

    def governor(self, *words, status=0, cwd=None):
        done = call([*GOVERNOR, *map(str, words)], self.backend, cwd=cwd or self.path)
        assert done.returncode == status, done.stderr
        return done


@pytest.fixture
def folder(on_disk, backend):
    (on_disk / "work" / "below").mkdir(parents=True)
    folder = Folder(on_disk / "work", backend)
    yield folder
    for agent in folder.agents:
        agent.terminate()
        agent.communicate()


@pytest.mark.backends("portable")
def test_last_is_the_only_live_run_of_the_current_folder(folder):
    assert "has none" in folder.governor("kill", "last", status=1).stderr
    plain = folder.start()
    assert "has none" in folder.governor("kill", "last", status=1, cwd=folder.path.parent).stderr
    assert folder.governor("set", "last", "--memory", "300M").stderr == f"governor: last is {plain.id}.\n"
    assert json.loads(folder.governor("show", "last", "--json").stdout)["limits"]["memory_bytes"] == 300 * MIB

    isolated = folder.start("--cow", ".")
    refusal = folder.governor("kill", "last", status=1).stderr
    assert plain.id in refusal and isolated.id in refusal
    assert isolated.id in folder.governor("kill", "last", cwd=folder.path / "below").stdout
    assert [run["run_id"] for run in live_runs()] == [plain.id]
