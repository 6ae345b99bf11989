import os

from support.policies import strict
from support.programs import sh


def variables(result):
    assert result.ok, result.stderr
    return dict(entry.split("=", 1) for entry in os.fsdecode(result.stdout).split("\0") if entry)


def test_env_keep_env_and_extra_env_combine(run, monkeypatch):
    monkeypatch.setenv("KEPT_ONE", "1")
    monkeypatch.setenv("OTHER", "2")
    show = ["/usr/bin/env", "-0"]
    assert variables(run(show)).items() >= {"KEPT_ONE": "1", "OTHER": "2"}.items()
    kept = variables(run(show, keep_env=["KEPT_*"], extra_env={"EXTRA": "a=b\nc"}))
    assert (kept["KEPT_ONE"], kept["EXTRA"]) == ("1", "a=b\nc") and "OTHER" not in kept
    replaced = variables(run(show, env={"A": "env", "B": "env"}, extra_env={"B": "extra"}))
    assert (replaced["A"], replaced["B"]) == ("env", "extra") and "KEPT_ONE" not in replaced


def test_each_run_sees_the_caller_as_it_is_now(run, monkeypatch, tmp_path):
    show = sh('echo "$(pwd -P) $(umask) $CHANGED"')
    before = run(show).stdout
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path)
        patch.setenv("CHANGED", "yes")
        umask = os.umask(0o027)
        try:
            assert run(show).stdout.decode() == f"{tmp_path} 0027 yes\n"
        finally:
            os.umask(umask)
    assert run(show).stdout == before


def test_one_runs_rlimits_do_not_reach_the_next(run):
    show = ["grep", "-v", "file locks", "/proc/self/limits"]  # That one limits nothing: it marks a run's processes.
    before = run(show).stdout
    assert run(show, nofile=32, fsize_bytes=4096, cpu_seconds=5).stdout != before
    assert run(show).stdout == before


def test_cwd_wins_over_workdir(run, tmp_path):
    (tmp_path / "inner").mkdir()
    for policy in (None, strict(tmp_path)):
        assert run(["pwd"], policy, workdir=tmp_path).stdout.decode() == f"{tmp_path}\n"
        assert run(["pwd"], policy, workdir=tmp_path, cwd=tmp_path / "inner").stdout.decode() == f"{tmp_path}/inner\n"


def test_arguments_arrive_unchanged(run, layer):
    arguments = ["", "two words", "--help", "$HOME %n", "line\nbreak", "é", os.fsdecode(b"\xff"), "x" * 100_000]
    result = run(["printf", r"%s\0", *arguments], layer, agent="naïve agent/%i -\n1")
    assert os.fsdecode(result.stdout).split("\0")[:-1] == arguments
    assert result.agent == "naïve agent/%i -\n1"


def test_a_relative_program_is_found_from_cwd(run, tmp_path):
    (tmp_path / "tool").write_text("#!/bin/sh\necho found\n")
    (tmp_path / "tool").chmod(0o755)
    for policy in (None, strict(tmp_path)):
        assert run(["./tool"], policy, cwd=tmp_path).stdout == b"found\n"


def test_new_session_detaches_the_agent(run):
    session = ["cut", "-d", " ", "-f", "1,6", "/proc/self/stat"]
    pid, leader = run(session).stdout.split()
    assert pid == leader
    pid, leader = run(session, new_session=False).stdout.split()
    assert pid != leader
