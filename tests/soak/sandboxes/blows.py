"""Killing Governor's helpers, and deciding what their deaths explain."""

import contextlib
import os
import random
import time
from dataclasses import dataclass

import psutil
from support import insides

from soak.sandboxes.tally import Unreachable

_VICTIMS = ("governor-keeper", "governor-spawn", "governor-init", "governor-tmpl", "governor-proxy")
_DYING_S = 5  # A helper that was killed just before a sandbox opened can still be handed out for it.


@dataclass(frozen=True)
class Kill:
    name: str
    at: float
    keeper_pid: int | None = None  # This is the keeper that the victim was, or belonged to.
    engine_pid: int | None = None  # This is the engine that it served.


class Blows:
    def __init__(self, tally):
        self._tally = tally
        self.kills = []

    def strike_until_done(self, seed, commands_per_blow):
        chance = random.Random(seed)
        struck = 0
        while not self._tally.is_done():
            time.sleep(chance.random() * 0.05)
            if self._tally.commands > (struck + 1) * commands_per_blow:
                struck += 1
                self._strike(chance)

    def explain(self, error, visit):
        """Whether a blow can have caused this error in that visit."""
        if "Governor itself failed" in str(error):
            return False
        for kill in self._since(visit.began_at):
            is_recent = kill.at >= visit.step_began_at - _DYING_S and kill.engine_pid is None
            if kill.keeper_pid in visit.keeper_pids or (is_recent and visit.is_opening):
                return True
            if is_recent and kill.name == "governor-proxy" and isinstance(error, Unreachable):
                return True
        return False

    def have_hit_engine(self, engine_pid, since):
        return any(kill.engine_pid == engine_pid for kill in self._since(since))

    def _since(self, moment):
        return [kill for kill in self.kills if kill.at >= moment - _DYING_S]

    def _strike(self, chance):
        reap_orphans()
        helpers = [process for process in psutil.Process().children(recursive=True) if _is_helper(process)]
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            victim = chance.choice(helpers)
            name = victim.name()
            line = [victim, *victim.parents()]
            keeper = next((one for one in line if one.name() == "governor-keeper"), None)
            self.kills.append(Kill(name, time.monotonic(), keeper and keeper.pid, _engine_pid(keeper or victim)))
            victim.kill()
            self._tally.count(f"killed {name}")


def reap_orphans():
    """Governor reaps its template, and `subprocess` its children. Any other child has fallen to us."""
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess, ChildProcessError):
            if child.status() == psutil.STATUS_ZOMBIE and not child.name().startswith(
                ("governor-tmpl", "python", "git")
            ):
                os.waitpid(child.pid, os.WNOHANG)


def _is_helper(process):
    """Until its exec, a command has the name of the helper that starts it."""
    try:
        name = process.name()
        is_alive = process.status() != psutil.STATUS_ZOMBIE
        return name in _VICTIMS and is_alive and name != psutil.Process(process.ppid()).name()
    except psutil.NoSuchProcess:
        return False


def _engine_pid(helper):
    """A helper may outlive its template, but keeps that one's command line, which names their caller."""
    words = helper.cmdline()
    if insides.TEMPLATE_MODULE not in "".join(words):  # It is dying already, or is an init whose keeper has died.
        raise psutil.NoSuchProcess(helper.pid)
    caller_pid = int(words[-2])
    return None if caller_pid == os.getpid() else caller_pid
