"""Pulling from a real registry on the loopback, which asks for a login."""

import os
import signal
import socket
import subprocess

import pytest
from support import callers
from support.images import entry, on_image, tar_of
from support.waiting import until

from governor import SandboxNotAvailable, SandboxPolicyError, run_sandboxed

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


def test_a_pull_that_is_killed_leaves_the_store_sound(registry, make_image, store, spawn):
    many = tar_of(*(entry(f"srv/{n}") for n in range(8000)), entry("n", b"whole"))
    name = registry.push(make_image(many), "task:1")
    registry.log_in()
    caller = spawn([*callers.GOVERNOR, "image", "pull", name])
    until(lambda: list(store.glob("boxes/*/*/files/srv/0")))
    os.killpg(caller.pid, signal.SIGKILL)
    assert caller.wait() == -signal.SIGKILL and not list((store / "images").iterdir())
    assert read(name) == b"whole"
