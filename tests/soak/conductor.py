"""Deals out the jobs and the blows, and then looks for what was left."""

import collections
import contextlib
import multiprocessing.connection
import os
import random
import signal
import time
from dataclasses import dataclass, field

import psutil
from support import host, leftovers
from support.waiting import until

from soak import audit, processes
from soak.caller import LANES, Caller
from soak.jobs import Job
from soak.service import Service

CALLERS = 3  # the first is never killed, so that a slow leak in it has time to show
PATIENCE_S = 150 if host.IN_GUEST else 60  # for a call to return
CLEAN_UP_S = 60 if host.IN_GUEST else 20
MOST_DESCRIPTORS = 48  # of any one helper
MOST_FAULTS = 20


@dataclass
class Seat:
    """A caller, as the conductor knows it."""

    pid: int
    connection: multiprocessing.connection.Connection
    entries: dict = field(default_factory=dict)  # those in flight, by job number


class Conductor:
    def __init__(self, name, backend, seed, state, scratch):
        self._name = name
        self._backend = backend
        self._seed = seed
        self._state = state
        self._folder = scratch / "work"
        self._folder.mkdir()
        self._chance = random.Random(seed)
        self._service = Service(scratch / "service.log")
        self._seats = []
        self._deck = []
        self._kills = []
        self._reload_pid = None
        self._room_after = 0  # blows
        self.entries = {}  # by agent
        self.blows = collections.Counter()
        self.faults = []
        self.records = []

    def conduct(self, runs, seconds, runs_per_blow):
        processes.adopt_orphans()
        try:
            self._service.restart()
            self._seats = [self._new_seat() for _ in range(CALLERS)]
            self._play(runs, time.monotonic() + seconds, runs_per_blow)
            self._state.make_room()
            self._dismiss_callers()
            self._look_for_leftovers()
            self._check_the_records()
        finally:
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    if process.pid != self._state.holder.pid:
                        process.kill()

    def _play(self, runs, deadline, runs_per_blow):
        """Blows keep pace with the jobs and not with the clock, so that a slow host gets the same share of them."""
        next_blow_after, blow_at, began_at = CALLERS * LANES, None, time.monotonic()
        while True:
            now = time.monotonic()
            is_dealing = now < deadline and len(self.faults) < MOST_FAULTS
            for seat in self._seats:
                while is_dealing and len(seat.entries) < LANES and len(self.entries) < runs:
                    job = Job(self._seed, len(self.entries), self._name)
                    seat.entries[job.number] = self.entries[job.agent] = audit.Entry(job, seat.pid, time.monotonic())
                    seat.connection.send(job)
            if not any(seat.entries for seat in self._seats):
                return
            if blow_at is None and len(self.entries) > next_blow_after:
                next_blow_after += runs_per_blow
                blow_at = now + self._chance.random() * (now - began_at) / len(self.entries) * runs_per_blow / 2
            ready = multiprocessing.connection.wait(
                [seat.connection for seat in self._seats], 1 if blow_at is None else max(0, blow_at - now)
            )
            for seat in list(self._seats):
                if seat.connection in ready and not self._hear(seat):
                    self.faults.append(f"caller {seat.pid} died by itself")
                    self._replace(seat)
                elif hung := [entry for entry in seat.entries.values() if now > entry.began_at + PATIENCE_S]:
                    self.faults.append(f"{hung[0].job} hung")
                    os.kill(seat.pid, signal.SIGUSR1)  # for its stacks
                    time.sleep(1)
                    self._replace(seat)
            if blow_at is not None and time.monotonic() >= blow_at:
                blow_at = None
                self._strike()

    def _new_seat(self):
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            return Seat(processes.fork(lambda: Caller(theirs, self._folder).serve(), theirs.fileno()), ours)

    def _hear(self, seat):
        """False at the end of the stream."""
        try:
            number, content = seat.connection.recv()
        except (EOFError, OSError):
            return False
        if number is None:
            self.faults.append(content)
        else:
            entry = seat.entries.pop(number)
            entry.report, entry.ended_at = content, content["ended_at"]
        return True

    def _replace(self, seat, along_with=()):
        os.kill(seat.pid, signal.SIGKILL)
        for member in along_with:
            self._kill(member)
        while self._hear(seat):
            pass
        os.waitpid(seat.pid, 0)
        seat.connection.close()
        for entry in seat.entries.values():
            entry.ended_at = time.monotonic()
        self._seats[self._seats.index(seat)] = self._new_seat()

    def _strike(self):
        if not self._deck:
            self._deck = ["keeper"] * 5 + ["template", "caller", "family", "service", "scrape", "full"]
            self._deck += ["anchor"] * 3 * (self._backend == "systemd")
            self._deck += ["reload"] * (host.IN_GUEST and self._backend != "portable")  # never a real host's systemd
            self._chance.shuffle(self._deck)
        if self.blows.total() > self._room_after:
            self._state.make_room()
        blow = self._deck.pop()
        members = self._survey()
        if self._deal(blow, members, self._chance.random()):
            self.blows[blow] += 1

    def _deal(self, blow, members, roll):
        """False if there was nothing to hit."""
        if blow in ("keeper", "template", "anchor"):
            targets = [member for member in members if member.role == blow]
            return bool(targets) and self._kill(targets[int(roll * len(targets))])
        if blow in ("caller", "family"):  # a family is a caller with its template and keepers, all at once
            seat = self._seats[1 + int(roll * (CALLERS - 1))]
            self._replace(seat, [member for member in members if member.owner == seat.pid and blow == "family"])
        elif blow == "service":
            self._service.restart()
        elif blow == "scrape":
            return self._service.scrape() is not None
        elif blow == "full" and not self._state.is_full:
            self._state.fill(of_files=roll < 0.5)
            self._room_after = self.blows.total() + 3
        elif blow == "reload" and not self._reload_pid:
            argv = ["systemctl", "--system" if host.IS_ROOT else "--user", "daemon-reload"]
            self._reload_pid = os.posix_spawnp(argv[0], argv, os.environ)
        else:
            return False
        return True

    def _kill(self, member):
        try:
            if (count := member.process.num_fds()) > MOST_DESCRIPTORS:
                self.faults.append(f"a {member.role} held {count} descriptors")
            sent_from = time.monotonic()
            member.process.kill()  # psutil makes sure that the pid is still that process's
        except (psutil.NoSuchProcess, psutil.AccessDenied):  # the second for a zombie's descriptors
            return False
        self._kills.append(audit.Kill(member.role, member.owner, sent_from, time.monotonic()))
        return True

    def _survey(self):
        """The live descendants. It reaps the dead, and reports agents that have outlived their job."""
        ended = processes.reap(spare={self._state.holder.pid, self._service.pid, *(seat.pid for seat in self._seats)})
        if self._reload_pid in ended:
            self.faults += ["systemd's reload failed"] * bool(ended[self._reload_pid])
            self._reload_pid = None
        members = processes.descendants(self._name)
        for member in members:
            entry = self.entries.get(member.owner)
            if entry and entry.ended_at and time.monotonic() > entry.ended_at + CLEAN_UP_S:
                self.faults.append(f"{entry.job} left {member.process} behind")
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.process.kill()
        return members

    def _dismiss_callers(self):
        for seat in self._seats:
            seat.connection.send(None)
        for seat in self._seats:
            while (has_spoken := seat.connection.poll(PATIENCE_S)) and self._hear(seat):
                pass
            if not has_spoken or os.waitpid(seat.pid, 0)[1]:
                self.faults.append(f"caller {seat.pid} did not end well")
        self._seats = []

    def _look_for_leftovers(self):
        self._service.restart()  # it sweeps as it starts
        deadline = time.monotonic() + CLEAN_UP_S
        while (left := self._leftovers()) and time.monotonic() < deadline:
            time.sleep(0.1)
        self.faults += [f"left behind: {thing}" for thing in left]

    def _leftovers(self):
        ours = (self._service.pid, self._state.holder.pid)
        left = [member for member in self._survey() if member.process.pid not in ours] + self._state.leftovers()
        if self._backend == "cgroup":
            left += [path for path in host.enter_delegated_scope().rglob("*") if path.is_dir()]
        if self._backend == "systemd":
            left += leftovers.units(self._name) + leftovers.cgroups(self._name)
        return left

    def _check_the_records(self):
        self.records = audit.parsed(self._state.history_lines())
        self.faults += audit.audit(self.entries.values(), self._kills, self.records, self._state.was_full)
        until(self._service.scrape, PATIENCE_S)
        counted, recorded = self._service.runs_counted(), sum(record["kind"] == "run" for record in self.records)
        if counted != recorded:
            self.faults.append(f"the service counted {counted:.0f} runs, and the history has {recorded}")
        if "Traceback" in self._service.log():
            self.faults.append(f"the service logged: {self._service.log()[-3000:]}")
