"""What a policy must not lose or leak when nobody has asked for it."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support.callers import GOVERNOR, call, environment
from support.host import CHECKOUT
from support.manual import blocks

from governor import (
    SANDBOX_STRICT,
    SANDBOX_WORKSPACE,
    Sandbox,
    SandboxPolicy,
    SandboxPolicyError,
    run_sandboxed,
    wrap_with_bubblewrap,
)

pytestmark = pytest.mark.native


def shell(line, policy, **options):
    return run_sandboxed(["sh", "-c", line], policy, backend="portable", **options)


@pytest.mark.parametrize("folder", ["home", "."])
def test_the_readmes_example_refuses_a_folder_that_is_or_holds_home(tmp_path, folder):
    (tmp_path / "home").mkdir()
    code = blocks(CHECKOUT / "README.md", "python")[0]
    for argv in ([sys.executable, "-c", code], [*GOVERNOR, "run", "--rw", ".", "--", "true"]):
        done = call(argv, "portable", cwd=tmp_path / folder, env={"HOME": tmp_path / "home"})
        assert done.returncode != 0 and "holds the home folder" in done.stderr


def test_with_home_allows_it(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert SANDBOX_STRICT.with_binds(rw=["~"], with_home=True) == SANDBOX_STRICT.replace(bind_rw=[tmp_path])


@pytest.mark.parametrize("field", ["bind_ro", "bind_rw"])
def test_a_bind_without_isolation_raises_at_the_start(tmp_path, field):
    policy = SandboxPolicy(**{field: ["/usr", tmp_path]})
    for start in (
        lambda: shell("true", policy),
        lambda: Sandbox(policy).close(),
        lambda: wrap_with_bubblewrap(["ls"], policy),
    ):
        with pytest.raises(SandboxPolicyError, match=f"{field} needs isolation"):
            start()
    assert wrap_with_bubblewrap(["true"], policy.replace(use_bubblewrap=True)) != ["true"]


def test_a_command_line_is_not_given_back_bare_for_landlock():
    with pytest.raises(SandboxPolicyError, match="would not be isolated"):
        wrap_with_bubblewrap(["true"], SANDBOX_WORKSPACE.replace(use_bubblewrap=False))


def test_the_strict_profile_refuses_a_write_that_would_be_lost(on_disk):
    (work := on_disk / "work").mkdir()
    assert not shell("echo a > ../notes", SANDBOX_STRICT.with_binds(rw=[work]), cwd=work).ok
    assert shell("echo a > notes", SANDBOX_STRICT.with_binds(rw=[work]), cwd=work).ok
    assert shell("echo a > notes", SANDBOX_STRICT).ok  # With no folder of the host's, it starts in a private one.


def command_lines():
    return " ".join(word for process in psutil.process_iter(["cmdline"]) for word in process.info["cmdline"] or ())


def test_a_value_given_to_open_is_not_left_in_ps():
    secret = os.urandom(8).hex()
    box = call([*GOVERNOR, "open", "--idle", "60", "--env", f"T={secret}", f"--env=U={secret}"], "portable").stdout
    try:
        assert secret not in command_lines()
        assert call([*GOVERNOR, "exec", box.strip(), "--", "printenv", "T", "U"]).stdout.split() == [secret] * 2
    finally:
        call([*GOVERNOR, "kill", box.strip()])


def test_a_value_given_to_run_is_not_left_in_ps_or_on_disk(tmp_path):
    secret = os.urandom(8).hex()
    argv = [*GOVERNOR, "run", "--isolate", "--env", f"T={secret}", "--", "sh", "-c", "echo $T; cat"]
    env = environment("portable", GOVERNOR_STATE_DIR=tmp_path)
    with subprocess.Popen(argv, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as run:
        assert run.stdout.readline().strip() == secret and secret not in command_lines()
    stored = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert stored and not any(secret.encode() in data for data in stored)


@pytest.fixture
def project(on_disk):
    """A checkout with a venv, into which `src` is installed in editable mode. Beside it is a private folder."""
    checkout = on_disk / "project"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", checkout / ".venv"], check=True)
    (checkout / "src").mkdir()
    (checkout / "src/made_up.py").touch()
    (on_disk / "private/bin").mkdir(parents=True)
    (site_of(checkout) / "editable.pth").write_text(f"{checkout}/src\n")
    return checkout


def site_of(project):
    return next(project.glob(".venv/lib/*/site-packages"))


def in_both_orders(project):
    python = project / ".venv/bin/python"
    yield SANDBOX_STRICT.with_binds(rw=[project]).with_python(python)
    yield SANDBOX_STRICT.with_python(python).with_binds(rw=[project])
    yield SANDBOX_STRICT.with_python(python).replace(bind_rw=[project])


def test_an_editable_project_is_in_view_and_stays_writable(project):
    python = project / ".venv/bin/python"
    for policy in in_both_orders(project):
        assert shell(f"{python} -c 'import made_up' && touch {project}/src/new", policy).ok
    assert shell(f"{python} -c 'import made_up' && ! touch {project}/src/new", SANDBOX_STRICT.with_python(python)).ok


@pytest.mark.parametrize("planted", ["pth", "sitecustomize", "interpreter", "settings"])
def test_nothing_planted_in_a_venv_runs_outside_or_widens_the_view(project, planted):
    private, ran, python = project.parent / "private", project.parent / "ran", project / ".venv/bin/python"
    code = f"import sys; open({str(ran)!r}, 'w'); sys.path.append({str(private)!r})\n"
    if planted == "pth":
        (site_of(project) / "planted.pth").write_text(f"{private}\n{code}")
    elif planted == "sitecustomize":
        (site_of(project) / "sitecustomize.py").write_text(code)
    elif planted == "settings":
        (project / ".venv/pyvenv.cfg").write_text(f"home = {private}/bin\n")
    else:
        python.unlink()
        python.write_text(f"#!/bin/sh\ntouch {ran}\n")
        python.chmod(0o755)
    policies = list(in_both_orders(project))
    (project / "pyproject.toml").touch()
    for policy in (*policies, SANDBOX_STRICT.with_python(python)):
        assert not any(Path(path).is_relative_to(private) or private.is_relative_to(path) for path in policy.bind_ro)
    assert not ran.exists()


def test_a_venvs_link_to_anything_but_python_is_refused(project):
    tool, python = project.parent / "private/bin/python3", project / ".venv/bin/python"
    tool.write_text('#!/bin/sh\ntouch "$0.ran"\n')
    tool.chmod(0o755)
    python.unlink()
    python.symlink_to(tool)
    with pytest.raises(SandboxPolicyError, match="does not lead to an installation"):
        SANDBOX_STRICT.with_python(python)
    assert os.listdir(tool.parent) == ["python3"]


def test_a_profile_may_hide_what_this_run_does_not_bind(on_disk):
    for name in ("a", "b"):
        (on_disk / name).mkdir()
        (on_disk / name / ".env").write_text("secret")
    (config := on_disk / "config.toml").write_text(f"profiles.workspace.hide = ['{on_disk}/a/.env']")
    run = [*GOVERNOR, "run", "--config", config, "--rw", ".", "--", "cat", ".env"]
    assert [call(run, "portable", cwd=on_disk / name).stdout for name in ("a", "b")] == ["", "secret"]
