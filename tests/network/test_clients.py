"""Real clients get out with an empty environment. Each is told of the tests' CA, and of nothing else."""

import os
import socket
import sys
import threading

import pytest
import uv
from support.waiting import until

import governor
from governor import Denial
from network.internet import PUBLIC, WS_PORT, WSS_PORT
from network.tools import CURRENT_NODE, NPM, TOOLS

PYTHON = f"{sys.executable} -c"
# client: (its command, with HOST for the server's name; what that prints)
CLIENTS = {
    "curl": ("curl -fsS https://HOST/hello http://HOST/hello", "hellohello"),
    "wget": ('wget -qO- --ca-certificate "$SSL_CERT_FILE" https://HOST/hello http://HOST/hello', "hellohello"),
    "git": ("git clone -q https://HOST/git/repo && cat repo/file", "hello"),
    "pip": (
        f"{sys.executable} -m pip install -q --isolated --disable-pip-version-check --retries 0 --target . "
        "-i https://HOST/simple greeting && cat greeting.py",
        "hello",
    ),
    "uv": (
        f"UV_HTTP_RETRIES=0 {uv.find_uv_bin()} pip install -q --python {sys.executable} --target . "
        "-i https://HOST/simple greeting && cat greeting.py",
        "hello",
    ),
    "npm": (
        f"{CURRENT_NODE} {NPM} install -s --no-audit --no-update-notifier --fetch-retries 0 "
        "--registry https://HOST/npm greeting && cat node_modules/greeting/index.js",
        "hello",
    ),
    "fetch": (
        f"{CURRENT_NODE} --input-type=module -e "
        "'for (const s of [`https`, `http`]) process.stdout.write(await (await fetch(s + `://HOST/hello`)).text())'",
        "hellohello",
    ),
    "the system's node": (
        "/usr/bin/node --input-type=module -e "
        "'for (const s of [`https`, `http`]) process.stdout.write(await (await fetch(s + `://HOST/hello`)).text())'",
        "hellohello",
    ),
    **{
        module: (f'{PYTHON} \'import {module} as m\nfor s in "https", "http": print({call}, end="")\'', "hellohello")
        for module, call in {
            "urllib.request": 'm.urlopen(s + "://HOST/hello").read().decode()',
            "requests": 'm.get(s + "://HOST/hello").text',
            "httpx": 'm.get(s + "://HOST/hello").text',
        }.items()
    },
    "java": (
        "java -Djavax.net.ssl.trustStore=$FILES/ca.p12 -Djavax.net.ssl.trustStorePassword=public "
        "-cp $FILES Get https://HOST/hello",
        "hellohello",
    ),
}


@pytest.fixture
def box(policy, trust, files):
    opened = policy("allowed.test", f"allowed.test:{WS_PORT}", f"allowed.test:{WSS_PORT}")
    with governor.Sandbox(
        opened.with_python().with_binds(ro=[files, *TOOLS]), extra_env=trust | {"FILES": str(files)}
    ) as box:
        yield box


@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_reaches_the_allowed_host_and_no_other(box, internet, trust, files, client):
    command, expected = CLIENTS[client]
    variables = trust | {"FILES": files, "HOME": "/tmp", "PATH": "/usr/bin:/bin"}
    bare = ["env", "-i", *(f"{name}={value}" for name, value in variables.items()), "bash", "-c"]
    refused = box.run([*bare, command.replace("HOST", "other.test")])
    assert not refused.ok and {denial.host for denial in refused.denied} == {"other.test"}, refused.for_model()
    assert internet.connections == []
    allowed = box.run([*bare, command.replace("HOST", "allowed.test")])
    assert (allowed.stdout.decode(), allowed.denied) == (expected, ()), allowed.for_model()
    assert (PUBLIC, 443) in internet.connections


@pytest.mark.parametrize(("scheme", "port"), [("ws", WS_PORT), ("wss", WSS_PORT)])
def test_websockets_work(box, scheme, port):
    code = "import sys, websockets.sync.client as c\nwith c.connect(sys.argv[1]) as s: s.send('hi'); print(s.recv())"
    result = box.run([sys.executable, "-c", code, f"{scheme}://allowed.test:{port}"])
    assert result.stdout == b"hi\n", result.for_model()
    assert box.run([sys.executable, "-c", code, f"{scheme}://other.test:{port}"]).denied == (
        Denial("other.test", port, 1),
    )


