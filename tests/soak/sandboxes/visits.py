"""One lane's time with one sandbox, and with those that its scenes open beside it."""

import contextlib
import itertools
import time

from support import insides
from support.images import BUSYBOX

from governor import Held
from soak.sandboxes.tally import Mishap


class Visit:
    def __init__(self, tally, chance, agent):
        self.tally = tally
        self.chance = chance
        self.agent = agent
        self.began_at = time.monotonic()
        self.step_began_at = self.began_at  # A step is a command, a scene or an opening.
        self.is_opening = False
        self.keeper_pids = set()
        self.policy = None
        self.box = None
        self.shell = None
        self.folder = None  # This is a `Twin` or a `Work`, if the sandbox is isolated.
        self.home = None
        self.scenes = []
        self.ports = itertools.count(8000)

    def summary(self):
        if self.box is None:
            return "a sandbox that was opening"
        kind = f"{self.box.isolation} on an image" if self.policy.image else self.box.isolation
        return f"the sandbox {self.box.id} ({kind}), with the scenes {self.scenes}"

    def begin_step(self):
        self.step_began_at = time.monotonic()

    @contextlib.contextmanager
    def opened(self, make, *arguments, **options):
        """Give the sandbox that `make` opens, and close it afterwards."""
        self.is_opening = True
        with make(*arguments, **{"agent": self.agent, "on_event": self._hear} | options) as box:
            self.tally.box_ids.append(box.id)
            self.keeper_pids.add(_keeper_pid(box))
            self.is_opening = False
            yield box

    def run(self, argv, box=None, exit_code=0):
        """Run a command that must exit by itself. With an `exit_code` of None, it may fail."""
        return self.tally.judge((box or self.box).run(argv), "exited", exit_code)

    def output_of(self, argv, box=None):
        return self.run(argv, box).stdout

    def new_word(self):
        return self.chance.randbytes(8).hex()

    def _hear(self, event):
        if isinstance(event, Held) and event.is_held:
            self.tally.count("holds")


def busybox(*words):
    """The argv for one of its programs. It is in every view, and starts quickly under emulation."""
    return [str(BUSYBOX), *map(str, words)]


def _keeper_pid(box):
    for description in insides.keeper_files().values():
        if description["run_id"] == box.id:
            return description["keeper_pid"]
    raise Mishap(f"{box.id} has opened, and has no keeper")
