"""Whole evals, with Inspect's mock model."""

import os
import subprocess
import sys
from pathlib import Path

import anyio
import inspect_ai
import pytest
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import bash, text_editor
from inspect_ai.util import SandboxEnvironmentSpec, sandbox
from support.programs import survivors
from support.waiting import until

from frameworks import inspect_task
from frameworks.scripted import for_inspect
from frameworks.troubles import FLOOD, HANG, ROOMY, SMALL, keeper_dies_during_hang, limits, recorded
from governor import Sandbox, SandboxGone, SandboxPolicyError
from governor.adapters.inspect_ai import GovernorConfig, GovernorSandboxEnvironment


def spec(policy=SMALL, **options):
    return SandboxEnvironmentSpec("governor", GovernorConfig(policy=policy, **options))


@pytest.fixture
def evaluate(tmp_path):
    """Run one sample whose model makes these calls, and give the log. A string is a command for bash."""

    def evaluate(*calls, sandbox=None, timeout=None, **options):
        model = for_inspect(*(("bash", {"command": call}) if isinstance(call, str) else call for call in calls))
        steps = [use_tools(bash(timeout), text_editor()), generate()]
        task = inspect_ai.Task(
            [Sample("Go.", target="fine")], solver=steps, scorer=includes(), sandbox=sandbox or spec()
        )
        [log] = inspect_ai.eval(task, model=model, log_dir=str(tmp_path / "logs"), **options)
        return log

    return evaluate


def replies(log):
    assert log.status == "success", log.error.traceback
    return [message for message in log.samples[0].messages if message.role == "tool"]


def test_the_command_runs_a_task_with_files_and_a_setup_script(tmp_path):
    task = Path(inspect_task.__file__)
    (tmp_path / "task.py").write_text(task.read_text())
    many = str(inspect_task.SAMPLES)
    argv = [Path(sys.executable).with_name("inspect"), "eval", "task.py", "--max-samples", many]
    env = os.environ | {"PYTHONPATH": str(task.parents[1])}
    done = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    log = read_eval_log(*(tmp_path / "logs").glob("*.eval"))
    assert log.status == "success", log.error.traceback
    assert [sample.scores["match"].value for sample in log.samples] == ["C"] * inspect_task.SAMPLES
    assert len({record["sandbox"] for record in recorded("sums")}) == inspect_task.SAMPLES


def test_twenty_sandboxes_are_open_at_once_and_all_end(tmp_path):
    ids, all_open = [], anyio.Event()

    @solver
    def meet():
        async def solve(state, generate):
            await sandbox().write_file("/tmp/mine", str(state.sample_id))
            ids.append((await sandbox().connection()).command.split()[2])
            if len(ids) == 20:
                all_open.set()
            with anyio.fail_after(120):
                await all_open.wait()
            assert (await sandbox().exec(["cat", "/tmp/mine"])).stdout == str(state.sample_id)
            return state

        return solve

    task = inspect_ai.Task([Sample("Go.") for _ in range(20)], solver=meet(), sandbox="governor")
    [log] = inspect_ai.eval(task, model=for_inspect(), log_dir=str(tmp_path), max_samples=20)
    assert log.status == "success", log.error.traceback
    assert len(set(ids)) == 20
    for each in ids:
        with pytest.raises(SandboxGone):
            Sandbox.attach(each)


@limits
def test_the_verdict_reaches_the_model(evaluate, trouble, words, control):
    # Inspect cuts a long reply in the middle.
    noise = "yes | head -c 30000; yes | head -c 30000 >&2"
    told, quiet = replies(evaluate(f"{noise}; {trouble}", control))
    assert words in told.text
    assert "governor" not in quiet.text


def test_a_timeout_and_a_flood_are_inspects_own_errors(evaluate):
    timed_out, flooded = replies(evaluate(HANG, timeout=2))[0], replies(evaluate(FLOOD))[0]
    assert timed_out.error.type == "timeout"
    assert "waiting" in timed_out.text and "timed out" in timed_out.text
    assert flooded.error.type == "limit"
    assert "64 KiB" in flooded.error.message


def test_a_tools_timeout_cannot_raise_the_policys(evaluate):
    [reply] = replies(evaluate(HANG, timeout=1000, sandbox=spec(SMALL.replace(wall_seconds=2))))
    assert reply.error.type == "timeout"


