"""Each project's `check` prints the same on the host as in a sandbox. tests/toolchains/run installs what they need.

The file's name keeps it out of a plain `pytest`, which has none of that installed.
"""

import functools
import io
import os
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest
from support.host import CHECKOUT, IS_ROOT
from support.views import whole_host

from governor import SANDBOX_WORKSPACE, Sandbox, run_sandboxed

PROJECTS = Path(__file__).parent / "projects"
VENDOR = Path(CHECKOUT) / "build/toolchains"
QUICK = ("c", "git", "node", "python", "sqlite")
ENV = {"PATH": "/usr/local/bin:/usr/bin:/bin", "LANG": "C.UTF-8"}
CHECK = ["bash", "-euo", "pipefail", "check"]
NOBODY = 65534

pytestmark = [
    pytest.mark.timeout(900),
    pytest.mark.parametrize(
        "project", sorted(os.listdir(PROJECTS)), ids=lambda name: f"{name}-quick" if name in QUICK else name
    ),
]


def copy_of(project, parent):
    folder = shutil.copytree(PROJECTS / project, Path(parent) / "sample")
    if (VENDOR / project).exists():
        shutil.copytree(VENDOR / project, folder / "vendor")
    return folder


@functools.cache
def on_the_host(project):
    """All of the host's files are there. bwrap only takes the network away, and ends what the check leaves running."""
    offline = whole_host("--unshare-net", "--unshare-pid", "--proc", "/proc")
    if IS_ROOT and project == "postgresql":  # It refuses to run as root.
        offline += ["--unshare-user", "--uid", str(NOBODY)]
    with tempfile.TemporaryDirectory(dir="/var/tmp") as home:
        options = {"cwd": copy_of(project, home), "env": ENV | {"HOME": home}, "stdin": subprocess.DEVNULL}
        done = subprocess.run([*offline, "--die-with-parent", *CHECK], capture_output=True, **options)
    assert done.returncode == 0 and done.stdout.endswith(b"passed\n"), (done.stdout, done.stderr)
    return done.stdout.decode()


def assert_as_on_the_host(project, result):
    assert result.ok and not result.hits and result.isolation == "bubblewrap", result.for_model()
    assert result.stdout.decode() == on_the_host(project)


def test_in_a_stock_sandbox(project, tmp_path):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.add(copy_of(project, tmp_path), ".")
    with Sandbox(env=ENV) as box:
        assert box.run("tar -x", stdin=archive.getvalue()).ok
        assert_as_on_the_host(project, box.run(CHECK))


def test_in_one_run_on_a_users_checkout(project):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as parent:
        folder = copy_of(project, parent)
        if IS_ROOT:
            subprocess.run(["chown", "-R", f"{NOBODY}:{NOBODY}", folder], check=True)
        assert_as_on_the_host(project, run_sandboxed(CHECK, SANDBOX_WORKSPACE.with_binds(rw=[folder]), env=ENV))
        assert {path.lstat().st_uid for path in folder.rglob("*")} == {folder.stat().st_uid}


def test_on_a_copy_on_write_checkout(project):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as parent:
        policy = SANDBOX_WORKSPACE.with_binds(cow=[folder := copy_of(project, parent)])
        before = sorted(folder.rglob("*"))
        result = run_sandboxed(CHECK, policy, env=ENV, keep_changes=False)
        assert_as_on_the_host(project, result)
        assert result.enforced["bind_cow"] == "overlay" and sorted(folder.rglob("*")) == before
