"""A real distribution, with packages from a repository that the tests serve in their own network namespace."""

import contextlib
import functools
import http.server
import select
import socket
import socketserver
import threading

import pytest
from support.command import pull
from support.images import DEBIAN, on_image
from support.sandboxes import said

from governor import SANDBOX_WORKSPACE, Network, Sandbox, SandboxPolicyError, build_image

HOST = "203.0.113.7"
INSTALL = "apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends"


@pytest.fixture
def repository():
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=DEBIAN.with_name("apt"))
    with http.server.ThreadingHTTPServer((HOST, 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"{HOST}:{server.server_port}"
        server.shutdown()


def sources(repository):
    return f"echo 'deb [trusted=yes] http://{repository} ./' >/etc/apt/sources.list"


@pytest.fixture
def debian(repository):
    with Sandbox(on_image(DEBIAN, allow_hosts=[repository])) as box:
        said(box, sources(repository))
        yield box


@pytest.mark.many_ids
def test_nginx_and_postgresql_install_and_serve_as_their_own_users(debian):
    said(debian, f"{INSTALL} nginx-light postgresql")
    said(debian, "cd /etc/postgresql/*/main; echo \"listen_addresses = '*'\" >>postgresql.conf")
    said(debian, "cd /etc/postgresql/*/main; sed -i '1i host all all all trust' pg_hba.conf")
    said(debian, "service nginx start && service postgresql start")
    assert "Welcome to nginx" in said(debian, r"exec 3<>/dev/tcp/127.0.0.1/80; printf 'GET /\r\n' >&3; cat <&3")
    assert said(debian, "psql -Atc 'select current_user'", user="postgres") == "postgres"
    assert {"www-data", "postgres"} <= set(said(debian, "stat -c %U /proc/[0-9]*/status; true").split())

    psql = "env -i /usr/bin/psql -U postgres -Atc 'select 7'"
    with debian.fork() as client, Network() as network, passing_on(debian.publish(5432)) as port:
        assert not client.run(f"{psql} -h {HOST} -p {port}").ok
        client.update(allow_hosts=[f"{HOST}:{port}"])
        assert said(client, f"{psql} -h {HOST} -p {port}") == "7"
        network.connect(debian, aliases=["db"])
        network.connect(client)
        assert said(client, f"{psql} -h db") == "7"


@contextlib.contextmanager
def passing_on(port):
    """A port of the made-up internet that leads to this one of the loopback."""

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", port)) as far:
                other = {far: self.request, self.request: far}
                while data := (source := select.select(list(other), [], [])[0][0]).recv(65536):
                    other[source].sendall(data)

    with socketserver.ThreadingTCPServer((HOST, 0), Relay) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_address[1]
        server.shutdown()


@pytest.mark.many_ids
def test_an_images_user_gets_out_under_sudo_and_su_and_its_hosts_file_comes_first(debian, repository):
    said(debian, f"{INSTALL} sudo curl iputils-ping nginx-light && useradd -m dev")
    said(debian, "echo 'dev ALL=NOPASSWD: ALL' >>/etc/sudoers; echo 127.0.0.1 shop.test >>/etc/hosts")
    said(debian, "rm -r /var/lib/apt/lists; service nginx start")
    said(debian, "sudo apt-get update --error-on=any", user="dev")
    assert "Package:" in said(debian, f"su - dev -c 'curl -fsS http://{repository}/Packages'")
    assert "Welcome to nginx" in said(debian, "sudo curl -fsS http://shop.test", user="dev")
    assert "1 received" in said(debian, "ping -c1 127.0.0.1", user="dev")
    assert [denial.host for denial in debian.run("sudo curl http://other.test", user="dev").denied] == ["other.test"]


@pytest.mark.one_id
def test_they_install_for_a_caller_with_no_subordinate_ids(debian):
    said(debian, f"{INSTALL} nginx-light postgresql")
    assert said(debian, "dpkg-query -Wf '${db:Status-Status} ' nginx-light postgresql") == "installed installed"


@pytest.mark.many_ids
def test_an_administrators_work_lasts_through_a_wiped_root(debian, repository):
    said(debian, f"{INSTALL} locales sudo python3-pip")
    said(debian, "echo 'de_DE.UTF-8 UTF-8' >/etc/locale.gen && locale-gen && useradd -m dev")
    said(debian, "echo 'dev ALL=NOPASSWD: ALL' >>/etc/sudoers")
    said(debian, f"pip install -q --break-system-packages --no-index -f http://{repository}/ --trusted-host {HOST} six")
    check = "LC_ALL=de_DE.UTF-8 date -d 2020-03-01 +%B; su dev -c 'whoami; sudo whoami'; python3 -c 'import six'"
    assert said(debian, check) == "März dev root"
    snapshot = debian.snapshot()
    debian.run("rm -rf --no-preserve-root /")
    with pytest.raises(FileNotFoundError):
        debian.run(check)
    debian.restore(snapshot)
    assert said(debian, check) == "März dev root"


def test_a_dockerfile_installs_packages(repository, work):
    pull(DEBIAN, "debian:12")
    (work / "Dockerfile").write_text(f"FROM debian:12\nRUN {sources(repository)} && {INSTALL} sudo && useradd -m dev\n")
    with Sandbox(on_image(build_image(work))) as box:
        assert said(box, "stat -c %a /usr/bin/sudo; id -u dev") == "4755 1000"


def test_a_builds_steps_reach_only_what_the_policy_allows_and_get_no_credential(make_image, work, monkeypatch):
    def build(step, **fields):
        (work / "Dockerfile").write_text(f"FROM ground\nRUN {step}\n")
        return build_image(work, policy=SANDBOX_WORKSPACE.replace(**fields))

    pull(make_image(), "ground")
    monkeypatch.setenv("https_proxy", "http://me:password@127.0.0.1:1")
    with http.server.ThreadingHTTPServer(("", 0), http.server.SimpleHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        port = server.server_port
        monkeypatch.setenv("no_proxy", "*")
        for host, fields in ((HOST, {"allow_hosts": ["other.test"]}), ("10.1.2.3", {})):
            with pytest.raises(SandboxPolicyError, match=f"refused '{host}:{port}'"):
                build(f"wget -O /page http://{host}:{port}/", **fields)
        with pytest.raises(SandboxPolicyError, match="Connection refused"):
            build(f"wget -O /page http://127.0.0.1:{port}/")
        fetch = " && ".join(f"wget -O /page http://{host}:{port}/" for host in (HOST, "10.1.2.3", "127.0.0.1"))
        build(f"{fetch} && ! env | grep -i proxy", allow_hosts=["*:*", "10.1.2.3:*"], host_ports=[port])
        server.shutdown()
