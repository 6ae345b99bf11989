import contextlib
import os
import sys

import pytest

import governor

if os.environ.get("TEST_NETWORK_NAMESPACE") != (os.readlink("/proc/self/ns/net") if sys.platform == "linux" else ""):
    # Anywhere else, a guard that failed would let a test reach the real network.
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    from network.internet import Internet

    return Internet(tmp_path_factory.mktemp("internet")).start()


@pytest.fixture
def internet(servers):
    servers.reset()
    yield servers
    servers.go_on.set()


@pytest.fixture
def policy(internet):
    """`policy("allowed.test", host_ports=[80])` is the workspace profile with those openings, and the tests' CA."""

    def policy(*allow_hosts, **fields):
        base = governor.SANDBOX_WORKSPACE.replace(**{"allow_hosts": allow_hosts, "wall_seconds": 120} | fields)
        return base.with_binds(ro=[internet.ca_file])

    return policy


@pytest.fixture
def trust(internet):
    """The variables that make clients trust the tests' CA. None of them is about a proxy."""
    names = ("SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS")
    return dict.fromkeys(names, str(internet.ca_file))


@pytest.fixture
def run(policy, trust):
    """A one-off run of a shell command."""

    def run(command, *allow_hosts, **fields):
        return governor.run_sandboxed(["bash", "-c", command], policy(*allow_hosts, **fields), extra_env=trust)

    return run


@pytest.fixture
def sandbox(policy, trust):
    with contextlib.ExitStack() as stack:

        def sandbox(*allow_hosts, **fields):
            return stack.enter_context(governor.Sandbox(policy(*allow_hosts, **fields), extra_env=trust))

        yield sandbox


@pytest.fixture(scope="session")
def files(servers):
    from network.tools import publish

    return publish(servers.folder)
