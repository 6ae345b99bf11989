"""These tests start an engine of Governor's, unless TEST_DOCKER_HOST names another, such as Docker's own."""

import contextlib
import os
import subprocess

import docker
import pytest
from support.engines import IMAGE, client_environment, client_of, load_busybox, serving


@pytest.fixture(scope="session")
def docker_host():
    if os.environ.get("TEST_DOCKER_HOST"):
        yield os.environ["TEST_DOCKER_HOST"]
        return
    assert os.environ.get("TEST_NETWORK_NAMESPACE"), "Containers have a way out, so run these with tests/docker/run."
    with serving() as engine:
        yield engine.docker_host


@pytest.fixture(scope="session")
def client(docker_host):
    """docker-py's client. The engine has the image `IMAGE`."""
    with contextlib.closing(client_of(docker_host)) as client:
        load_busybox(client)
        yield client


@pytest.fixture
def create(client):
    """`client.containers.create`, by default of `IMAGE`. The containers are removed when the test ends."""
    made = []

    def create(command=("sleep", "600"), image=IMAGE, **options):
        argv = ["sh", "-c", command] if isinstance(command, str) else command and list(command)
        made.append(client.containers.create(image, argv, **options))
        return made[-1]

    yield create
    for container in reversed(made):
        with contextlib.suppress(docker.errors.NotFound):
            container.remove(force=True, v=True)


@pytest.fixture
def started(create):
    """The same, and started. A command that is a string goes to `sh -c`."""

    def started(*arguments, **options):
        container = create(*arguments, **options)
        container.start()
        container.reload()
        return container

    return started


@pytest.fixture
def cli(client, docker_host, tmp_path):
    """Run `docker WORDS...`, and give its CompletedProcess, with text. It must succeed unless `check=False`."""
    environment = client_environment(docker_host, tmp_path / "docker-config")

    def cli(*words, check=True, input="", **options):
        argv = ["docker", *map(str, words)]
        done = subprocess.run(argv, env=environment, input=input, capture_output=True, text=True, **options)
        assert not check or done.returncode == 0, done.stderr
        return done

    return cli
