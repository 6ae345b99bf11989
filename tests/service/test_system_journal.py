"""The entries in systemd's journal."""

import json
import subprocess

import pytest
from support.programs import MIB, misbehave
from support.waiting import until

from governor import Sandbox, SandboxPolicy
from service.agents import AWKWARD


def entries(*words):
    command = ["journalctl", "--no-pager", "--all", "--output=json", *words]
    found = map(json.loads, subprocess.run(command, capture_output=True, text=True).stdout.splitlines())
    return [entry for entry in found if entry.get("SYSLOG_IDENTIFIER") == "governor"]


@pytest.mark.root
@pytest.mark.backends("systemd")
def test_a_run_that_a_limit_ended_leaves_one_entry_for_its_unit_and_its_agent(start, run, tmp_path):
    agent = f"{tmp_path}{AWKWARD}\nPRIORITY=0"
    assert run(misbehave("exit 3"), agent=agent).outcome == "exited"
    hog = start(misbehave("hog 64"), agent=agent, memory_bytes=16 * MIB)
    result = hog.communicate()
    with Sandbox(SandboxPolicy(), agent=agent, backend="systemd") as box:
        late = box.run(misbehave("sleep 60"), timeout=0.1)

    [of_command] = until(lambda: entries("--unit", box.unit))
    [entry] = entries("--unit", hog.unit)
    assert (entry["GOVERNOR_RUN_ID"], entry["GOVERNOR_OUTCOME"], entry["PRIORITY"]) == (result.run_id, "memory", "4")
    assert result.message in entry["MESSAGE"] and entry["MESSAGE"].isprintable()
    assert (of_command["GOVERNOR_RUN_ID"], of_command["GOVERNOR_SANDBOX"]) == (late.run_id, box.id)
    assert [each["GOVERNOR_RUN_ID"] for each in entries(f"GOVERNOR_AGENT={agent}")] == [result.run_id, late.run_id]