def test_a_models_bad_command_does_not_end_the_sample(evaluate):
    nul, huge, fine = replies(evaluate("echo \0", "echo " + "a" * (200 << 10), "echo fine"))
    assert nul.error.type == "parsing"
    assert "too long" in huge.text
    assert fine.text == "fine\n"


def test_a_lost_run_is_an_error_of_the_sample_and_is_not_scored(evaluate):
    with keeper_dies_during_hang():
        [sample] = evaluate(HANG, "echo fine", fail_on_error=False).samples
    assert "SandboxKilled" in sample.error.traceback
    assert not sample.scores
    assert evaluate("exit 1", "echo fine").samples[0].scores["includes"].value == "C"


def test_a_samples_time_limit_ends_its_command(evaluate):
    assert evaluate(HANG, time_limit=3).samples[0].limit.type == "time"
    until(lambda: not survivors())


def test_inspects_own_tools_can_be_put_in_the_sandbox(evaluate):
    create = ("text_editor", {"command": "create", "path": "/tmp/note", "file_text": "fine"})
    created, shown = replies(evaluate(create, "cat /tmp/note", sandbox=spec(ROOMY)))
    assert created.error is None
    assert shown.text == "fine"


def test_a_profile_is_found_by_name_even_beside_a_folder_of_that_name(evaluate, config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "small").mkdir()
    assert replies(evaluate("ulimit -n", sandbox=("governor", "small")))[0].text == "77\n"


def test_a_config_gives_the_sandboxs_arguments_and_comes_back_from_the_log(evaluate):
    given = spec(
        SMALL.replace(bind_at={SMALL.bind_ro[-1]: "/opt/tools"}),
        agent="named",
    )
    log = evaluate("echo fine", sandbox=given)
    assert replies(log)[0].text == "fine\n"
    assert recorded("named")
    assert read_eval_log(log.location).eval.sandbox == given


def test_only_the_names_of_variables_go_into_the_log(evaluate):
    given = spec(env={"PATH": "/usr/bin:/bin", "ONE": "hush-1"}, extra_env={"TWO": "hush-22"})
    log = evaluate("echo ${#ONE} ${#TWO}", sandbox=given, log_format="json")
    assert replies(log)[0].text == "6 7\n"
    text = Path(log.location).read_text()
    assert "TWO" in text and "hush-" not in text + repr(given)
    with pytest.raises(SandboxPolicyError, match="no value for PATH, ONE, TWO"):
        anyio.run(GovernorSandboxEnvironment.task_init, "retried", read_eval_log(log.location).eval.sandbox.config)


COMPOSE = """services:
  default:
    build: .
    command: tail -f /dev/null
    user: app
    working_dir: /home/app
    environment: [GREETING=hello]
    mem_limit: 96m
"""


@pytest.mark.parametrize(
    ("name", "said"), [("Dockerfile", "built root /app\n"), ("compose.yaml", "built app /home/app hello\n")]
)
def test_a_task_brings_a_dockerfile_or_a_compose_file(evaluate, image, tmp_path, name, said):
    (task := tmp_path / "task").mkdir()
    (task / "Dockerfile").write_text(f"FROM {image}\nWORKDIR /app\nRUN echo built >/seed\n")
    (task / "compose.yaml").write_text(COMPOSE)
    calls = ("echo $(cat /seed; whoami; pwd) $GREETING", "misbehave hog 128 sleep 1")
    first, hog = replies(evaluate(*calls, sandbox=("governor", str(task / name))))
    assert first.text == said and ("out of memory" in hog.text) == (name == "compose.yaml")


def test_a_compose_file_with_two_services_is_refused(evaluate, tmp_path):
    (tmp_path / "compose.yaml").write_text(COMPOSE + "  db:\n    image: db\n")
    assert "2 services" in evaluate("true", sandbox=("governor", str(tmp_path / "compose.yaml"))).error.message


def test_the_log_has_no_value_of_the_policys_variables(evaluate):
    log = evaluate("echo ${#TOKEN}", sandbox=spec(SMALL.replace(env={"TOKEN": "hush-hush"})))
    assert replies(log)[0].text == "9\n"
    assert "hush-hush" not in (saved := read_eval_log(log.location).model_dump_json()) and "TOKEN" in saved
