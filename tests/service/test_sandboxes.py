"""A lasting sandbox, as an operator sees and steers it."""

import os
import re
import shlex
import signal
from subprocess import PIPE

import pytest
from support import insides
from support.programs import MIB, misbehave
from support.waiting import until

from governor import Sandbox, SandboxGone, SandboxPolicy
from service.agents import is_gone, waiting
from service.scraping import Metrics

portable = pytest.mark.backends("portable")


@pytest.fixture
def box(backend):
    with Sandbox(SandboxPolicy(memory_bytes=256 * MIB, wall_seconds=90), agent="fixer", backend=backend) as opened:
        yield opened


def in_background(box, script):
    return box.run(f"{shlex.join(misbehave(script + ' sleep 200'))} &")


def command(box, first="", then=""):
    return waiting(box.start, first, then, stdin=PIPE)


@pytest.mark.slow_in_guest
def test_a_sandbox_is_one_entry_and_its_commands_are_steered_alone(box, cli):
    server = in_background(box, "hog 30")
    idle = until(lambda: (entry := cli("ps", "--json").json[0])["memory_bytes"] >= 29 * MIB and entry)
    assert (idle["run_id"], idle["commands"], idle["idle_s"] > 0) == (box.id, [], True)
    assert re.search(rf"{box.id} +fixer .* idle \d+ s +(29|3\d)(\.\d)? MiB / 256 MiB .*\(sandbox\)", cli("ps").out)

    victim, other = command(box, "hog 10"), command(box, then="hog 60 sleep 60")
    (entry,) = cli("ps", "--json").json
    assert ([run["run_id"] for run in entry["commands"]], entry["idle_s"]) == ([victim.run_id, other.run_id], None)
    (background,) = entry["background"]
    top = cli("top", "--interval", "50ms").out
    assert "2 live runs, 1 sandbox" in top
    for text in (cli("ps").out, top, cli("show", box.unit or box.id).out):
        assert re.search(rf"{victim.run_id} .* running .*hog 10", text), text
        assert re.search(rf"{server.run_id} .* background .*pid {background['pid']} misbehave", text), text

    assert cli("pause", victim.run_id).status == 0
    assert [run["state"] for run in cli("show", box.id, "--json").json["commands"]] == ["paused", "running"]
    assert cli("kill", victim.run_id).status == 0
    assert (victim.wait().outcome, other.poll()) == ("cancelled", None)
    assert "memory_bytes 256 MiB -> 32 MiB" in cli("set", other.run_id, "--memory", "32M").out
    assert other.communicate().outcome == "memory"
    assert f"left pid {background['pid']} in the background" in cli("kill", server.run_id).err
    assert not is_gone(background["pid"]) and box.run(["true"]).ok


@pytest.mark.slow_in_guest
def test_its_id_agent_or_unit_steers_all_of_it_and_its_commands_stay_in_the_history(box, cli):
    in_background(box, "")
    running = command(box)
    (background,) = until(lambda: cli("ps", "--json").json[0]["background"])
    assert cli("set", box.id, "--memory", "128M", "--json").json[0]["limits"]["memory_bytes"] == 128 * MIB
    assert [run["run_id"] for run in cli("pause", "--agent", "fixer", "--json").json] == [box.id]
    assert cli("show", running.run_id, "--json").json["state"] == "paused"
    assert cli("resume", box.id).status == 0

    assert cli("kill", box.unit or box.id).status == 0
    assert running.wait().outcome == "cancelled" and is_gone(background["pid"])
    with pytest.raises(SandboxGone, match="governor kill"):
        box.run(["true"])
    assert cli("ps", "--json").json == []
    assert [(run["sandbox"], run["isolation"]) for run in cli("history", "--json").json] == [(box.id, "none")] * 2
    assert cli("history").out.count(box.id) == 2
    assert re.search(rf"sandbox +{box.id}\n.*isolation +none", cli("show", running.run_id).out, re.DOTALL)
    shown = cli("show", box.id, "--json").json
    assert (shown["state"], [run["outcome"] for run in shown["history"]]) == ("ended", ["exited", "cancelled"])
    assert re.search(rf"{running.run_id} .* cancelled .* say ready", cli("show", box.id).out)
    assert f"Sandbox {box.id} has ended" in cli("kill", box.id).err


@portable
def test_the_metrics_count_its_memory_once_and_its_commands_as_runs(box):
    exporter = insides.new_exporter()

    def scrape():
        return Metrics(exporter.scrape())

    try:
        assert [scrape()(name) for name in ("sandboxes_active", "runs_active", "starts_total")] == [1, 0, 0]
        in_background(box, "hog 30 spin 0.5")
        command(box, "hog 10")
        metrics = until(lambda: ((found := scrape())("cpu_seconds_total") or 0) >= 0.5 and found)
        assert 39 * MIB <= metrics("memory_bytes") < 50 * MIB
        names = ("sandboxes_active", "runs_active", "runs_total", "starts_total", "memory_limit_bytes")
        assert [scrape()(name) for name in names] == [1, 1, 1, 2, 256 * MIB]
        whole_s = box.usage().cpu_s
        box.close()
        metrics = scrape()
        assert [metrics(name) for name in names] == [0, 0, 2, 2, None]
        assert metrics("cpu_seconds_total") == pytest.approx(whole_s, abs=0.15)
    finally:
        exporter.close()


@portable
def test_a_sandbox_whose_keeper_is_stopped_is_listed_with_its_commands(box, cli):
    running = command(box)
    keeper = cli("ps", "--json").json[0]["keeper_pid"]
    os.kill(keeper, signal.SIGSTOP)
    try:
        assert re.search(rf"{box.id} .* unknown .*\n{running.run_id} .* unknown", cli("ps").out)
    finally:
        os.kill(keeper, signal.SIGCONT)
