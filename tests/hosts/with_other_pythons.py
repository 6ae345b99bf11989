"""conda-forge's oldest and newest Python, which need micromamba, and a caller frozen with PyInstaller."""

import subprocess
import sys

import pytest
from support.callers import call, container, words
from support.host import CHECKOUT

PROJECT = CHECKOUT / "tests/support/project.py"
FROM_THE_CHECKOUT = {"PYTHONPATH": CHECKOUT}


@pytest.fixture(scope="module", params=["3.11", "3.15"])
def python(request):
    prefix = CHECKOUT / f"build/conda-{request.param}"
    if not prefix.exists():
        create = ["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", f"python={request.param}"]
        subprocess.run(create, check=True)
    return prefix / "bin/python"


@pytest.mark.parametrize("kind", ["bubblewrap", "landlock"])
def test_a_project_builds_with_condas_python(python, kind):
    prefix = container("--uid", "1000", "--cap-drop", "ALL", "--disable-userns") if kind == "landlock" else []
    assert words([*prefix, python, PROJECT], "portable", env=FROM_THE_CHECKOUT) == [kind, "portable"]


@pytest.mark.parametrize("profile", ["strict", "workspace"])
def test_condas_python_runs_itself_in_isolation(python, profile):
    run = [python, "-m", "governor", "run", "--profile", profile, *["--landlock"] * (profile == "workspace")]
    agent = ["--python", python, "--", python, "-c", "import ssl, sqlite3; print('ran')"]
    assert words([*run, *agent], "portable", env=FROM_THE_CHECKOUT) == ["ran"]


def test_a_program_frozen_with_pyinstaller_raises_at_once(tmp_path):
    # It starts only once in any case: a second start would find the file, and exit.
    (tmp_path / "frozen.py").write_text(
        f"open({str(tmp_path / 'started')!r}, 'x')\nimport governor\ngovernor.run_sandboxed(['true'])\n"
    )
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "pyinstaller"], check=True)
    build = [sys.executable, "-m", "PyInstaller", "--log-level=ERROR", "--paths", CHECKOUT, "frozen.py"]
    left_out = [f"--exclude-module={name}" for name in ("ray", "rich", "numpy")]
    subprocess.run([*build, *left_out], cwd=tmp_path, check=True)
    assert "SandboxNotAvailable: This program is frozen" in call([tmp_path / "dist/frozen/frozen"]).stderr
