"""Ordinary programs, unchanged, under the strict profile with one writable folder."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support.policies import strict
from support.programs import sh

from governor import SandboxPolicyError

pytestmark = pytest.mark.slow_in_guest
# What is in view is the same on every backend, and these programs take seconds under emulation.
HEAVY = pytest.mark.backends("portable", "systemd")


@pytest.fixture
def work(run, tmp_path):
    def work(argv, policy=None, **options):
        # The caller's PATH may lead to tools in its home, which is out of view.
        result = run(argv, policy or strict(tmp_path), cwd=tmp_path, extra_env={"PATH": "/usr/bin:/bin"}, **options)
        assert result.ok and not result.hits, (result.message, result.stdout, result.stderr)
        return result.stdout.decode()

    return work


@pytest.mark.parametrize("text", ["#!/bin/sh\necho 42", "#!/usr/bin/env python3\nprint(42)"], ids=["sh", "python3"])
def test_a_script_runs(work, tmp_path, text):
    (tmp_path / "script").write_text(text)
    (tmp_path / "script").chmod(0o755)
    assert work(["./script"]) == "42\n"


def test_the_base_has_alternatives_a_user_and_devices(work):
    line = "awk 'BEGIN { print 42 }' && whoami && id -gn && head -c 1 /dev/urandom >/dev/null && touch /dev/shm/file"
    assert work(sh(line)).split()[0] == "42"


def test_the_base_has_the_hosts_certificates_and_time_zone(work):
    line = "date -d @0; cksum /etc/ld.so.cache /etc/ssl/certs/ca-certificates.crt"
    assert work(sh(line)) == subprocess.check_output(sh(line), text=True, env={"LANG": os.environ.get("LANG", "C")})


def test_names_resolve_when_the_network_is_allowed(work):
    answer = work(sh("getent hosts localhost && cat /etc/resolv.conf"), deny_network=False)
    assert "localhost" in answer and answer.endswith(Path("/etc/resolv.conf").read_text())


@HEAVY
def test_git_commits(work, tmp_path):
    work(sh("git init -q && touch a && git add a && git -c user.name=t -c user.email=t@example.org commit -qm first"))
    assert subprocess.check_output(["git", "-C", tmp_path, "log", "--format=%s"]) == b"first\n"


@HEAVY
def test_gcc_builds_a_program_that_runs(work, tmp_path):
    (tmp_path / "a.c").write_text('int puts(const char *); int main(void) { puts("built"); }')
    assert work(sh("gcc a.c && ./a.out")) == "built\n"


@HEAVY
def test_node_runs(work):
    assert work(["node", "-p", "new WebAssembly.Memory({initial: 1}).buffer.byteLength"]) == "65536\n"


@pytest.fixture
def venv_python(on_disk):
    """A venv whose interpreter is a chain of symlinks through another folder, as pyenv and uv make them."""
    venv, shims = on_disk / "venv", on_disk / "shims"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "--system-site-packages", venv], check=True)
    (next(venv.glob("lib/*/site-packages")) / "tests.pth").write_text(sysconfig.get_path("purelib"))
    shims.mkdir()
    (shims / "python").symlink_to(os.path.realpath(sys.executable))
    (venv / "bin/python").unlink()
    (venv / "bin/python").symlink_to(shims / "python")
    return venv / "bin/python"


@HEAVY
def test_a_venv_runs_pytest_once_it_is_bound(run, work, venv_python, tmp_path):
    with pytest.raises(SandboxPolicyError, match="shims"):
        run([venv_python, "-c", "pass"], strict(venv_python.parents[1]))
    (tmp_path / "test_it.py").write_text(f"import sys\ndef test_it(): assert sys.prefix == '{venv_python.parents[1]}'")
    policy = strict(tmp_path).with_python(venv_python)
    assert "1 passed" in work([venv_python, "-m", "pytest"], policy, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
