"""Tools that the view gets in the way of either work, or are followed by a sentence that says why they didn't."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support.callers import GOVERNOR, call

from governor import SANDBOX_WORKSPACE, Sandbox, run_sandboxed

LANDLOCK = SANDBOX_WORKSPACE.replace(use_bubblewrap=False)
FAILURES = {"touch /usr/made": "bound read-only", "exec 3<>/dev/tcp/203.0.113.7/80": "closed by deny_network"}


@pytest.mark.parametrize("command", FAILURES)
@pytest.mark.parametrize("streams", ["pipes", "one pipe", "file", "terminal"])
def test_run_and_exec_give_the_librarys_hints(tmp_path, command, streams):
    def said(argv):
        if streams == "terminal":
            argv = [sys.executable, "-c", "import pty, sys; pty.spawn(sys.argv[1:])", *argv]
        with open(tmp_path / "log", "w") as log:
            stderr = {"one pipe": subprocess.STDOUT, "file": log}.get(streams, subprocess.PIPE)
            done = subprocess.run(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=stderr, text=True)
        return done.stdout + (done.stderr or "") + (tmp_path / "log").read_text()

    with Sandbox() as box:
        for start in (["run", "--isolate", "--quiet"], ["exec", box.id]):
            assert FAILURES[command] in said([*GOVERNOR, *start, "--", "bash", "-c", command])
            assert said([*GOVERNOR, *start, "--", "bash", "-c", "echo own >&2; exit 3"]).strip() == "own"


def test_only_a_python_from_path_gets_the_warning_about_a_venv(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python3").symlink_to("/usr/bin/python3")
    (tmp_path / "pyvenv.cfg").touch()
    with Sandbox(extra_env={"PATH": f"{tmp_path}/bin:/usr/bin:/bin"}) as box:
        bare, whole = (call([*GOVERNOR, "exec", box.id, "--", name, "-V"]) for name in ("python3", "/usr/bin/python3"))
    assert "active environment" in bare.stderr and (whole.stderr, whole.returncode) == ("", 0)


@pytest.mark.parametrize("move", ["conf/settings other/", "other/file conf/"])
def test_git_mv_across_a_folder_with_a_hidden_file_names_hide(tmp_path, move):
    script = "git init -q; mkdir conf other; touch conf/settings other/file; git add .; touch conf/.env"
    subprocess.run(script, shell=True, cwd=tmp_path, check=True)
    policy, argv = SANDBOX_WORKSPACE.with_binds(rw=[tmp_path]), ["sh", "-c", f"git mv {move}"]
    result = run_sandboxed(argv, policy.replace(hide=[tmp_path / "conf/.env"]))
    assert f"hide makes {tmp_path}/conf a mount" in result.message, result.for_model()
    assert run_sandboxed(argv, policy).ok


def test_a_socket_in_a_read_only_bind_is_reached_or_named(tmp_path):
    argv = ["/usr/bin/python3", "-c", f"import socket; socket.socket(socket.AF_UNIX).connect('{tmp_path}/s')"]
    with socket.create_server(str(tmp_path / "s"), family=socket.AF_UNIX):
        assert run_sandboxed(argv, SANDBOX_WORKSPACE.with_binds(ro=[tmp_path])).ok
        assert f"the socket {tmp_path}/s" in run_sandboxed(argv, LANDLOCK.with_binds(ro=[tmp_path])).message


def test_java_under_landlock_has_a_temporary_folder_and_a_home():
    code = """class Main { public static void main(String[] none) throws Exception {
        java.io.File.createTempFile("made", null);
        System.out.print(new java.io.File(System.getProperty("user.home"), ".m2").mkdir()); } }"""
    java = os.path.realpath(shutil.which("java"))
    with Sandbox(LANDLOCK.with_binds(ro=[Path(java).parents[1]])) as box:
        box.write("Main.java", code)
        result = box.run([java, "Main.java"])
    assert result.stdout == b"true", result.for_model()


def test_the_hint_for_a_python_names_its_whole_installation(on_disk):
    (on_disk / "py/lib/python3.9").mkdir(parents=True)
    (on_disk / "py/lib/python3.9/os.py").touch()
    (on_disk / "py/bin").mkdir()
    (on_disk / "py/bin/python3.9").touch(0o755)
    with pytest.raises(FileNotFoundError, match=f"Bind {on_disk}/py with"):
        run_sandboxed([on_disk / "py/bin/python3.9"], SANDBOX_WORKSPACE)
