"""`governor docker` as a process that is started, stopped and killed, with docker-py's client for it."""

import subprocess
import time

from support import engines
from support.images import BUSYBOX, link

from soak.sandboxes.images import image_root
from soak.sandboxes.tally import Fault

IMAGE = "soak/engine:1"
_SPOILED = 75


class NotStarted(Fault):
    """The arguments are the engine's pid and what it said."""


class Engine:
    """It ends when its command's input does. Without a socket's path, its containers end with it."""

    def __init__(self, log_path, agent, socket_path=None):
        self.lasts = socket_path is not None
        self.started_at = time.monotonic()
        self.has_spoiled = False
        self.was_killed = False
        self._log_path = log_path
        argv = [*engines.GOVERNOR_DOCKER, "--no-network", "--agent", agent]
        if socket_path:
            argv += ["--listen", socket_path]
        argv += ["--", "sh", "-c", "echo $DOCKER_HOST; exec cat"]
        with open(log_path, "w") as log:
            self.process = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True)
        docker_host = self.process.stdout.readline().strip()
        if not docker_host:
            self.process.communicate()
            raise NotStarted(self.process.pid, log_path.read_text())
        self.client = engines.client_of(docker_host)
        self.api = self.client.api

    def store_image(self):
        """The fixtures have the same paths in it as on the host."""
        links = [link(str(BUSYBOX.with_name(name))[1:], f"/bin/{name}") for name in ("busybox", "misbehave")]
        repository, tag = IMAGE.split(":")
        self.api.import_image_from_data(image_root(*links), repository=repository, tag=tag, changes=["ENV PATH=/bin"])

    def kill(self):
        self.was_killed = True
        self.process.kill()

    def stop(self, was_hit):
        """Its status must say whether the host spoiled a container."""
        said = self.wait()
        allowed = [_SPOILED] if self.has_spoiled else [0, _SPOILED] if was_hit else [0]
        if self.process.returncode not in allowed:
            raise Fault(f"the engine exited with {self.process.returncode}, and not one of {allowed}: {said}")

    def wait(self):
        """Give what it has said."""
        self.client.close()
        self.process.communicate()
        said = self._log_path.read_text()
        if "Traceback" in said:
            raise Fault(f"the engine said: {said}")
        return said
