"""The agent can use a key at its hosts, and can find it nowhere."""

import asyncio
import base64
import contextlib
import hashlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

import psutil
import pytest
from support import callers
from support.images import busybox_root, entry, link, tar_of, write_layout
from support.insides import remove_folder
from support.waiting import until

import governor
from governor import AsyncSandbox, Sandbox, SandboxPolicyError
from network.inside import proxy_process
from network.internet import BLOCK, UPSTREAM_PORT, WSS_PORT
from network.tools import CURRENT_NODE, TOOLS

VALUE = "sk-" + os.urandom(20).hex() + "/x"
HOSTS = ["allowed.test", f"allowed.test:{WSS_PORT}", "wrong.name.test"]
POLICY = governor.SANDBOX_WORKSPACE.replace(secrets={"KEY": HOSTS}, allow_hosts=["other.test"], wall_seconds=120)
CURL = 'curl -sS -H "Authorization: Bearer $KEY"'
LENT = "/host/lib/*/ld-linux*.so.? --library-path /host/lib/*-linux-gnu /host/bin/"
PYTHON = f"{sys.executable} -c"
CLIENTS = {
    "curl": f"{CURL} -f https://allowed.test/hello",
    "wget": 'wget -qO- --header "X-Api-Key: $KEY" https://allowed.test/hello',
    "git": "git clone -q https://me:$KEY@allowed.test/git/repo && cat repo/file",
    "pip": f"{sys.executable} -m pip install -q --disable-pip-version-check --retries 0 --target . "
    "-i https://me:$KEY@allowed.test/simple greeting && cat greeting.py",
    "node": f"{CURRENT_NODE} --input-type=module -e 'const headers = {{[`x-api-key`]: process.env.KEY}};"
    "process.stdout.write(await (await fetch(`https://allowed.test/hello`, {headers})).text())'",
    "java": "java -cp $FILES Get https://allowed.test/hello | head -c 5",
    **{
        module: f"{PYTHON} 'import os, {module} as m; "
        'print(m.get("https://allowed.test/hello", auth=("me", os.environ["KEY"])).text, end="")\''
        for module in ("httpx", "requests")
    },
}


@pytest.fixture(autouse=True)
def key(internet, trust, monkeypatch):
    for name in trust:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("KEY", VALUE)
    monkeypatch.setenv("SSL_CERT_FILE", str(internet.ca_file))


@pytest.fixture
def box(files):
    with Sandbox(POLICY.with_python().with_binds(ro=[files, *TOOLS]), extra_env={"FILES": str(files)}) as box:
        yield box


def stand_in(box):
    return box.run("printf %s $KEY").stdout.decode()


def was_sent(internet):
    return VALUE in json.dumps(internet.seen)


@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_gets_in_with_no_setting_of_its_own(box, internet, client):
    internet.key = VALUE
    assert box.run(f"KEY=another; {CLIENTS[client]}").stdout != b"hello"
    result = box.run(CLIENTS[client])
    assert result.stdout == b"hello", result.for_model()
    assert result.enforced["secrets"] == "proxy"


def test_a_run_a_batch_and_the_command_have_it_too(internet, tmp_path):
    internet.key, argv = VALUE, ["bash", "-c", CLIENTS["curl"]]
    assert governor.run_sandboxed(argv, POLICY).stdout == b"hello"
    assert callers.words([*callers.GOVERNOR, "run", "--secret", "KEY@allowed.test", "--", *argv]) == ["hello"]
    job = {"id": 1, "argv": argv, "policy": {"secrets": {"KEY": ["allowed.test"]}}}
    (jobs := tmp_path / "jobs.jsonl").write_text(json.dumps(job))
    batch = [*callers.GOVERNOR, "batch", jobs, "--out", results := tmp_path / "results.jsonl"]
    unset = callers.call(["env", "-u", "KEY", *batch])
    assert unset.returncode and "KEY is not set" in unset.stderr
    callers.words(batch)
    assert json.loads(results.read_text())["stdout"] == "hello"


@pytest.fixture
def on_image(tmp_path, monkeypatch):
    """The policy, on busybox and these layers. That has no client with TLS, so it is lent the host's."""

    def on_image(*layers, **settings):
        image = write_layout(tmp_path / "image", [busybox_root(), *layers], compression="", **settings)
        lent = POLICY.replace(image=image, bind_ro=["/usr/lib", "/usr/bin"])
        return lent.replace(bind_at={"/usr/lib": "/host/lib", "/usr/bin": "/host/bin"})

    monkeypatch.setenv("GOVERNOR_STORE_DIR", str(tmp_path / "store"))
    yield on_image
    remove_folder(str(tmp_path / "store"))


