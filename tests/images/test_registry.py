"""Pulling from a real registry on the loopback, which asks for a login."""

import http.server
import json
import os
import signal
import socket
import subprocess
import threading
from pathlib import Path

import pytest
from support import callers, insides
from support.images import entry, on_image, tar_of
from support.waiting import until

from governor import SandboxNotAvailable, SandboxPolicyError, build_image, run_sandboxed

_CONFIG = """
version: 0.1
storage: {{filesystem: {{rootdirectory: {folder}/registry}}}}
http: {{addr: "{address}"}}
auth: {{htpasswd: {{realm: tests, path: {folder}/passwords}}}}
"""


class Registry:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.address = f"127.0.0.1:{free.getsockname()[1]}"
        subprocess.run(["htpasswd", "-Bbc", folder / "passwords", "tester", "word"], check=True, capture_output=True)
        (folder / "registry.yml").write_text(_CONFIG.format(folder=folder, address=self.address))
        self.log = folder / "registry.log"
        with open(self.log, "wb") as log:
            self.process = subprocess.Popen(
                ["docker-registry", "serve", folder / "registry.yml"], stdout=log, stderr=log
            )
        until(lambda: "listening on" in self.log.read_text())

    def push(self, image, name, *options):
        target = f"docker://{self.address}/{name}"
        subprocess.run(["skopeo", "copy", "-q", "--dest-creds=tester:word", *options, image, target], check=True)
        return f"{self.address}/{name}"

    def log_in(self):
        subprocess.run(["skopeo", "login", "-u", "tester", "-p", "word", self.address], check=True, capture_output=True)

    def downloads(self):
        return sum('"GET /v2/' in line and "/blobs/" in line for line in self.log.read_text().splitlines())


@pytest.fixture
def registry(on_disk, monkeypatch):
    """The user's own settings make it the mirror of another address, where nothing listens."""
    registry = Registry(on_disk)
    (settings := on_disk / ".config/containers").mkdir(parents=True)
    mirror = f'location = "{registry.address}"\ninsecure = true\n'
    (settings / "registries.conf").write_text(
        f'[[registry]]\n{mirror}[[registry]]\nlocation = "127.0.0.1:1"\n[[registry.mirror]]\n{mirror}'
    )
    monkeypatch.setenv("HOME", str(on_disk))
    monkeypatch.setenv("REGISTRY_AUTH_FILE", str(on_disk / "auth.json"))
    with registry.process:
        yield registry
        registry.process.kill()


def read(image):
    return run_sandboxed(["cat", "/n"], on_image(image)).stdout


def test_an_image_is_pulled_on_first_use_with_the_users_login_and_then_needs_no_network(registry, make_image):
    first = registry.push(make_image(tar_of(entry("n", b"1"))), "task:1", "--format=v2s2")
    second = registry.push(make_image(tar_of(entry("n", b"2")), name="second"), "task:2")
    with pytest.raises(SandboxNotAvailable, match="skopeo login"):
        read(first)
    registry.log_in()
    assert read(first) == b"1"
    until(lambda: registry.downloads() >= 3)
    before = registry.downloads()
    assert read(second) == b"2" and read("127.0.0.1:1/task:1") == b"1"
    assert registry.downloads() - before <= 4  # Their settings, and the one layer that was new.
    with pytest.raises(SandboxPolicyError, match="manifest unknown"):
        read(f"{registry.address}/task:3")
    registry.push(make_image(tar_of(entry("n", b"newer")), name="third"), "task:2", "--dest-compress-format=zstd")
    assert read(second) == b"2" and callers.words([*callers.GOVERNOR, "image", "pull", second]) == [second]
    registry.process.kill()
    assert (read(first), read(second)) == (b"1", b"newer")


@pytest.mark.parametrize("is_archive", [False, True])
def test_a_build_pulls_its_base_with_the_shell_and_onbuild_of_dockers_format(registry, make_image, work, is_archive):
    settings = {"Shell": ["/bin/env", "B=shell", "sh", "-c"], "OnBuild": ["RUN echo trigger >/n"]}
    # As the history of a real image does, the label names the instructions.
    layout = Path(make_image(Labels={"made with": "SHELL and ONBUILD"}, **settings).removeprefix("oci:"))
    archive = f"docker-archive:{as_docker_archive(layout, work.parent / 'saved.tar')}"
    if is_archive:
        [name] = callers.words([*callers.GOVERNOR, "image", "pull", archive, "--tag", "saved"])
    else:
        name = registry.push(archive, "task:1", "--format=v2s2")
        registry.log_in()
    (work / "Dockerfile").write_text(f"FROM {name}\nRUN echo $B >>/n\n")
    assert read(build_image(work)) == b"trigger\nshell\n"


