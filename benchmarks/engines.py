"""`governor docker` through Docker's own clients: natively by itself, and in a guest beside Docker and Podman."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

from harness import MIB, Row, alternate, host, ratio_row
from layers import timed
from on_image import each
from support.images import busybox_root
from support.waiting import until

from governor._store.disk import remove_folder

IMAGE = "bench:1"
IDLE = ["sleep", "3600"]
CROWD = 300
BURSTS = 48
CEILING_MIB = 128


def measure():
    with contextlib.ExitStack() as stack:
        top = tempfile.mkdtemp(dir="/var/tmp")
        stack.callback(remove_folder, top)
        if not host.IN_GUEST:
            _alone(stack.enter_context(_governor(top)))
        elif os.path.exists("/usr/sbin/dockerd"):
            _beside_peers(stack, top)


@contextlib.contextmanager
def _serving(argv, path, **variables):
    with subprocess.Popen(argv, env=os.environ | variables, stderr=subprocess.DEVNULL) as server:
        try:
            until(lambda: os.path.exists(path), 300)
            yield _client(path)
        finally:
            server.terminate()


def _governor(top, *flags, **variables):
    path = f"{tempfile.mkdtemp(dir=top)}/socket"
    argv = [sys.executable, "-m", "governor", "docker", "--listen", path, *flags]
    return _serving(argv, path, GOVERNOR_STORE_DIR=f"{top}/store", **variables)


def _client(path):
    import docker

    client = docker.DockerClient(f"unix://{path}", timeout=1800, max_pool_size=BURSTS)
    client.api.import_image_from_data(busybox_root(), *IMAGE.split(":"))
    client.socket_path = path
    return client


def _command(container):
    assert container.exec_run(["true"]).exit_code == 0


def _life(client):
    container = client.containers.run(IMAGE, IDLE, detach=True)
    _command(container)
    container.remove(force=True)


def _up_and_down(client, top):
    env = os.environ | {"DOCKER_HOST": f"unix://{client.socket_path}"}
    for words in (["up", "--wait"], ["down", "--timeout", "0"]):
        argv = ["docker", "compose", "-p", "bench", "-f", f"{top}/compose.json", *words]
        subprocess.run(argv, env=env, check=True, capture_output=True)


def _beside_peers(stack, top):
    podman_socket = f"{top}/podman"
    podman = ["podman", "system", "service", "--time=0", f"unix://{podman_socket}"]
    clients = {"Governor": stack.enter_context(_governor(top)), "Docker": _client("/run/docker.sock")}
    podmans = stack.enter_context(_serving(podman, podman_socket, PATH="/usr/sbin:/usr/bin"))

    live = {name: client.containers.run(IMAGE, IDLE, detach=True) for name, client in clients.items()}
    live["Podman"] = podmans.containers.run(IMAGE, IDLE, detach=True, network_mode="none")
    commands = {name: each(lambda container=container: _command(container)) for name, container in live.items()}
    _compare("a command through docker-py", commands, {"Docker": 5, "Podman": 3})
    for container in live.values():
        container.remove(force=True)

    lives = {name: each(lambda client=client: _life(client)) for name, client in clients.items()}
    _compare("start, command and removal", lives, {"Docker": 4})

    with open(f"{top}/compose.json", "w") as file:
        json.dump({"services": {name: {"image": IMAGE, "command": IDLE} for name in "abc"}}, file)
    projects = {name: each(lambda client=client: _up_and_down(client, top)) for name, client in clients.items()}
    _compare("compose up and down, 3 services", projects, {"Docker": 2})
    _bursts(clients["Docker"], top)


def _compare(figure, contenders, targets):
    times = alternate(contenders, 3, 1)
    for peer, target in targets.items():
        ratio_row(f"{figure}: {peer} / Governor", times[peer], times["Governor"], at_least=target).report()


def _bursts(dockers, top):
    """Each engine's containers share memory for four of their ceilings: in a pool, and in a slice with no swap."""
    shared = f"{4 * CEILING_MIB}M"
    with open(f"{top}/config.toml", "w") as file:
        file.write(f'[pools.bursts]\nmemory_bytes = "{shared}"\n')
    with _governor(top, "--pool", "bursts", GOVERNOR_CONFIG=file.name) as client:
        Row(f"of {BURSTS} bursty containers, failed under Governor", _failed_bursts(client), "", at_most=0).report()
    limits = [f"MemoryMax={shared}", "MemorySwapMax=0"]
    subprocess.run(["systemctl", "set-property", "--runtime", "bursts.slice", *limits], check=True)
    failed = _failed_bursts(dockers, cgroup_parent="bursts.slice")
    Row(f"of {BURSTS} bursty containers, failed under Docker", failed, "").report()


def _failed_bursts(client, **options):
    from docker.errors import APIError

    def has_failed(container):
        try:
            container.start()
        except APIError:
            return True
        return container.wait()["StatusCode"] != 0

    burst = ["misbehave", "hog", str(CEILING_MIB * 3 // 4), "sleep", "3"]
    options |= {"mem_limit": CEILING_MIB * MIB, "network_mode": "none"}
    containers = [client.containers.create(IMAGE, burst, **options) for _ in range(BURSTS)]
    with ThreadPoolExecutor(BURSTS) as threads:
        failed = sum(threads.map(has_failed, containers))
    for container in containers:
        container.remove(force=True)
    return failed


def _alone(client):
    container = client.containers.run(IMAGE, IDLE, detach=True)
    _throughput(client, container)
    command = each(lambda: _command(container))
    with_one = [command(20) for _ in range(9)]
    others = [client.containers.run(IMAGE, IDLE, detach=True) for _ in range(CROWD - 1)]
    crowded = [command(20) for _ in range(9)]
    ratio_row(f"a command with {CROWD} containers live / with one", crowded, with_one, at_most=1.5).report()
    for other in others:
        other.remove(force=True)


def _throughput(client, container):
    flood = ["dd", "if=/dev/zero", "bs=1M", "count=1024", "status=none"]

    def drain(stream):
        received = 0
        while piece := stream.read(MIB):
            received += len(piece)
        assert received >= 1024 * MIB

    def through_exec():
        with client.api.exec_start(client.api.exec_create(container.id, flood), socket=True) as stream:
            drain(stream)

    def through_pipe():
        with subprocess.Popen(flood, stdout=subprocess.PIPE, bufsize=0) as writer:
            drain(writer.stdout)

    rounds = [(timed(through_pipe), timed(through_exec)) for _ in range(5)]
    ratio_row("speed of 1 GiB through exec / a plain pipe", *zip(*rounds, strict=True), at_least=0.3).report()
