import contextlib
import http.server
import os
import threading

import docker
import pytest
from docker.types import IPAMConfig, IPAMPool
from support.engines import IMAGE, client_of, serving
from support.waiting import until

# It listens only at the address that its own name has.
SERVER = 'echo served >/srv/index.html; exec httpd -f -h /srv -p "$(hostname -i):8000"'


def fetch(container, place):
    return container.exec_run(["timeout", "30", "wget", "-qO-", f"http://{place}/"]).output


@pytest.fixture
def new_network(client):
    """Ask for it before `started`, so that the containers are removed first."""
    made = []

    def new_network(**options):
        made.append(client.networks.create(f"test-{os.urandom(4).hex()}", **options))
        return made[-1]

    yield new_network
    for network in made:
        network.remove()


@pytest.fixture
def host_port():
    """A server at every address of the tests' own network namespace."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"outside")

    with http.server.ThreadingHTTPServer(("", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server.server_port
        server.shutdown()


def test_containers_find_each_other_by_name_and_alias_only_while_they_share_a_network(new_network, create, started):
    network = new_network(ipam=IPAMConfig(pool_configs=[IPAMPool("172.29.7.0/24")]), internal=True)
    server = create(SERVER)
    server.client.networks.get("bridge").disconnect(server)
    network.connect(server, aliases=["web"], ipv4_address="172.29.7.9")
    server.start()
    visitor = started(network=network.name)
    until(lambda: fetch(visitor, "web:8000") == b"served\n")
    assert fetch(visitor, f"{server.name}:8000") == fetch(visitor, "172.29.7.9:8000") == b"served\n"
    linked = server.client.api.create_endpoint_config(links={server.name: "linked"})
    assert fetch(started(network=network.name, networking_config={network.name: linked}), "linked:8000") == b"served\n"
    network.reload()
    assert network.attrs["Containers"][server.id]["IPv4Address"] == "172.29.7.9/24"
    with pytest.raises(docker.errors.APIError, match="active endpoints"):
        network.remove()

    network.disconnect(visitor)
    assert b"bad address" in fetch(visitor, "web:8000")
    network.connect(visitor)
    server.restart(timeout=0)
    until(lambda: fetch(visitor, "web:8000") == b"served\n")


def test_a_container_can_have_the_network_of_another_that_has_changed_it(new_network, started):
    holder = started(network=new_network().name, cap_add=["NET_ADMIN"], extra_hosts={"made.up": "10.9.8.7"})
    assert holder.exec_run("busybox ip address add 10.9.8.7/32 dev lo").exit_code == 0
    guest = started("echo served >/srv/index.html; httpd -f -h /srv -p 8000", network_mode=f"container:{holder.name}")
    until(lambda: fetch(holder, "made.up:8000") == b"served\n")
    assert fetch(guest, "made.up:8000") == fetch(guest, f"{holder.name}:8000") == b"served\n"


def test_the_network_none_has_only_a_loopback(started):
    cards = started(network_mode="none").exec_run("busybox ip -o -4 address").output.splitlines()
    assert [card.split()[1] for card in cards] == [b"lo"]


def test_networks_are_listed_by_label_and_pruned(client):
    name = f"test-{os.urandom(4).hex()}"
    network = client.networks.create(name, labels={"of": name})
    with pytest.raises(docker.errors.APIError, match="already exists"):
        client.networks.create(name)
    assert client.networks.list(filters={"label": f"of={name}"}) == [network]
    assert client.networks.prune({"label": f"of={name}"})["NetworksDeleted"] == [name]


@pytest.mark.governor_only
def test_only_a_network_that_is_not_internal_is_a_way_out(new_network, started, host_port):
    outside = f"203.0.113.7:{host_port}"
    outer = new_network()
    container = started(network=new_network(internal=True).name)
    assert fetch(container, outside) != b"outside"
    outer.connect(container)
    assert fetch(container, outside) == b"outside"
    outer.disconnect(container)
    assert fetch(container, outside) != b"outside"
    assert fetch(started(), f"host.docker.internal:{host_port}") != b"outside"
    assert fetch(started(network_mode="host"), f"127.0.0.1:{host_port}") == b"outside"


@pytest.mark.governor_only
def test_a_closed_engine_opens_only_its_host_ports_and_its_networks_last(client, host_port, tmp_path_factory):
    flags = ("--no-network", "--host-port", str(host_port))
    socket_path = f"{tmp_path_factory.mktemp('e')}/s"
    with serving(*flags, socket_path=socket_path) as engine, contextlib.closing(client_of(engine.docker_host)) as own:
        with pytest.raises(docker.errors.APIError, match="`host` is refused"):
            own.containers.create(IMAGE, network_mode="host")
        own.networks.create("kept")
        own.containers.create(IMAGE, ["sleep", "600"], name="lasting", network="kept")
    with serving(*flags, socket_path=socket_path) as engine, contextlib.closing(client_of(engine.docker_host)) as own:
        container = own.containers.get("lasting")
        container.start()
        assert fetch(container, f"host.docker.internal:{host_port}") == b"outside"
        assert fetch(container, f"127.0.0.1:{host_port}") != b"outside"
        assert fetch(container, f"203.0.113.7:{host_port}") != b"outside"
        container.remove(force=True)
