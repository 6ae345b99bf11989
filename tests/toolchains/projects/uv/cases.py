import sys


def test_it_runs_in_the_projects_environment():
    assert sys.prefix.endswith("/.venv")
