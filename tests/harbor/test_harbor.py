"""Harbor's own command and its oracle agent, on tasks of ours."""

import asyncio
import contextlib
import http.server
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support.command import pull
from support.host import CHECKOUT
from support.images import busybox_root, entry, tar_of, write_layout
from support.insides import remove_folder
from support.leftovers import helpers, keeper_of
from support.manual import blocks
from support.waiting import until

from governor import SANDBOX_WORKSPACE, SandboxKilled

ENVIRONMENT = "governor.adapters.harbor:GovernorEnvironment"
BASH = entry("bin/bash", b'#!/bin/sh\nexec sh "$@"\n', mode=0o755)
CHECK = 'test "$(cat answer)" = "{}" && echo 1 >/logs/verifier/reward.txt || echo 0 >/logs/verifier/reward.txt'


@pytest.fixture
def tasks(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GOVERNOR_STORE_DIR", str(store := tmp_path / "store"))
    pull(write_layout(tmp_path / "image", [busybox_root(), tar_of(BASH)], WorkingDir="/srv"), "ground:1")
    yield tmp_path / "tasks"
    remove_folder(str(store))


@contextlib.contextmanager
def serving(address):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\nfetched")

    with http.server.ThreadingHTTPServer(address, Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


@pytest.fixture
def server():
    with serving(("203.0.113.7", 80)):
        yield


def add_task(folder, solution, answer, settings='docker_image = "ground:1"', agent="", **files):
    files |= {
        "../instruction.md": "Write the answer.",
        "../task.toml": f"[agent]\n{agent}\n[environment]\n{settings}\n",
    }
    files |= {
        "../solution/solve.sh": f"#!/bin/sh\n{solution}\n",
        "../tests/test.sh": f"#!/bin/sh\n{CHECK.format(answer)}\n",
    }
    for name, text in files.items():
        (path := Path(os.path.normpath(folder / "environment" / name))).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    (folder / "environment").mkdir(exist_ok=True)


def harbor_run(tasks, *options):
    argv = [Path(sys.executable).with_name("harbor"), "run", "-p", tasks, "-a", "oracle", "--env", ENVIRONMENT]
    return subprocess.Popen([*argv, "-o", tasks.with_name("jobs"), "--quiet", *options], cwd=tasks.parent)


def trials(tasks):
    """For each task, the reward or the error of each trial, and the folder of one of them."""
    found, folders = {}, {}
    for path in tasks.with_name("jobs").glob("*/*/result.json"):
        result = json.loads(path.read_text())
        reward = (result["verifier_result"] or {}).get("rewards", {}).get("reward")
        error = result["exception_info"] and "{exception_type}: {exception_message}".format(**result["exception_info"])
        found.setdefault(result["task_name"], []).append((reward, error) if error else reward)
        folders[result["task_name"]] = path.parent
    return found, folders


def test_five_tasks_eight_trials_at_once(tasks, server):
    fetch = "wget -qO answer http://203.0.113.7/"
    image = 'docker_image = "ground:1"\n'
    dockerfile = "FROM ground:1\nWORKDIR /app\nRUN echo built >seed\n"
    add_task(
        tasks / "built", "httpd -p 80 && wget -qO answer http://localhost/seed", "built", "", Dockerfile=dockerfile
    )
    add_task(tasks / "user", "whoami >answer", "app", image + 'workdir = "/home/app"', 'user = "app"')
    add_task(tasks / "listed", fetch, "fetched", image + 'network_mode = "allowlist"\nallowed_hosts = ["203.0.113.7"]')
    add_task(tasks / "offline", f"{fetch} || echo closed >answer", "closed", image + 'network_mode = "no-network"')
    add_task(tasks / "hog", "misbehave hog 256 sleep 5 && echo fit >answer", "fit", image + "memory_mb = 128")
    assert harbor_run(tasks, "--n-concurrent", "8", "--n-attempts", "2").wait() == 0
    found, folders = trials(tasks)
    assert found == {"built": [1, 1], "user": [1, 1], "listed": [1, 1], "offline": [1, 1], "hog": [0, 0]}
    assert (folders["hog"] / "agent/exit-code.txt").read_text().strip() == "137"
    assert "out of memory (limit 128 MiB)" in (folders["hog"] / "trial.log").read_text()


def test_an_answer_that_uses_up_the_memory_in_its_check_is_a_score_and_not_an_error(tasks):
    for name, mib in (("fits", 8), ("hog", 256)):
        add_task(tasks / name, "true", "", 'docker_image = "ground:1"\nmemory_mb = 128')
        check = f"misbehave hog {mib} sleep 5 && echo fit >answer\n{CHECK.format('fit')}"
        (tasks / name / "tests/test.sh").write_text(f"#!/bin/sh\n{check}\n")
    assert harbor_run(tasks).wait() == 0
    found, folders = trials(tasks)
    assert found == {"fits": [1], "hog": [0]}
    assert "memory" in (folders["hog"] / "trial.log").read_text()


def test_a_lost_sandbox_is_an_error_and_not_a_score_and_so_are_tasks_that_cannot_run(tasks):
    add_task(tasks / "lost", "sleep 77", "none")
    add_task(tasks / "broken", "true", "", "", Dockerfile="FROM ground:1\nRUN echo the-reason; false\n")
    add_task(tasks / "privileged", "true", "", **{"docker-compose.yaml": "services: {main: {privileged: true}}"})
    with harbor_run(tasks):
        keeper_of(until(lambda: helpers("sleep"))[0]).kill()
    found, folders = trials(tasks)
    assert "Failed to download" not in (folders["broken"] / "trial.log").read_text()
    assert found["lost"][0][0] is None and found["lost"][0][1].startswith("SandboxKilled")
    assert found["broken"][0][0] is None and "the-reason" in found["broken"][0][1]
    assert found["privileged"][0][0] is None and "privileged" in found["privileged"][0][1].lower()


COMPOSE = """services:
  main:
    build: {context: "${CONTEXT_DIR}"}
    image: ${MAIN_IMAGE_NAME}
    environment: ["WORD=${GIVEN}"]
    volumes: ["${HOST_VERIFIER_LOGS_PATH}:${ENV_VERIFIER_LOGS_PATH}"]
    deploy: {resources: {limits: {cpus: "${CPUS}", memory: "${MEMORY}"}}}
"""


def test_a_compose_file_gets_harbors_variables_and_no_task_gets_a_secret(tasks, monkeypatch):
    files = {"docker-compose.yaml": COMPOSE, "Dockerfile": "FROM ground:1\n"}
    add_task(
        tasks / "composed", "echo $WORD >answer", "hi", 'env = { GIVEN = "hi" }\ncpus = 1\nmemory_mb = 256', **files
    )
    (config := tasks.with_name("config.toml")).write_text(
        '[profiles.keyed]\nextends = "workspace"\nsecrets = { KEY = ["api.example.test"] }\n'
    )
    monkeypatch.setenv("GOVERNOR_CONFIG", str(config))
    monkeypatch.setenv("KEY", "the-real-value")
    keyed = 'docker_image = "ground:1"\nenv = { COPY = "${KEY}" }\nnetwork_mode = '
    solution, stand_in = "echo $COPY $KEY >answer", "stand-in-for-KEY-kept-by-governor"
    add_task(tasks / "closed", solution, f"{stand_in} {stand_in}", keyed + '"no-network"')
    add_task(
        tasks / "wild", solution, f"{stand_in} {stand_in}", keyed + '"allowlist"\nallowed_hosts = ["*.example.test"]'
    )
    assert harbor_run(tasks, "--ek", "policy=keyed", "--yes").wait() == 0
    assert trials(tasks)[0] == {"composed": [1], "closed": [1], "wild": [1]}


def environment_of(task, **options):
    from harbor.models.task.task import Task
    from harbor.models.trial.paths import TrialPaths

    from governor.adapters.harbor import GovernorEnvironment

    config = Task(task).config.environment
    options |= {"network_policy": config.resolve_baseline()}
    return GovernorEnvironment(
        task / "environment", task.name, "session", TrialPaths(task / "trial"), config, **options
    )


def test_the_verdict_reaches_the_model(tasks):
    add_task(tasks / "hog", "true", "", 'docker_image = "ground:1"\nmemory_mb = 64')

    async def main():
        await (environment := environment_of(tasks / "hog")).start(force_build=False)
        try:
            return [await environment.exec(f"misbehave hog {mib} sleep 0.5") for mib in (8, 128)]
        finally:
            await environment.stop(delete=True)

    fits, hog = asyncio.run(main())
    assert (fits.return_code, fits.stderr) == (0, "") and "out of memory (limit 64 MiB)" in hog.stderr


def test_an_upload_has_the_stand_in_even_of_a_secret_whose_hosts_the_task_has_closed(tasks, monkeypatch):
    from governor import SANDBOX_WORKSPACE

    add_task(tasks / "keyed", "true", "", 'docker_image = "ground:1"\nnetwork_mode = "no-network"')
    monkeypatch.setenv("KEY", "the-real-value")
    (settings := tasks.with_name("settings")).write_text("key = the-real-value")
    policy = SANDBOX_WORKSPACE.replace(secrets={"KEY": ["api.example.test"]})

    async def main():
        await (environment := environment_of(tasks / "keyed", policy=policy)).start(force_build=False)
        try:
            await environment.upload_file(settings, "/tmp/settings")
            return await environment.exec("cat /tmp/settings")
        finally:
            await environment.stop(delete=True)

    assert asyncio.run(main()).stdout == "key = stand-in-for-KEY-kept-by-governor"


def test_the_guide_goes_from_a_task_to_its_score(tasks):
    pull(write_layout(tasks.with_name("debian"), [busybox_root(), tar_of(BASH)]), "debian:12")
    script = "".join(blocks(CHECKOUT / "docs/guide-benchmark.md", "sh")[1:])
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    subprocess.run(["bash", "-ec", script], cwd=tasks.parent, env=os.environ | {"PATH": path}, check=True)
    assert trials(tasks)[0] == {"sum": [1]}


def in_environment(task, work, **options):
    async def main():
        environment = environment_of(task, **options)
        try:
            await environment.start(force_build=False)
            return await work(environment)
        finally:
            await environment.stop(delete=True)

    return asyncio.run(main())


def test_files_go_where_docker_cp_puts_them(tasks, tmp_path):
    add_task(tasks / "files", "true", "")
    (source := tmp_path / "note").write_text("x")
    (back := tmp_path / "back").mkdir()

    async def copy(environment):
        await environment.exec("ln -s /root /link")
        for target in ("/home/app", "/link", "/new/", "/etc/renamed", "relative"):
            await environment.upload_file(source, target)
        await environment.download_file("relative", back)
        return await environment.exec("cat /home/app/note /root/note /new/note /etc/renamed /relative")

    assert in_environment(tasks / "files", copy).stdout == "xxxxx"
    assert (back / "relative").read_text() == "x"


def test_a_task_whose_entrypoint_ends_is_an_error_and_not_a_score(tasks):
    entrypoints = {
        "fails": "sleep 60 & echo the-reason >&2; exit 3",
        "returns": "true",
        "fails-later": "until test -e answer; do sleep 0.1; done; exit 4",
        "lives": "exec sleep 60",
        # Under Docker it is the first process, which no command's signal can end.
        "signalled": "echo $$$$ >/pid; exec sleep 60",
    }
    for name, script in entrypoints.items():
        compose = json.dumps({"services": {"main": {"entrypoint": ["sh", "-c", script]}}})
        solution = "echo 1 >answer; sleep 1; test ! -e /pid || kill $(cat /pid)"
        add_task(tasks / name, solution, "1", **{"docker-compose.yaml": compose})
    assert harbor_run(tasks, "--n-concurrent", "5").wait() == 0
    found = {name: trial for name, [trial] in trials(tasks)[0].items()}
    assert (found["lives"], found["signalled"]) == (1, 1)
    for name, words in {"fails": "the-reason", "returns": "code 0", "fails-later": "code 4"}.items():
        reward, error = found[name]
        assert reward is None and words in error


@pytest.mark.parametrize("network", ['"public"', '"no-network"', '"allowlist"\nallowed_hosts = ["example.test"]'])
def test_a_model_on_the_hosts_loopback_is_reached_through_the_profiles_host_ports(tasks, network):
    add_task(tasks / "local", "true", "", f'docker_image = "ground:1"\nnetwork_mode = {network}')
    with serving(("127.0.0.1", 0)) as port:

        def ask(environment):
            return environment.exec(f"wget -qO- http://127.0.0.1:{port}/")

        opened = SANDBOX_WORKSPACE.replace(host_ports=[port])
        assert in_environment(tasks / "local", ask, policy=opened).stdout == "fetched"
        assert in_environment(tasks / "local", ask).return_code != 0


def test_a_verifier_may_have_another_network_policy_than_its_agent(tasks, server):
    fetch = "wget -qO- http://203.0.113.7/ || echo refused"
    for name, (agents, verifiers, expected) in {
        "closed-agent": ("no-network", "public", "refused fetched"),
        "closed-verifier": ("public", "no-network", "fetched refused"),
    }.items():
        add_task(tasks / name, f"({fetch}) >answer", "", agent=f'network_mode = "{agents}"')
        with open(tasks / name / "task.toml", "a") as settings:
            settings.write(f'[verifier]\nnetwork_mode = "{verifiers}"\n')
        check = f'echo "$(cat answer) $({fetch})" >answer; {CHECK.format(expected)}'
        (tasks / name / "tests/test.sh").write_text(f"#!/bin/sh\n{check}\n")
    assert harbor_run(tasks).wait() == 0
    assert trials(tasks)[0] == {"closed-agent": [1], "closed-verifier": [1]}


def test_the_profiles_hosts_add_to_a_public_network_and_to_no_other(tasks, monkeypatch):
    from harbor.models.task.config import NetworkPolicy

    add_task(tasks / "mirrored", "true", "")
    monkeypatch.setenv("KEY", "the-real-value")
    mirrored = SANDBOX_WORKSPACE.replace(allow_hosts=["10.1.2.3"], secrets={"KEY": ["10.1.2.4"]})

    async def reached(environment):
        results = [await environment.exec(f"wget -qO- http://{host}/") for host in ("10.1.2.3", "10.1.2.4")]
        return [result.stdout == "fetched" for result in results]

    async def in_each_phase(environment):
        found = [await reached(environment)]
        for policy in ({"network_mode": "no-network"}, {"network_mode": "allowlist", "allowed_hosts": ["10.1.2.4"]}):
            await environment.set_network_policy(NetworkPolicy(**policy))
            found.append(await reached(environment))
        return found

    with serving(("10.1.2.3", 80)), serving(("10.1.2.4", 80)):
        assert in_environment(tasks / "mirrored", reached) == [False, False]
        phases = in_environment(tasks / "mirrored", in_each_phase, policy=mirrored)
    assert phases == [[True, True], [False, False], [False, True]]


@pytest.mark.parametrize("compose", [{}, {"docker-compose.yaml": "services: {main: {}}"}], ids=["alone", "compose"])
@pytest.mark.parametrize(("options", "public"), [({}, "fetched"), ({"public_hosts": []}, "refused")])
def test_public_hosts_narrows_a_public_network_and_a_build(tasks, server, compose, options, public):
    fetch = "for host in 10.1.2.3 203.0.113.7; do wget -qO- http://$host/ || printf refused; echo; done"
    add_task(tasks / "narrow", "true", "", "", Dockerfile=f"FROM ground:1\nRUN ({fetch}) >/built\n", **compose)
    mirrored = SANDBOX_WORKSPACE.replace(allow_hosts=["10.1.2.3"])
    with serving(("10.1.2.3", 80)):
        result = in_environment(
            tasks / "narrow", lambda inside: inside.exec(f"cat /built; {fetch}"), policy=mirrored, **options
        )
    assert result.stdout.split() == ["fetched", public, "fetched", public]


def with_sidecar(folder, settings="", **sidecar):
    """Its compose file names only the sidecar, which serves the word `beside`."""
    serve = ["sh", "-c", "echo beside >word; exec httpd -f -p 80"]
    is_up = {"test": ["CMD", "wget", "-qO-", "http://localhost/word"], "interval": "0.2s", "retries": 500}
    services = {"db": {"image": "ground:1", "command": serve, "healthcheck": is_up} | sidecar}
    compose = {"docker-compose.yaml": json.dumps({"services": services})}
    add_task(folder, "true", "", f'docker_image = "ground:1"\n{settings}', **compose)


def test_the_agent_reaches_a_sidecar_by_name_and_harbor_collects_from_it_after_the_agent_has_stopped(tasks, tmp_path):
    with_sidecar(tasks / "two")

    async def work(environment):
        assert (await environment.exec("test ! -e word && wget -qO- http://db/word")).stdout == "beside\n"
        await environment.stop_service("main")
        result = await environment.service_exec("cat word", service="db")
        assert (result.stdout, result.stderr) == ("beside\n", "")
        await environment.service_download_file("/srv/word", tmp_path / "word", service="db")
        await environment.service_download_dir("/srv", tmp_path / "srv", service="db")

    in_environment(tasks / "two", work)
    assert (tmp_path / "word").read_text() == (tmp_path / "srv/word").read_text() == "beside\n"


def test_the_network_policy_holds_for_every_service_and_an_internal_network_stays_closed(tasks, server):
    from harbor.models.task.config import NetworkPolicy

    with_sidecar(tasks / "phases", 'network_mode = "no-network"')
    internal = "services: {main: {}}\nnetworks: {default: {internal: true}}"
    add_task(tasks / "internal", "true", "", **{"docker-compose.yaml": internal})

    async def reaches_out(environment, service="main"):
        return (await environment.service_exec("wget -qO- http://203.0.113.7/", service=service)).stdout == "fetched"

    async def in_each_phase(environment):
        assert [await reaches_out(environment, service) for service in ("main", "db")] == [False, False]
        assert (await environment.exec("wget -qO- http://db/word")).stdout == "beside\n"
        await environment.set_network_policy(NetworkPolicy(network_mode="public"))
        assert [await reaches_out(environment, service) for service in ("main", "db")] == [True, True]

    async def even_when_public(environment):
        await environment.set_network_policy(NetworkPolicy(network_mode="public"))
        return await reaches_out(environment)

    in_environment(tasks / "phases", in_each_phase)
    assert not in_environment(tasks / "internal", even_when_public)


async def until_told(environment, first_command="true"):
    async with asyncio.timeout(200):
        told = (await environment.exec(first_command)).stderr
        while not told:
            told = (await environment.exec("sleep 0.1")).stderr
    return told


def test_the_model_is_told_once_when_a_sidecar_is_killed_at_its_own_limit(tasks):
    grows = ["sh", "-c", "until wget -qO- http://main/grow; do sleep 0.1; done; exec misbehave hog 256 sleep 60"]
    with_sidecar(tasks / "hog", command=grows, mem_limit="64m", healthcheck={"test": "true", "interval": "0.2s"})

    async def work(environment):
        assert (await environment.exec("true")).stderr == ""
        told = await until_told(environment, "touch grow; httpd -p 80")
        assert "'db'" in told and "out of memory" in told
        assert (await environment.exec("true")).stderr == ""

    in_environment(tasks / "hog", work)


def test_a_sidecar_that_the_host_loses_makes_the_trial_an_error(tasks):
    with_sidecar(tasks / "lost")

    async def work(environment):
        keeper_of(helpers("httpd")[0]).kill()
        with pytest.raises(SandboxKilled, match="'db'"):
            await until_told(environment)

    in_environment(tasks / "lost", work)
