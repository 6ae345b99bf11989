"""Whole evals, with Inspect's mock model."""

import os
import subprocess
import sys
from pathlib import Path

import anyio
import inspect_ai
import pytest
import yaml
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import bash, text_editor
from inspect_ai.util import SandboxEnvironmentSpec, sandbox
from inspect_ai.util._sandbox.docker.config import COMPOSE_GENERIC_YAML
from inspect_ai.util._sandbox.docker.mounts import validate_compose_mounts
from support.command import pull
from support.images import busybox_root, entry, tar_of, write_layout
from support.programs import survivors
from support.waiting import until

from frameworks import inspect_task
from frameworks.scripted import for_inspect
from frameworks.troubles import FLOOD, HANG, ROOMY, SMALL, keeper_dies_during_hang, limits, recorded
from governor import SANDBOX_WORKSPACE, Sandbox, SandboxGone, SandboxNotAvailable, SandboxPolicyError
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


SEVERAL = """include: [db.yaml]
services:
  agent:
    image: ground:1
    x-default: true
    command: [sleep, "600"]
    user: 1000:0
    environment:
      SAID: yes
      AT: 12:30
      FROM_FILE: ${WORD}
      TASK: ${SAMPLE_METADATA_TASK_ID}
  setup: {image: "ground:1", command: "true"}
"""
DB = """services:
  db:
    build:
      dockerfile_inline: |
        FROM ground:1
        ARG WORD=beside
        RUN echo $$WORD >/srv/word; cat /proc/sys/kernel/random/uuid >/build-id
    command: httpd -f -p 80 -h /srv
    healthcheck: {test: "wget -qO- http://localhost/word", interval: 0.2s, retries: 500}
"""


def test_each_service_is_a_sandbox_and_the_file_is_read_as_compose_reads_it(image, tmp_path):
    (task := tmp_path / "task").mkdir()
    for name, text in {"compose.yaml": SEVERAL, "db.yaml": DB, ".env": "WORD=filed"}.items():
        (task / name).write_text(text)

    build_ids = []

    @solver
    def look_around():
        async def solve(state, generate):
            script = "echo $(id -u):$(id -g) $SAID $AT $FROM_FILE $TASK $(wget -qO- http://db/word)"
            state.output.completion = (await sandbox().exec(["sh", "-c", script])).stdout
            build_ids.append(await sandbox("db").read_file("/build-id"))
            return state

        return solve

    samples = [Sample("Go.", metadata={"task id": "seven"})]
    given = inspect_ai.Task(samples, solver=look_around(), sandbox=("governor", str(task / "compose.yaml")))
    [log] = inspect_ai.eval(given, model=for_inspect(), log_dir=str(tmp_path / "logs"), epochs=2, max_samples=1)
    assert log.error is None
    assert log.samples[0].output.completion == "1000:0 yes 12:30 filed seven beside\n"
    assert len(build_ids) == 2 and len(set(build_ids)) == 1


def test_without_compose_a_compose_file_fails_its_task_with_the_way_to_get_it(tmp_path, monkeypatch):
    (tmp_path / "compose.yaml").write_text(COMPOSE)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SandboxNotAvailable, match="conda-forge docker-compose"):
        anyio.run(GovernorSandboxEnvironment.task_init, "task", str(tmp_path / "compose.yaml"))
    anyio.run(GovernorSandboxEnvironment.task_init, "task", str(tmp_path / "Dockerfile"))


def test_the_log_has_no_value_of_the_policys_variables(evaluate):
    log = evaluate("echo ${#TOKEN}", sandbox=spec(SMALL.replace(env={"TOKEN": "hush-hush"})))
    assert replies(log)[0].text == "9\n"
    assert "hush-hush" not in (saved := read_eval_log(log.location).model_dump_json()) and "TOKEN" in saved


def compose_in(folder, image, more="", **service):
    service = {"image": image, "command": "sleep infinity", "network_mode": "none"} | service
    (path := folder / "compose.yaml").write_text(yaml.safe_dump({"services": {"default": service}}) + more)
    return "governor", str(path)


