import functools

import pytest
from support import insides
from support.views import in_a_sandbox, in_one_run


@pytest.fixture(params=[in_one_run, in_a_sandbox], ids=["run", "sandbox"])
def way(request):
    """Each way to run a line: way(line, policy, backend=...)."""
    return request.param


@pytest.fixture
def shell(way):
    """The same on one backend, since what is in view doesn't depend on it."""
    return functools.partial(way, backend="portable")


@pytest.fixture
def warned(caplog, monkeypatch):
    """The log, with no memory of the warnings that earlier tests drew."""
    insides.forget_past_warnings(monkeypatch)
    return caplog


@pytest.fixture
def work(on_disk):
    (on_disk / "work").mkdir()
    return on_disk / "work"
