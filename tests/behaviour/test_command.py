"""`governor run`, away from a terminal."""

import json
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
from support import host
from support.callers import GOVERNOR, call, environment
from support.programs import MIB, misbehave, sh, survivors
from support.waiting import until

RUN = [*GOVERNOR, "run"]


def governor_run(flags, argv, **options):
    return call([*RUN, *flags.split(), "--", *argv], "portable", **options)


def test_a_python_hog_is_reported_as_memory(backend, tmp_path):
    flags = ["--memory", "64M", "--backend", backend, "--agent", "hog", "--result", tmp_path / "result"]
    done = call([*RUN, *flags, "--", sys.executable, "-c", 'b"x" * 10**9'])
    assert done.returncode == 137 and "memory" in done.stderr and "64 MiB" in done.stderr
    result = json.loads((tmp_path / "result").read_text())
    assert (result["outcome"], result["backend"], result["agent"]) == ("memory", backend, "hog")
    assert result["message"] in done.stderr


@pytest.mark.kernel
@pytest.mark.login_scope
def test_the_installed_command_needs_no_set_up_in_a_login():
    command = shutil.which("governor") or host.CHECKOUT / ".venv/bin/governor"
    done = call([command, "run", "--memory", "64M", "--", "python3", "-c", 'b"x" * 10**9'])
    assert done.returncode == 137 and len(done.stderr.splitlines()) == 1 and "memory" in done.stderr


def test_streams_and_the_exit_code_pass_through():
    done = governor_run("--profile off", sh("cat; echo err >&2; exit 3"), input="in")
    assert (done.returncode, done.stdout, done.stderr) == (3, "in", "err\n")


def test_output_is_not_cut_and_a_closed_pipe_ends_the_command():
    assert len(governor_run("", misbehave("flood 20")).stdout) == 20 * MIB
    with subprocess.Popen([*RUN, "--", "yes"], stdout=subprocess.PIPE, env=environment("portable")) as command:
        command.stdout.readline()
        command.stdout.close()
        assert command.wait(60) == 128 + signal.SIGPIPE


@pytest.mark.parametrize(
    ("flags", "words", "code", "outcome"),
    [
        ("", "raise 11", 139, "signaled"),
        ("--timeout 0.3s", "sleep 60", 124, "wall_time"),
        ("--cpu-time 1s", "spin 60", None, "cpu_time"),
        ("--tasks 4", "storm 8 sleep 60", None, "pids"),
        ("--file-size 1MiB", "files . 1 2048", 128 + signal.SIGXFSZ, "file_size"),
        ("--write 1m", "files . 4 1024 sleep 60", None, "disk"),
        ("--memory 0.01g", "hog 32 sleep 60", 137, "memory"),
        ("--memory 1.5g --timeout 5m --cpu-time 90s --tasks 16 --open-files 64", "hog 32 storm 8", 0, "exited"),
    ],
)
def test_each_flag_sets_its_limit(on_disk, flags, words, code, outcome):
    done = governor_run(f"{flags} --result result", misbehave(words), cwd=on_disk)
    result = json.loads((on_disk / "result").read_text())
    assert result["outcome"] == outcome
    assert done.returncode == (128 - result["exit_code"] if code is None else code)
    if outcome != "signaled":
        assert (result["message"] in done.stderr) == (outcome != "exited")


@pytest.mark.parametrize(
    ("flags", "program", "code", "word"),
    [
        ("", "no-such-program", 127, "no-such-program: No such file or directory\ngovernor: No such program is on"),
        ("--profile strict", "no-such-program", 127, "no-such-program"),
        ("", "/etc/passwd", 126, "/etc/passwd"),
        ("--memory lots", "touch", 125, "lots"),
        ("--timeout 5x", "touch", 125, "5x"),
        ("--tasks 0", "touch", 125, "0"),
        ("--profile nope", "touch", 125, "strict"),
        ("--rw gone", "touch", 125, "gone"),
        ("--workdir gone", "touch", 125, "gone"),
        ("--result gone/result", "touch", 125, "gone"),
        ("--config gone.toml", "touch", 125, "gone.toml"),
        ("--backend docker", "touch", 125, "docker"),
        ("--no-such-flag", "touch", 125, "--no-such-flag"),
    ],
)
def test_a_mistake_is_explained_and_starts_nothing(tmp_path, flags, program, code, word):
    done = governor_run(flags, [program, tmp_path / "started"], cwd=tmp_path)
    assert done.returncode == code and word in done.stderr and "Traceback" not in done.stderr
    assert not (tmp_path / "started").exists()


