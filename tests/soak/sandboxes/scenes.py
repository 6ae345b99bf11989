"""The scenes, and how often each is played."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from soak.sandboxes import commands, networks, pools
from soak.sandboxes.work import MOST_UNDONE, Work


@dataclass(frozen=True)
class Scene:
    name: str
    commands_between: int
    fits: Callable  # Both functions take the visit.
    play: Callable


def all_scenes(host_ports, network, harness):
    interrupter = commands.Interrupter()
    scenes = [
        Scene("governor exec", 400, _always, commands.run_by_governor_exec),
        Scene("interruption", 200, interrupter.can_reach, interrupter.interrupt),
        Scene("burst in a pool", 400, _always, pools.burst),
        Scene("edit", 40, _has_folder, lambda visit: visit.folder.edit()),
        Scene("snapshot", 150, _has_folder, lambda visit: visit.folder.snapshot()),
        Scene("restore", 300, _has_snapshot, lambda visit: visit.folder.restore()),
        Scene("fork", 400, _has_folder, lambda visit: visit.folder.fork()),
        Scene("user's edit", 200, _has_checkout, lambda visit: visit.folder.let_user_edit()),
        Scene("review", 400, _has_checkout, lambda visit: visit.folder.review()),
        Scene("commit", 400, _has_git, lambda visit: visit.folder.commit()),
        Scene("merge", 250, _may_apply, lambda visit: visit.folder.merge()),
        Scene("conflict", 450, _has_checkout, lambda visit: visit.folder.conflict()),
        Scene("undo", 450, _has_applied, lambda visit: visit.folder.undo()),
        Scene("branch", 450, _has_checkout, lambda visit: visit.folder.branch()),
        Scene("discard", 450, _has_checkout, lambda visit: visit.folder.discard()),
        Scene("lasting home", 150, lambda visit: visit.home, lambda visit: visit.home.read_and_replace(visit)),
        Scene("secret", 400, lambda visit: visit.policy.secrets, networks.use_secret),
        Scene("live change", 400, _has_own_network, partial(networks.change_live, host_ports=host_ports)),
        Scene("published port", 400, _has_own_network, networks.publish),
        Scene("network", 400, _has_own_network, partial(networks.meet_a_peer, network=network)),
    ]
    if harness:
        scenes.append(Scene("container", 450, harness.is_free, harness.run_task))
        scenes.append(Scene("container whose engine dies", 450, harness.is_free, harness.kill_engine))
    return scenes


class Schedule:
    """A scene that is due waits for a sandbox that it fits. So each keeps its rate, and even a short soak has all."""

    def __init__(self, scenes, tally, chance, density):
        self._scenes = scenes
        self._tally = tally
        self._density = density
        self._due_at = {scene: chance.random() * scene.commands_between / density for scene in scenes}
        self._lock = threading.Lock()

    def next_for(self, visit):
        """One of the scenes that are due and fit, or None."""
        with self._lock:
            due = [scene for scene in self._scenes if self._due_at[scene] <= self._tally.commands and scene.fits(visit)]
            if not due:
                return None
            scene = visit.chance.choice(due)
            self._due_at[scene] += visit.chance.uniform(0, 2) * scene.commands_between / self._density
            return scene


def _always(visit):
    return True


def _has_own_network(visit):
    return visit.box.isolation == "bubblewrap"


def _has_folder(visit):
    return visit.folder is not None


def _has_snapshot(visit):
    return _has_folder(visit) and bool(visit.folder.saved)


def _has_checkout(visit):
    return isinstance(visit.folder, Work)


def _has_git(visit):
    return _has_checkout(visit) and not visit.policy.image


def _may_apply(visit):
    return _has_checkout(visit) and len(visit.folder.applies) < MOST_UNDONE


def _has_applied(visit):
    return _has_checkout(visit) and bool(visit.folder.applies)
