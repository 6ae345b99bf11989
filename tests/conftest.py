"""Which tests run where, and the fixtures that every suite shares. docs/contributing.md describes both."""

import contextlib
import dataclasses
import os
import shutil
import signal
import subprocess
import tempfile

import pytest
from support import host, insides
from support.callers import environment

import governor

BACKENDS = ("portable", "cgroup", "systemd")
MARKERS = {
    "backends(*names)": "give the `backend` fixture only these values",
    "kernel": "needs cgroup v2 and systemd; implied by a kernel backend",
    "delegated": "needs GOVERNOR_CGROUP_ROOT; implied by the cgroup backend and the `cgroup_root` fixture",
    "also_in_guest": "needs no cgroup, but runs in the guest as well, as the ordinary user",
    "slow_in_guest": "in the guest, runs as one user only: root if `delegated`, else the ordinary one",
    "native": "never runs in the guest",
    "verdict": "also runs on the newer kernel",
    "root": "runs only as root",
    "ordinary_user": "runs only as an ordinary user",
    "login_scope": "must start from the login's own cgroup, so never in a session with `delegated` tests",
    "whole_host": "makes users and sweeps everyone's runs, so only in a guest, alone, and when -m names it",
    "many_ids": "needs root, or a user with subordinate ids",
    "one_id": "needs a user with no subordinate ids",
    "swap": "needs a host with swap",
    "governor_only": "a promise of Governor's engine that Docker doesn't make, so `make conformance` leaves it out",
    "engine": "needs aiohttp and docker-py, which of the guests only Debian 13 has",
    "new_buildah": "needs conda-forge's buildah, which `make buildah` installs",
}


def pytest_addoption(parser):
    parser.addoption("--guest", action="store_true", help="select the tests that belong in the guest")
    parser.addoption("--any-user", action="store_true", help="with --collect-only: list both users' tests, swap or not")


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    # Started in the background or under nohup, we would hand these down ignored to the commands that tests signal.
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTSTP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    for name in ("GOVERNOR_BACKEND", "GOVERNOR_CGROUP_ROOT"):
        os.environ.pop(name, None)
    # Not under pytest's own folder, whose path is too long for the sockets in it.
    state = os.environ["GOVERNOR_STATE_DIR"] = tempfile.mkdtemp(prefix="governor-tests-")
    config.add_cleanup(lambda: shutil.rmtree(state, ignore_errors=True))
    if not host.IN_GUEST and not hasattr(config, "workerinput"):
        subprocess.run(["make", "-s", "-C", host.CHECKOUT, "fixtures"], check=True)


def pytest_generate_tests(metafunc):
    given = any("backend" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))
    given |= hasattr(metafunc.cls, "backend")  # pydantic-ai's suite has a fixture of that name.
    if "backend" in metafunc.fixturenames and not given:
        chosen = metafunc.definition.get_closest_marker("backends")
        metafunc.parametrize("backend", chosen.args if chosen else BACKENDS)


def _applies(item, config):
    marks = {mark.name for mark in item.iter_markers()}
    if config.getoption("guest"):
        placed = bool(marks & {"kernel", "also_in_guest"}) and "native" not in marks
    else:
        placed = "kernel" not in marks or host.runs_kernel_tests()
    if "whole_host" in marks:
        placed &= config.getoption("guest") and "whole_host" in config.getoption("markexpr")
    if config.getoption("any_user"):
        return placed
    one_user_will_do = "slow_in_guest" in marks or "kernel" not in marks
    if config.getoption("guest") and one_user_will_do and not marks & {"root", "ordinary_user"}:
        # The two users run side by side, and this evens out their shares.
        marks.add("root" if "delegated" in marks else "ordinary_user")
    if marks & {"many_ids", "one_id"}:
        placed &= ("many_ids" if insides.has_subordinate_ids() else "one_id") in marks
    if "new_buildah" in marks:
        placed &= (host.CHECKOUT / "build/buildah/installed").exists()
    other_user = "ordinary_user" if host.IS_ROOT else "root"
    return placed and other_user not in marks and ("swap" not in marks or host.has_swap())


def _keep(config, items, wanted):
    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


def _any_delegated(items):
    return any(item.get_closest_marker("delegated") for item in items)


@pytest.hookimpl(hookwrapper=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
        if backend == "cgroup" or "cgroup_root" in item.fixturenames:
            item.add_marker("delegated")
        if backend == "systemd" or item.get_closest_marker("delegated"):
            item.add_marker("kernel")
    _keep(config, items, lambda item: _applies(item, config))
    yield  # -m and -k select here
    if _any_delegated(items):
        _keep(config, items, lambda item: not item.get_closest_marker("login_scope"))


def pytest_collection_finish(session):
    # Before the first run, so that Governor's helpers start out in the scope too.
    if _any_delegated(session.items) and not session.config.getoption("collectonly"):
        host.enter_delegated_scope()


@pytest.fixture(scope="session")
def cgroup_root():
    """A delegated cgroup folder that this process may start runs in."""
    return host.enter_delegated_scope()


@pytest.fixture(autouse=True)
def _cgroup_root_in_environment(request, monkeypatch):
    if request.node.get_closest_marker("delegated"):
        monkeypatch.setenv("GOVERNOR_CGROUP_ROOT", str(host.enter_delegated_scope()))


@pytest.fixture(autouse=True)
def _warnings_in_the_log(monkeypatch):
    """A test that calls the command's `main` redirects warnings, which must not outlast it."""
    insides.send_warnings_to_the_log(monkeypatch)


@pytest.fixture
def backend():
    """The name of each backend in turn: `pytest_generate_tests` supplies the values."""


def _policy_and_options(policy, arguments):
    fields = {field.name for field in dataclasses.fields(governor.SandboxPolicy)} - {"env"}  # That is the call's.
    # The wall limit is only there so that a failing test ends.
    policy = policy or governor.SandboxPolicy(wall_seconds=90)
    policy = policy.replace(**{name: value for name, value in arguments.items() if name in fields})
    return policy, {name: value for name, value in arguments.items() if name not in fields}


@pytest.fixture
def run(backend):
    """`run_sandboxed` on each backend. Policy fields may be given as keywords: run(argv, memory_bytes=64 * MIB)."""

    def run(argv, policy=None, **arguments):
        policy, options = _policy_and_options(policy, arguments)
        return governor.run_sandboxed(argv, policy, backend=backend, **options)

    return run


@pytest.fixture
def start(backend):
    """The same for `SandboxedProcess`, with pipes for all three streams. The handles close when the test ends."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with contextlib.ExitStack() as handles:

        def start(argv, policy=None, **arguments):
            policy, options = _policy_and_options(policy, arguments)
            options = options if options.get("pty") else pipes | options
            return handles.enter_context(governor.SandboxedProcess(argv, policy, backend=backend, **options))

        yield start


@pytest.fixture
def spawn():
    """Start a caller of Governor in a process group of its own, with text pipes. It is killed when the test ends."""
    with contextlib.ExitStack() as stack:

        def spawn(argv, backend=None, **variables):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            env = environment(backend, **variables)
            caller = stack.enter_context(subprocess.Popen(argv, env=env, start_new_session=True, **pipes))
            stack.callback(caller.kill)
            return caller

        yield spawn