def test_it_works_in_an_image(internet, on_image):
    internet.key = VALUE
    with Sandbox(on_image()) as box:
        result = box.run(LENT + CLIENTS["curl"], user="app")
        assert result.stdout == b"hello", result.for_model()
        assert VALUE.encode() not in box.run("env; cat /proc/*/environ /proc/1/mem /dev/governor/*").stdout


@pytest.mark.parametrize("how", ["system's file", "link", "image's variable", "caller's variable", "removed"])
def test_an_image_keeps_the_trust_in_an_authority_of_its_own(internet, on_image, monkeypatch, how):
    monkeypatch.delenv("SSL_CERT_FILE")
    authority, bundle = internet.ca_file.read_bytes(), "etc/ssl/certs/ca-certificates.crt"
    layers = {
        "system's file": [tar_of(entry(bundle, authority))],
        "link": [tar_of(link(bundle, "../../../own/ca.pem"), link("own", "/srv/own"))],
        "removed": [tar_of(entry(bundle, authority)), tar_of(entry("etc/ssl/.wh.certs"))],
    }.get(how, [])
    variables = ["CURL_CA_BUNDLE=/srv/own/ca.pem"] if how == "image's variable" else []
    policy = on_image(tar_of(entry("srv/own/ca.pem", authority)), *layers, Env=variables)
    given = {"CURL_CA_BUNDLE": "/srv/own/ca.pem"} if how == "caller's variable" else {}

    def status(policy, host):
        argv = ["sh", "-c", f"{LENT}curl -fsS https://{host}/hello"]
        return governor.run_sandboxed(argv, policy, extra_env=given).exit_code

    is_trusted = how != "removed"
    assert (status(policy.replace(secrets={}), "other.test") == 0) is is_trusted
    assert (status(policy, "other.test") == 0) is is_trusted
    # Only the caller's own authorities decide who may be sent the value.
    assert status(policy, "allowed.test") != 0 and not was_sent(internet)


def test_it_works_behind_the_callers_proxy(internet, monkeypatch):
    internet.key = VALUE
    monkeypatch.setenv("https_proxy", f"http://me:se%3Acret@127.0.0.1:{UPSTREAM_PORT}")
    assert governor.run_sandboxed(["bash", "-c", CLIENTS["curl"]], POLICY).stdout == b"hello"
    assert internet.upstream_requests


SEARCH = """
import glob, os, re, sys
wanted = bytes.fromhex(sys.stdin.read())
def holds(read):
    try: return wanted[:20] in (data := read()) or b"PRIVATE KEY" in data and "governor" in path
    except (OSError, ValueError, OverflowError): return False
paths = glob.glob("/proc/*/environ") + glob.glob("/proc/*/cmdline") + glob.glob("/dev/governor/*")
for top in ("/etc", "/tmp", "/var", "/home", "/dev/shm", "."):
    paths += [os.path.join(folder, name) for folder, _, names in os.walk(top) for name in names]
for path in filter(os.path.isfile, paths):
    if holds(lambda: open(path, "rb").read()): print(path)
for path in set(glob.glob("/proc/[0-9]*")) - {f"/proc/{os.getpid()}"}:
    try: spans, memory = re.findall(r"(?m)^(\\w+)-(\\w+) rw", open(path + "/maps").read()), os.open(path + "/mem", 0)
    except OSError: continue
    for start, end in ((int(a, 16), int(b, 16)) for a, b in spans):
        if holds(lambda: os.pread(memory, end - start, start)): print(path)
"""


