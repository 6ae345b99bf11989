import os
import tempfile

import pytest
from support.command import pull
from support.images import busybox_root, entry, folder, link, tar_of, write_layout
from support.insides import remove_folder


def pytest_configure(config):
    # The frameworks write settings and traces to the home folder, some of them as they are imported.
    home = tempfile.TemporaryDirectory(prefix="governor-frameworks-")
    config.add_cleanup(home.cleanup)
    for name in ("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"):
        os.environ.pop(name, None)
    os.environ |= {"HOME": home.name, "INSPECT_DISPLAY": "none", "MSWEA_SILENT_STARTUP": "1"}


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    """The frameworks' suites skip whatever a sandbox seems to lack, and that must not count as a pass."""
    report = yield
    if report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", str(report.longrepr)
    return report


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture
def config(tmp_path, monkeypatch):
    """A config file with the profile `small`."""
    path = tmp_path / "governor.toml"
    path.write_text('[profiles.small]\nextends = "workspace"\nnofile = 77\n')
    monkeypatch.setenv("GOVERNOR_CONFIG", str(path))


@pytest.fixture
def image(tmp_path, monkeypatch):
    """The name of a stored image with busybox, the user `app` and the folder /testbed."""
    monkeypatch.setenv("GOVERNOR_STORE_DIR", str(store := tmp_path / "store"))
    bash = entry("bin/bash", b'#!/bin/sh\nexec sh "$@"\n', mode=0o755)
    extras = tar_of(bash, link("bin/tail", "busybox"), folder("testbed"))
    pull(write_layout(tmp_path / "image", [busybox_root(), extras]), "ground:1")
    yield "ground:1"
    remove_folder(str(store))
