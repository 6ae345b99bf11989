"""What `governor run` says about its flags. tests/unit/test_flags.py has the policies that they make."""

import sys

import pytest
from support import insides
from support.callers import GOVERNOR, call


def governor_run(flags, argv, **options):
    return call([*GOVERNOR, "run", *flags.split(), "--", *argv], "portable", **options)


@pytest.mark.parametrize(("flags", "is_passed"), [("", False), ("--profile default", False), ("--keep-env *", True)])
def test_isolation_passes_secrets_on_only_when_asked_to(on_disk, flags, is_passed):
    done = governor_run(f"--rw . {flags}", ["env"], cwd=on_disk, env={"MADE_UP_TOKEN": "1"})
    assert done.returncode == 0 and "PATH=" in done.stdout
    assert ("MADE_UP_TOKEN" in done.stdout) == is_passed


def test_quiet_drops_warnings_but_not_the_verdict():
    assert "cpu_cores" in governor_run("--cpus 1", ["true"]).stderr
    done = governor_run("--cpus 1 --timeout 0.1 --quiet", ["sleep", "60"])
    assert len(done.stderr.splitlines()) == 1 and "timed out" in done.stderr


def test_python_does_not_take_the_command_for_its_argument():
    done = governor_run(f"--python {sys.executable} --python", [sys.executable, "-c", "print(6 * 7)"])
    assert done.stdout == "42\n"


@pytest.mark.parametrize(
    ("words", "warmed"),
    [
        ("--backend portable -- true", "portable"),
        ("--backend=portable -- true", "portable"),
        ("--backend cgroup --backend=portable -- true", "portable"),
        ("-- true --backend cgroup", "None"),
    ],
)
def test_the_backend_that_is_warmed_up_is_the_one_that_was_asked_for(words, warmed):
    program = f"{insides.PRINT_THE_BACKEND_TO_WARM_UP}; from governor import cli; cli.main()"
    assert call([sys.executable, "-c", program, "run", *words.split()], "portable").stdout.split() == [warmed]


@pytest.mark.parametrize("flag", ["--profile", "--pool", "--config", "--env", "--ro", "--workdir", "--memory", "--"])
def test_an_error_never_sends_a_names_escapes_to_the_terminal(flag):
    done = call([*GOVERNOR, "run", flag, "a\x1b[2Jb", "--", "true"], "portable")
    assert done.returncode >= 125 and "\x1b" not in done.stderr and "a\\x1b[2Jb" in done.stderr