def test_the_agent_finds_only_the_stand_in_and_no_record_has_the_value(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("GOVERNOR_STORE_DIR", str(store := tmp_path / "store"))
    monkeypatch.setenv("COPY", f"https://me:{VALUE}@allowed.test")
    (work := tmp_path / "work").mkdir()
    search = ["/usr/bin/python3", "-c", SEARCH]
    with Sandbox(POLICY.replace(keep_env=["*"]).with_binds(cow=[work]), keep_changes=False) as box:
        assert box.run(f"{CURL} -fi https://allowed.test/echo >reply; env >variables; sleep 60 &").ok
        assert box.run("echo $COPY $ONE", extra_env={"ONE": VALUE}).stdout.count(stand_in(box).encode()) == 2
        found = box.run(search, stdin=VALUE.encode().hex())
        assert (found.stdout, found.exit_code) == (b"", 0), found.for_model()
        assert b"variables" in box.run(search, stdin=stand_in(box).encode().hex()).stdout
        snapshot = box.snapshot()
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                assert VALUE not in str((process.cmdline(), process.environ()))
        folders = [store, os.environ["GOVERNOR_STATE_DIR"]]
        kept = [path.read_bytes() for top in folders for path in Path(top).rglob("*") if path.is_file()]
        assert any(stand_in(box).encode() in data for data in kept)
        assert not any(VALUE.encode() in data or b"BEGIN PRIVATE" in data for data in kept)
        assert VALUE not in repr((box, POLICY, found, found.to_dict(), caplog.text))
    snapshot.remove()


def test_a_value_in_a_command_line_becomes_the_stand_in_and_so_does_an_earlier_value(internet, tmp_path, monkeypatch):
    monkeypatch.setenv("GOVERNOR_STATE_DIR", str(tmp_path))
    internet.key, line = VALUE, CLIENTS["curl"].replace("$KEY", VALUE) + f"; echo {VALUE}"
    with Sandbox(POLICY, extra_env={"COPY": VALUE}) as box:
        wanted = f"hello{stand_in(box)}\n".encode()
        assert governor.run_sandboxed(["sh", "-c", line], POLICY).stdout == box.run(line).stdout == wanted
        box.set_secret("KEY", "sk-the-new-value")
        with box.fork() as fork:
            for one in (box, fork):
                said = one.run("echo $COPY $OLD sk-the-new-value", extra_env={"OLD": VALUE}).stdout
                assert said.decode().split() == [stand_in(box)] * 3
    history = "".join(path.read_text() for path in tmp_path.glob("history/*.jsonl"))
    assert "echo sk-stand-in" in history and VALUE not in history and "the-new-value" not in history


@pytest.mark.parametrize(
    ("value", "prefix"),
    [("sk-ant-api03-Ab/c+d=", "sk-ant-api03-"), ("AIzaSyAbcdefgh", "AIza"), ("own-kind-of-key", "")],
)
def test_the_stand_in_keeps_a_well_known_prefix_and_nothing_more(internet, monkeypatch, value, prefix):
    monkeypatch.setenv("KEY", value)
    bare = "stand-in-for-KEY-kept-by-governor"
    with Sandbox(POLICY) as box:
        assert stand_in(box) == prefix + bare
        for internet.key in (value, "sk-proj-a-new-value", "another-new-value"):
            box.set_secret("KEY", internet.key)
            assert box.run(CLIENTS["curl"]).stdout == b"hello"
            assert box.run(f"KEY={bare}; {CLIENTS['curl']}").stdout == b"hello"


def test_a_key_in_the_query_is_sent_and_one_in_other_parameters_is_not(box, internet):
    internet.key = VALUE
    assert box.run('curl -fsS "https://allowed.test/hello?key=another"').exit_code == 22
    echo = box.run('curl -fsS "https://allowed.test/echo?alt=sse&key=$KEY&text=$KEY"').stdout
    assert json.loads(echo)["path"] == f"/echo?alt=sse&key={stand_in(box)}&text={stand_in(box)}"
    assert internet.paths[-1] == f"/echo?alt=sse&key={quote(VALUE, safe='')}&text={stand_in(box)}"
    assert box.run('curl -fsS "https://other.test/hello?key=$KEY"').exit_code == 22


@pytest.mark.parametrize("how", ["plain", "gzip", "chunks"])
def test_a_reply_that_repeats_it_has_the_stand_in(box, internet, how):
    result = box.run(f"{CURL} -i --compressed https://allowed.test/repeat/{how}")
    assert was_sent(internet) and VALUE.encode() not in result.stdout
    assert result.ok and result.stdout.count(stand_in(box).encode()) == 3
    assert result.stdout.endswith(f"<Bearer {stand_in(box)}>".encode())
    login = box.run(f"curl -sS --compressed -u me:$KEY https://allowed.test/repeat/{how}").stdout
    assert login == b"<Basic %s>" % base64.b64encode(f"me:{stand_in(box)}".encode())


def test_a_reply_that_cannot_be_read_is_not_passed_on(box):
    reply = box.run(f"{CURL} -i --compressed https://allowed.test/repeat/br").stdout
    assert b"502 allowed.test:443 compressed its reply" in reply and VALUE.encode() not in reply


def test_a_websocket_gets_it_and_does_not_give_it_back(box):
    code = """import os, sys, websockets.sync.client as c
with c.connect(sys.argv[1], additional_headers={"Authorization": os.environ["KEY"]}) as s:
    for text in ("repeat", "s" * 200, "s" * 70_000):
        s.send(text); print(s.recv())"""
    result = box.run([sys.executable, "-c", code, f"wss://allowed.test:{WSS_PORT}"])
    assert result.stdout.decode().split() == [stand_in(box), "s" * 200, "s" * 70_000], result.for_model()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("-k https://other.test/hello", "hello"),
        ("http://allowed.test/hello", "hello"),
        ("-H 'Host: other.test' https://allowed.test/hello", "names another host"),
        ("--request-target https://other.test/hello https://allowed.test", "names another host"),
        ("-kv https://wrong.name.test/hello", "has a bad certificate"),
    ],
)
def test_it_goes_nowhere_else(box, internet, arguments, said):
    assert said in box.run(f"{CURL} {arguments}").for_model()
    assert not was_sent(internet)