def as_docker_archive(layout, path):
    """By hand, since skopeo would leave out the settings that only Docker's format has."""

    def part(listed):
        return f"blobs/{listed['digest'].replace(':', '/')}"

    [image] = json.loads((layout / "index.json").read_text())["manifests"]
    manifest = json.loads((layout / part(image)).read_text())
    config, *layers = map(part, [manifest["config"], *manifest["layers"]])
    listing = entry("manifest.json", json.dumps([{"Config": config, "Layers": layers}]).encode())
    path.write_bytes(tar_of(listing, *(entry(name, (layout / name).read_bytes()) for name in (config, *layers))))
    return path


def test_a_pull_that_is_killed_leaves_the_store_sound(registry, make_image, store, spawn):
    many = tar_of(*(entry(f"srv/{n}") for n in range(8000)), entry("n", b"whole"))
    name = registry.push(make_image(many), "task:1")
    registry.log_in()
    caller = spawn([*callers.GOVERNOR, "image", "pull", name])
    until(lambda: list(store.glob("boxes/*/*/files/srv/0")))
    os.killpg(caller.pid, signal.SIGKILL)
    assert caller.wait() == -signal.SIGKILL and not list((store / "images").iterdir())
    assert read(name) == b"whole"


class Unsteady(http.server.BaseHTTPRequestHandler):
    """A registry without TLS for one OCI layout. It fails the first `failures` requests that have `part` in them."""

    def do_GET(self):
        server = self.server
        server.paths.append(self.path)
        if not self.path.startswith("/v2/"):
            self.send_error(404)
            return
        [image] = json.loads((server.layout / "index.json").read_text())["manifests"]
        digest = self.path.rpartition("/")[2] if "/blobs/" in self.path else image["digest"]
        body = (server.layout / "blobs" / digest.replace(":", "/")).read_bytes()
        fails = server.part in self.path and server.failures > 0
        server.failures -= fails
        if fails and server.status is None:
            return
        self.send_response(server.status if fails else 200)
        self.send_header("Content-Type", "text/plain" if fails else image["mediaType"])
        self.end_headers()
        self.wfile.write(b"Not now" if fails else body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def unsteady(make_image, on_disk, monkeypatch):
    make_image(tar_of(entry("n", b"pulled")))
    monkeypatch.setenv("HOME", str(on_disk))
    insides.retry_pulls_at_once(monkeypatch)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Unsteady) as server:
        vars(server).update(layout=on_disk / "image", paths=[], part="", failures=0, status=503)
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1"])
def test_a_registry_on_the_loopback_needs_no_tls_and_no_settings(unsteady, host):
    assert read(f"{host}:{unsteady.server_port}/task:1") == b"pulled"


@pytest.mark.parametrize(
    ("part", "status", "failures"),
    [("/v2/", 503, 1), ("/manifests/", 503, 1), ("/blobs/", 503, 1), ("/blobs/", 502, 2), ("/manifests/", None, 2)],
)
def test_a_pull_is_tried_again_after_a_passing_failure(unsteady, part, status, failures):
    vars(unsteady).update(part=part, status=status, failures=failures)
    assert read(f"127.0.0.1:{unsteady.server_port}/task:1") == b"pulled" and not unsteady.failures


@pytest.mark.parametrize(("status", "tries"), [(503, 3), (403, 1), (404, 1)])
def test_a_pull_gives_up_in_the_end_and_at_once_if_it_is_refused(unsteady, status, tries):
    vars(unsteady).update(part="/manifests/", status=status, failures=100)
    with pytest.raises(SandboxNotAvailable, match=str(status)):
        read(f"127.0.0.1:{unsteady.server_port}/task:1")
    assert sum("/manifests/" in path for path in unsteady.paths) == tries
