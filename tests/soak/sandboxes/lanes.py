"""A lane opens one sandbox after another, of every kind, and fills each visit with commands and scenes."""

import random
import shutil
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

from support.policies import strict

from governor import Pool, Sandbox, SandboxNotAvailable, SandboxPolicy
from soak.sandboxes import commands, pools, servers, trees
from soak.sandboxes.blows import Blows
from soak.sandboxes.checkouts import Checkout
from soak.sandboxes.homes import HomeFile
from soak.sandboxes.images import IMAGES_TREE, TREES_PATH
from soak.sandboxes.scenes import Schedule
from soak.sandboxes.tally import Mishap, Tally
from soak.sandboxes.twins import AGENTS, Twin
from soak.sandboxes.visits import Visit, busybox
from soak.sandboxes.work import Work

_KINDS = ("none", "bubblewrap", "proxy", "landlock", "image", "secret")
_LONGEST_VISIT = 240  # This counts steps.


@dataclass(frozen=True)
class Stage:
    """What the lanes share."""

    agent: str
    folder: Path
    image: str
    host_ports: list[int]
    queue: Pool
    lender: Pool
    tally: Tally
    blows: Blows
    schedule: Schedule


class Lane:
    def __init__(self, stage, number, seed):
        self.visit = None  # This is None once the lane has ended.
        self._stage = stage
        self._tally = stage.tally
        self._name = f"lane-{number}"
        self._chance = random.Random(f"{seed}/{number}")
        self._plain = stage.folder / self._name
        self._kinds = []
        self._checkout = None
        self._home_files = {}  # The key is a home's name.

    def run(self):
        while not self._tally.is_done():
            self.visit = Visit(self._tally, self._chance, self._stage.agent)
            try:
                self._visit_a_sandbox(self.visit)
            except Exception:
                self._tally.faults.append(f"{self.visit.summary()}: {traceback.format_exc()}")
                self._checkout = None
        self.visit = None

    def _visit_a_sandbox(self, visit):
        if not self._kinds:
            self._kinds = self._chance.sample(_KINDS, len(_KINDS))
        kind = self._kinds.pop()
        visit.policy = self._policy_for(kind)
        pool = self._chance.choice([None, self._stage.queue] + [self._stage.lender] * 3)
        try:
            with visit.opened(Sandbox, visit.policy, pool=pool) as visit.box:
                self._tally.count(f"sandboxes, {kind}")
                self._furnish(visit)
                self._take_steps(visit)
        except (SandboxNotAvailable, Mishap) as error:
            if not self._stage.blows.explain(error, visit):
                raise
            self._tally.count("visits ended by a blow")
        if visit.folder:
            visit.folder.end()

    def _policy_for(self, kind):
        chance = self._chance
        policy = {
            "none": SandboxPolicy(),
            "bubblewrap": strict(),
            "proxy": strict().replace(host_ports=self._stage.host_ports, allow_hosts=[servers.KEYED_HOST]),
            "landlock": strict().replace(use_bubblewrap=False, use_landlock=True),
            "image": strict().replace(image=self._stage.image),
            "secret": strict().replace(secrets={"KEY": [servers.KEYED_HOST]}),
        }[kind].replace(**pools.LIMITS, priority=chance.choice(["low", "normal", "high"]))
        if kind == "none":
            return policy
        if chance.random() < 0.6:
            policy = policy.with_binds(cow=[self._next_checkout().path])
        if chance.random() < 0.5:
            policy = policy.replace(home="of-images" if kind == "image" else "of-the-rest")
        return policy

    def _next_checkout(self):
        """Most openings find an older base of the same folder in the store."""
        if self._checkout and self._chance.random() < 0.04:
            shutil.rmtree(self._checkout.path)
            self._checkout = None
        self._checkout = self._checkout or Checkout(self._stage.folder)
        self._checkout.move_on(self._chance)
        return self._checkout

    def _furnish(self, visit):
        policy = visit.policy
        visit.shell = visit.box.shell()
        if policy.home:
            visit.home = self._home_files.setdefault(policy.home, HomeFile(self._name))
        if policy.bind_cow:
            visit.folder = Work(visit, self._checkout, self._plain)
            visit.folder.compare()
            self._tally.count("bases")
        elif policy.image:
            visit.folder = Twin(visit, TREES_PATH, self._plain, IMAGES_TREE)
        elif policy.use_bubblewrap or policy.use_landlock:
            visit.run(busybox("mkdir", "-p", f"tree/{AGENTS}"))
            visit.folder = Twin(visit, "tree", self._plain, {AGENTS: trees.FOLDER})

    def _take_steps(self, visit):
        # Shorter visits give a short soak every kind of sandbox too. But an opening takes seconds in a guest.
        longest = min(_LONGEST_VISIT, max(60, self._tally.commands_wanted // 6))
        for _ in range(self._chance.randrange(longest)):
            if self._tally.is_done():
                return
            visit.begin_step()
            scene = self._stage.schedule.next_for(visit)
            if scene:
                visit.scenes.append(scene.name)
                scene.play(visit)
                self._tally.count_scene(scene.name, time.monotonic() - visit.step_began_at)
            else:
                commands.run_one(visit)
