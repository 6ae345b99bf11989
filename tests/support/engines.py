"""Docker's clients and Governor's engine, for tests. Nothing here imports Governor's insides."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import docker

from support.host import CHECKOUT
from support.images import busybox_root, link

IMAGE = "governor-tests/busybox:1"
CLIENTS = CHECKOUT / "build/docker/bin"
GOVERNOR_DOCKER = [sys.executable, "-m", "governor", "docker"]
_MORE_APPLETS = "hostname md5sum nc ps seq stty tail timeout tty yes"


@contextlib.contextmanager
def serving(*flags, socket_path=None, **options):
    """Run `governor docker --listen`, and give its process, which has `docker_host` too."""
    with tempfile.TemporaryDirectory(prefix="engine-") as folder:
        socket_path = socket_path or f"{folder}/docker.sock"
        argv = [*GOVERNOR_DOCKER, "--listen", socket_path, *flags]
        with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True, **options) as engine:
            try:
                first_line = engine.stderr.readline()
                assert "serving" in first_line, first_line + engine.stderr.read()
                engine.docker_host = f"unix://{socket_path}"
                yield engine
            finally:
                engine.terminate()
                said = engine.communicate()[1]
            assert "Traceback" not in said, said


def client_of(docker_host):
    return docker.DockerClient(base_url=docker_host, version="auto", timeout=240)


def load_busybox(client, name=IMAGE):
    """Store `support.images.busybox_root`, with some more of its programs, unless it is there already."""
    if client.images.list(name):
        return
    root = busybox_root(*(link(f"bin/{applet}", "busybox") for applet in _MORE_APPLETS.split()))
    repository, tag = name.split(":")
    client.api.import_image_from_data(root, repository=repository, tag=tag, changes=["ENV PATH=/bin", 'CMD ["sh"]'])


def client_environment(docker_host, config_folder):
    """The variables for `docker` and `docker compose`, which then read none of the user's own settings."""
    plugin = Path(config_folder, "cli-plugins/docker-compose")
    if (CLIENTS / "docker-compose").exists() and not plugin.exists():
        plugin.parent.mkdir(parents=True)
        plugin.symlink_to(CLIENTS / "docker-compose")
    return os.environ | {
        "PATH": f"{CLIENTS}:{os.environ['PATH']}",
        "DOCKER_HOST": docker_host,
        "DOCKER_CONFIG": str(config_folder),
        "DOCKER_BUILDKIT": "0",
        "COMPOSE_BAKE": "false",
    }