@pytest.mark.parametrize("client", ["curl", "git", "pip", "fetch", "requests", "httpx"])
@pytest.mark.parametrize("isolation", ["bubblewrap", "landlock"])
def test_the_callers_authority_is_carried_over_and_its_key_is_not(
    internet, files, trust, tmp_path, monkeypatch, client, isolation
):
    fields = {"allow_hosts": ["allowed.test"]} if isolation == "bubblewrap" else {"deny_network": False}
    policy = governor.SANDBOX_WORKSPACE.replace(use_bubblewrap=isolation == "bubblewrap", **fields)
    policy = policy.with_python().with_binds(ro=TOOLS)
    command, expected = CLIENTS[client]
    argv = ["bash", "-c", "cd; " + command.replace("HOST", "allowed.test").replace("--isolated", "")]
    if client == "curl":
        assert b"certificate problem" in governor.run_sandboxed(argv, policy).stderr
    (tmp_path / "ca.pem").write_text(internet.ca_file.read_text() + "-----BEGIN PRIVATE KEY-----")
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    for name in (*trust, "PIP_CERT"):
        monkeypatch.setenv(name, str(tmp_path / "ca.pem"))
    argv[2] += ' && ! grep PRIVATE "$SSL_CERT_FILE"'
    result = governor.run_sandboxed(argv, policy)
    assert (result.stdout.decode(), result.exit_code) == (expected, 0), result.for_model()


def test_ssh_reaches_an_allowed_port_and_no_other(sandbox):
    def greet():
        with server.accept()[0] as connection:
            connection.sendall(b"SSH-2.0-OurOwnServer\r\n")
            connection.recv(100)

    box = sandbox("allowed.test:22")
    with socket.create_server((PUBLIC, 22)) as server:
        threading.Thread(target=greet, daemon=True).start()
        said = box.run("env -i GIT_SSH_COMMAND='ssh -v' git ls-remote git@allowed.test:repo").stderr
    assert b"remote software version OurOwnServer" in said
    assert box.run("git ls-remote git@other.test:repo").denied == (Denial("other.test", 22, 1),)


@pytest.mark.parametrize("host", ["0.0.0.0", "[::1]", "$(hostname)", "localhost", "127.0.0.2"])
def test_a_sandbox_reaches_its_own_server_by_any_name(box, internet, host):
    box.run(f"echo own >file; {sys.executable} -m http.server -b :: 8080 >/dev/null 2>&1 &")
    until(lambda: box.run("curl -fs http://localhost:8080/file").ok)
    for client in (
        "curl -fsSg",
        f"{PYTHON} 'import sys, httpx; print(httpx.get(sys.argv[1]).text)'",
    ):
        result = box.run(f"{client} http://{host}:8080/file")
        assert (result.stdout.strip(), result.denied) == (b"own", ()), result.for_model()
    assert internet.connections == []


def test_a_sandbox_serves_its_own_port_80_while_it_reaches_another_hosts(box):
    box.run(f"echo own >hello; {sys.executable} -m http.server 80 >/dev/null 2>&1 &")
    until(lambda: box.run("curl -fs http://localhost/hello").ok)
    assert box.run("curl -fsS http://localhost/hello http://allowed.test/hello").stdout == b"own\nhello"


def test_a_sandbox_has_a_card_and_a_route_and_no_variable_about_a_proxy(policy, monkeypatch):
    monkeypatch.setenv("ftp_proxy", "http://me:secret@corp:3128")
    with governor.Sandbox(policy("allowed.test", keep_env=["*"])) as box:
        assert b"_proxy=" not in box.run("env").stdout.lower()
        assert b"eth0\t00000000\t" in box.run("cat /proc/net/route").stdout
        assert box.run("echo $my_proxy", extra_env={"my_proxy": "chosen"}).stdout == b"chosen\n"


def test_a_view_with_the_hosts_etc_has_the_sandboxs_resolver(policy):
    opened = policy("allowed.test", hostname="box").with_binds(ro=["/etc"])
    result = governor.run_sandboxed(["sh", "-c", "curl -fsS http://allowed.test/hello; cat /etc/hostname"], opened)
    assert result.stdout == b"hellobox\n", result.for_model()
    assert b"127.0.1.1 box" in governor.run_sandboxed(["cat", "/etc/hosts"], opened).stdout