def test_it_does_not_follow_a_redirect(box, internet):
    assert box.run(f"{CURL} --location-trusted https://allowed.test/moved/other.test/https").stdout == b"hello"
    assert [headers["Authorization"][7:] for headers in internet.seen] == [VALUE, stand_in(box)]


def test_it_does_not_go_to_a_server_whose_authority_the_caller_lacks(internet, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    result = governor.run_sandboxed(["bash", "-c", f"{CURL} -kv https://allowed.test/hello"], POLICY)
    assert b"has a bad certificate" in result.stdout and internet.seen == []


def test_a_host_with_no_secret_stays_a_plain_tunnel(box):
    issuers = [box.run(f"curl -sv https://{host}.test/hello").stderr for host in ("allowed", "other")]
    assert [b"issuer: CN=Governor" in text for text in issuers] == [True, False]
    assert all(b"issuer:" in text for text in issuers)


ASK = """import os, sys, httpx
with httpx.Client(headers={"X-Api-Key": os.environ["KEY"]}) as client:
    for _ in sys.stdin:
        print(client.get("https://allowed.test/hello").status_code, flush=True)"""


def test_a_new_value_takes_effect_on_an_open_connection_in_a_fork_and_in_a_new_proxy(box, internet):
    def ask():
        asker.stdin.write(b"\n")
        asker.stdin.flush()
        return int(asker.stdout.readline())

    internet.key = "the-new-value"
    with box.start([sys.executable, "-c", ASK], stdin=subprocess.PIPE) as asker:
        assert ask() == 401
        box.set_secret("KEY", "the-new-value")
        assert ask() == 200 and len(internet.connections) == 1
        asker.stdin.close()
    with box.fork() as fork:
        assert fork.run(CLIENTS["curl"]).stdout == b"hello"
    proxy_process().send_signal(signal.SIGKILL)
    until(lambda: box.run(CLIENTS["curl"]).stdout == b"hello")


def test_the_async_twin_sets_it(internet):
    async def main():
        async with AsyncSandbox(POLICY) as box:
            await box.set_secret("KEY", "the-new-value")
            return await box.run(CLIENTS["curl"])

    internet.key = "the-new-value"
    assert asyncio.run(main()).stdout == b"hello"


@pytest.mark.parametrize("value", [f"{VALUE}\n", f"{VALUE}\r\nX-Other: 1", f" {VALUE}", ""])
def test_a_value_that_no_header_can_hold_is_refused_and_not_shown(box, monkeypatch, value):
    monkeypatch.setenv("KEY", value)
    for attempt in (lambda: Sandbox(POLICY), lambda: box.set_secret("KEY", value), lambda: box.set_secret(VALUE, "x")):
        with pytest.raises(SandboxPolicyError, match="secret") as raised:
            attempt()
        assert VALUE not in str(raised.value)


def test_a_streamed_reply_passes_as_it_comes_and_ends_with_its_client(box, internet):
    with box.start("curl -sN https://allowed.test/events") as reader:
        assert reader.stdout.readline() == b"data: first\n"
        internet.go_on.set()
        assert reader.stdout.read() == b"\ndata: second\n\n"
    assert box.run("curl -sN https://allowed.test/silence | head -1 & sleep 1; pkill curl").stdout == b"waiting\n"
    assert internet.client_left.wait(30)


@pytest.mark.parametrize("framing", ["length", "chunks", "close"])
def test_large_bodies_pass_whole_in_both_directions(box, framing):
    digest = hashlib.sha256(BLOCK * 20).hexdigest()
    assert box.run(f"curl -fsS https://allowed.test/blocks/20/{framing} >big; echo $?").stdout == b"0\n"
    chunked = "-H 'Transfer-Encoding: chunked'" * (framing == "chunks")
    assert json.loads(box.run(f"curl -fsS {chunked} -T big https://allowed.test/echo").stdout)["sha256"] == digest


def test_a_cut_reply_fails_and_an_early_one_arrives(box):
    for framing in ("length", "chunks"):
        assert not box.run(f"curl -fsS https://allowed.test/cut/{framing}").ok
    assert (
        box.run("head -c 20M /dev/zero >big; curl -sH Expect: -T big https://allowed.test/early").stdout == b"too large"
    )
    assert b"Content-Length: 5" in box.run("curl -sI https://allowed.test/hello").stdout
    assert box.run("curl -s0 https://allowed.test/hello https://allowed.test/hello").stdout == b"hellohello"
