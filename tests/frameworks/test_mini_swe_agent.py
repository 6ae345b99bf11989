"""mini-swe-agent's default agent, with its own templates and a scripted model."""

import json
import subprocess

import pytest
import yaml
from minisweagent import package_dir
from minisweagent.agents.default import DefaultAgent
from minisweagent.environments import get_environment
from support.waiting import until

from frameworks.scripted import for_mini_swe_agent
from frameworks.troubles import HANG, SMALL, keeper_dies_during_hang, limits, recorded
from governor import SANDBOX_WORKSPACE, Sandbox, SandboxGone, SandboxKilled
from governor.adapters.minisweagent import GovernorEnvironment

DEFAULTS = yaml.safe_load((package_dir / "config/default.yaml").read_text())


def agent_in(environment, *commands, **options):
    return DefaultAgent(for_mini_swe_agent(*commands), environment, **DEFAULTS["agent"], **options)


def replies(agent):
    return [message["content"] for message in agent.messages[3::2]]


@pytest.fixture
def small():
    with GovernorEnvironment(SMALL) as environment:
        yield environment


def test_the_default_agent_fixes_a_bug_in_a_repository(tmp_path, monkeypatch):
    repository = tmp_path / "repository"
    repository.mkdir()
    (repository / "mean.py").write_text("def mean(values):\n    return sum(values) / (len(values) - 1)\n")
    (repository / "check.py").write_text("from mean import mean\n\nassert mean([1, 3]) == 2\n")
    subprocess.run("git init -q && git add .", shell=True, cwd=repository, check=True)
    monkeypatch.setenv("SECRET", "kept-outside")
    steps = ["python3 -B check.py", "sed -i 's/(len(values) - 1)/len(values)/' mean.py", "python3 -B check.py"]
    with GovernorEnvironment(SANDBOX_WORKSPACE.with_binds(rw=[repository])) as environment:
        agent = agent_in(environment, *steps, output_path=tmp_path / "trajectory.json")
        ending = agent.run("mean() is wrong.")
    assert ending["exit_status"] == "Submitted"
    assert "+    return sum(values) / len(values)" in ending["submission"]
    before, _, after = replies(agent)[:3]
    assert "AssertionError" in before and "<returncode>0<" in after
    assert subprocess.run(["python3", "check.py"], cwd=repository).returncode == 0
    saved = json.loads((tmp_path / "trajectory.json").read_text())["info"]["config"]
    assert saved["environment"]["cwd"] == str(repository)
    assert "kept-outside" not in str(agent.get_template_vars())
    assert len([each for each in recorded("mini-swe-agent") if each["sandbox"] == environment.sandbox.id]) == 4


@limits
def test_the_verdict_reaches_the_model(small, trouble, words, control):
    agent = agent_in(small, trouble, control)
    agent.config.step_limit = 2
    agent.run()
    told, quiet = replies(agent)[:2]
    assert words in told
    assert "<returncode>0<" in quiet and "exception" not in quiet


def test_a_timeout_and_a_bad_command_take_the_frameworks_form(small):
    timed_out = small.execute({"command": HANG}, timeout=2)
    assert (timed_out["output"], timed_out["returncode"]) == ("waiting\n", -1)
    assert "timed out" in timed_out["exception_info"]
    assert "NUL" in small.execute({"command": "echo \0"})["exception_info"]
    assert "/nowhere" in small.execute({"command": "true"}, cwd="/nowhere")["exception_info"]


def test_a_lost_run_has_an_exit_status_of_its_own(small):
    agent = agent_in(small, HANG)
    with keeper_dies_during_hang(), pytest.raises(SandboxKilled):
        agent.run()
    assert agent.messages[-1]["extra"]["exit_status"] == "SandboxKilled"


def test_it_is_made_from_a_config_file_whose_env_adds_to_the_variables(config):
    settings = DEFAULTS["environment"] | {
        "environment_class": "governor.adapters.minisweagent.GovernorEnvironment",
        "policy": "small",
    }
    with get_environment(settings) as environment:
        done = environment.execute({"command": "ulimit -n; echo $PAGER ${HOME:+home} >&2"})
    assert done["output"] == "77\ncat home\n"


def test_only_the_names_of_variables_go_into_the_trajectory():
    with GovernorEnvironment(SMALL, env={"TOKEN": "hush"}) as environment:
        assert environment.execute({"command": "echo $TOKEN"})["output"] == "hush\n"
        saved = json.dumps(agent_in(environment).serialize())
    assert "TOKEN" in saved and "hush" not in saved


def test_the_stock_swebench_settings_work_on_an_image(image):
    settings = yaml.safe_load((package_dir / "config/benchmarks/swebench.yaml").read_text())["environment"]
    kind = "governor.adapters.minisweagent.GovernorEnvironment"
    with get_environment(settings | {"environment_class": kind, "image": image}) as environment:
        assert environment.execute({"command": "pwd; whoami; echo $PAGER"})["output"] == "/testbed\nroot\ncat\n"


def test_a_named_profile_works_on_the_project_and_a_dropped_environment_ends(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    environment = GovernorEnvironment()
    environment.execute({"command": "touch made"})
    watcher = Sandbox.attach(environment.sandbox.id)
    assert (tmp_path / "made").exists() and watcher.run("true").ok
    del environment
    with pytest.raises(SandboxGone):
        until(lambda: not watcher.usage())


def test_the_trajectory_has_no_value_of_the_policys_variables():
    with GovernorEnvironment(SMALL.replace(env={"TOKEN": "hush"})) as environment:
        assert environment.execute({"command": "echo $TOKEN"})["output"] == "hush\n"
        assert "hush" not in (saved := json.dumps(environment.serialize())) and "TOKEN" in saved
