import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

from governor.cli import main


@pytest.fixture(autouse=True)
def state(monkeypatch):
    """A state folder for this test alone, so that it sees no other test's runs."""
    parent = Path(tempfile.mkdtemp(dir=os.path.dirname(os.environ["GOVERNOR_STATE_DIR"])))
    monkeypatch.setenv("GOVERNOR_STATE_DIR", str(parent / "state"))
    yield parent / "state"
    shutil.rmtree(parent, ignore_errors=True)


class Said(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """The `governor` command, in this process: a start of Python takes seconds in the guest."""

    def cli(*words):
        capsys.readouterr()
        return Said(main(list(map(str, words))), *capsys.readouterr())

    return cli