def test_a_program_that_lacks_its_interpreter_is_not_said_to_be_missing(tmp_path, monkeypatch):
    (tmp_path / "stale").write_text("#!/gone/python\n")
    (tmp_path / "stale").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    done = governor_run("", ["stale"], cwd=tmp_path)
    assert done.returncode == 127 and "'/gone/python' does not exist" in done.stderr and "PATH" not in done.stderr


def test_a_run_with_no_verdict_leaves_no_earlier_one_in_its_result_file(tmp_path):
    assert governor_run("--result result", ["true"], cwd=tmp_path).returncode == 0
    assert json.loads((tmp_path / "result").read_text())["ok"]
    assert governor_run("--result result", ["no-such-program"], cwd=tmp_path).returncode == 127
    assert (tmp_path / "result").read_text() == ""


def test_a_file_error_names_what_it_is_about(tmp_path):
    assert "/dev/full: No space" in governor_run("--result /dev/full", ["true"]).stderr
    (tmp_path / "gone").mkdir()
    done = call(["sh", "-c", 'rmdir "$PWD"; exec "$@"', "-", *RUN, "--rw", ".", "--", "true"], cwd=tmp_path / "gone")
    assert done.returncode == 125 and "--rw .: the current folder has been deleted" in done.stderr


def test_no_command_is_a_mistake():
    done = call(RUN)
    assert done.returncode == 125 and "command" in done.stderr.lower()


@pytest.mark.slow_in_guest
def test_the_strict_profile_starts_in_its_writable_folder(backend, on_disk):
    (on_disk / "work").mkdir()
    (on_disk / "secret").touch()
    argv = [*RUN, "--profile", "strict", "--rw", ".", "--", "sh"]
    done = call(argv, backend, cwd=on_disk / "work", input="pwd; touch made; ls ..")
    assert done.stdout.split() == [str(on_disk / "work"), "work"]
    assert (on_disk / "work/made").exists()


def test_isolation_flags_shape_the_view(on_disk):
    (on_disk / "data").mkdir()
    line = sh("pwd; touch file || echo read-only; tail -n +3 /proc/net/dev | wc -l")
    done = governor_run("--no-network --ro data --workdir data", line, cwd=on_disk)
    assert done.stdout.split() == [str(on_disk / "data"), "read-only", "1"]
    assert governor_run("--isolate", ["test", "-e", on_disk]).returncode == 1
    assert governor_run("", ["test", "-e", on_disk]).returncode == 0


def test_env_passes_or_sets_a_variable():
    secrets = {"PASSED": "1", "HIDDEN": "2"}
    done = governor_run("--profile strict --env PASSED --env SET=a=b", sh("echo $PASSED,$HIDDEN,$SET"), env=secrets)
    assert done.stdout == "1,,a=b\n"


def test_profiles_and_pools_come_from_the_config_file(tmp_path, name):
    config = f'[profiles.small]\nextends = "default"\nmemory_bytes = "8M"\n[pools.{name}]\nmemory_bytes = "16M"\n'
    (tmp_path / "config.toml").write_text(config)
    flags = f"--config {tmp_path}/config.toml --pool {name} --profile small"
    assert "8 MiB" in governor_run(flags, misbehave("hog 32 sleep 60")).stderr
    too_large = governor_run(f"{flags} --memory 64M", ["true"])
    assert too_large.returncode == 125 and name in too_large.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda number: number.name)
def test_a_signal_to_the_command_ends_the_tree_and_still_writes_the_result(spawn, tmp_path, number):
    command = spawn([*RUN, "--result", tmp_path / "result", "--", *misbehave("storm 2 sleep 200")], "portable")
    assert command.stdout.readline() == "2\n"
    command.send_signal(number)
    assert command.wait(60) in (128 + number, 128 + signal.SIGTERM, -number)
    assert not survivors()
    assert json.loads((tmp_path / "result").read_text())["outcome"] in ("cancelled", "signaled")


def test_a_lost_run_exits_125(spawn):
    command = spawn([*RUN, "--", *misbehave("pid sleep 200")], "portable")
    keeper = psutil.Process(int(command.stdout.readline())).parent()
    assert keeper.name() == "governor-keeper"
    keeper.kill()
    assert command.wait(60) == 125
    until(lambda: not survivors())