OPT_IN = "x-inspect_docker_sandbox: {unsafe_allow_writable_host_mounts: %s}"
LONG_BIND = {"type": "bind", "source": "./data", "target": "/data"}


@pytest.mark.parametrize(
    ("volume", "more", "outcome"),
    [
        ("./data:/data", "", "refused"),
        (LONG_BIND, OPT_IN % "false", "refused"),
        ("./data:/data", OPT_IN % '"true"', "refused"),
        ("./data:/data:ro", "", "kept"),
        ("./data:/data", OPT_IN % "true", "written"),
    ],
)
def test_a_sample_writes_to_the_host_only_with_inspects_opt_in(evaluate, image, tmp_path, volume, more, outcome):
    (tmp_path / "data").mkdir()
    (file := tmp_path / "data/file").write_text("kept")
    given = compose_in(tmp_path, image, more, volumes=[volume])
    log = evaluate("cat /data/file; printf written >/data/file", sandbox=given)
    if outcome == "refused":
        assert "unsafe_allow_writable_host_mounts" in log.error.message
    else:
        assert "kept" in replies(log)[0].text
    assert file.read_text() == ("written" if outcome == "written" else "kept")


def test_inspects_docker_sandbox_has_the_same_opt_in():
    document = {"services": {"default": {"volumes": [LONG_BIND]}}}
    anyio.run(validate_compose_mounts, document | yaml.safe_load(OPT_IN % "true"), "project")
    for more in ({}, yaml.safe_load(OPT_IN % '"true"')):
        with pytest.raises(Exception, match="unsafe_allow_writable_host_mounts"):
            anyio.run(validate_compose_mounts, document | more, "project")


def test_a_service_whose_program_has_ended_is_not_scored_unless_a_terminal_keeps_it_open(evaluate, image, tmp_path):
    [sample] = evaluate("sleep 1; echo fine", sandbox=compose_in(tmp_path, image, command="sh")).samples
    assert not sample.scores and "The container's own program" in sample.error.message
    log = evaluate("sleep 1; echo fine", sandbox=compose_in(tmp_path, image, command="sh", tty=True))
    assert replies(log)[0].text == "fine\n"


@pytest.fixture
def overridden(image, tmp_path, monkeypatch):
    """Run a task that names a sandbox, under `--sandbox`. Only the default image's `python` says fine."""
    default_image = yaml.safe_load(COMPOSE_GENERIC_YAML)["services"]["default"]["image"]
    python = tar_of(entry("bin/python", b"#!/bin/sh\necho fine\n", mode=0o755))
    pull(write_layout(tmp_path / "python", [busybox_root(), python]), default_image)
    monkeypatch.chdir(tmp_path)

    @solver
    def ask_python():
        async def solve(state, generate):
            state.output.completion = (await sandbox().exec(["python", "-c", "pass"])).stdout
            return state

        return solve

    def overridden(given, of_task=None, of_sample=None):
        samples = [Sample("Go.", target="fine", sandbox=of_sample)]
        task = inspect_ai.Task(samples, solver=ask_python(), scorer=includes(), sandbox=of_task)
        [log] = inspect_ai.eval(task, model=for_inspect(), log_dir=str(tmp_path / "logs"), sandbox=given)
        [sample] = log.samples
        return sample.scores["includes"].value if sample.scores else sample.error.message

    return overridden


def test_a_task_that_asks_for_the_default_docker_sandbox_gets_its_image(overridden):
    assert overridden("governor", of_task="docker") == "C"
    assert overridden("governor", of_sample="docker") == "C"
    assert overridden("governor", of_task="governor") == "I"
    assert overridden("governor", of_task="local") == "I"


def test_a_task_that_asks_for_a_container_is_never_scored_on_the_hosts_programs(overridden, image):
    assert "has no image" in overridden(("governor", "workspace"), of_task="docker")
    assert "values.json" in overridden("governor", of_task=("docker", "values.json"))
    assert overridden(spec(SANDBOX_WORKSPACE.replace(image=image)), of_task="docker") == "I"
