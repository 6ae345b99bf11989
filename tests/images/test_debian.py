"""A real distribution, with packages from a repository that the tests serve in their own network namespace."""

import functools
import http.server
import threading

import pytest
from support.command import pull
from support.images import DEBIAN, on_image
from support.sandboxes import said

from governor import Sandbox, build_image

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
    said(debian, "service nginx start && service postgresql start")
    assert "Welcome to nginx" in said(debian, r"exec 3<>/dev/tcp/127.0.0.1/80; printf 'GET /\r\n' >&3; cat <&3")
    assert said(debian, "psql -Atc 'select current_user'", user="postgres") == "postgres"
    assert {"www-data", "postgres"} <= set(said(debian, "stat -c %U /proc/[0-9]*/status; true").split())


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
