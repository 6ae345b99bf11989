"""The mix: what each job runs, how it is called, and how it must end however slow the host is."""

import random
from dataclasses import dataclass, field

from support.policies import strict
from support.programs import KIB, MIB, misbehave, sh

from governor import SANDBOX_DEFAULT

# Longer than the soak waits for anything, so that a process left behind is still there to be found.
FOREVER = "sleep 230"
SMALL = {"memory_bytes": 12 * MIB}
WAYS = ("call", "async call", "handle", "async handle")


@dataclass(frozen=True)
class Kind:
    weight: float
    script: str  # for `misbehave`
    outcome: str
    limits: dict = field(default_factory=dict)
    exit_code: int | None = None
    stdout: bytes | None = None
    beside: str = ""  # a script that a shell runs first
    ways: tuple[str, ...] = WAYS


KINDS = {
    "success": Kind(15, "say hello", "exited", exit_code=0, stdout=b"hello\n"),
    "failure": Kind(5, "exit 3", "exited", exit_code=3, stdout=b""),
    "reader": Kind(5, "read say thanks", "exited", exit_code=0, stdout=b"thanks\n"),
    "crash": Kind(4, "raise 11", "signaled", exit_code=-11),
    "daemon": Kind(5, f"daemon {FOREVER}", "exited", exit_code=0),
    "server": Kind(10, "sleep 0.1 say done", "exited", exit_code=0, stdout=b"done\n", beside=f"daemon {FOREVER}"),
    "modest": Kind(4, "hog 2 threads 3", "exited", SMALL | {"nproc": 8}, exit_code=0, stdout=b"3\n"),
    "hog": Kind(6, f"hog 24 {FOREVER}", "memory", SMALL),
    "storm": Kind(5, f"storm 12 {FOREVER}", "pids", {"nproc": 8}),
    "spinner": Kind(0.2, "spin 30", "cpu_time", {"cpu_seconds": 1}),
    "sleeper": Kind(5, FOREVER, "wall_time", {"wall_seconds": 0.05}),
    "stubborn": Kind(4, f"ignore 15 children 2 {FOREVER}", "wall_time", {"wall_seconds": 0.05, "grace_seconds": 0.05}),
    "big file": Kind(3, "files . 1 32", "file_size", {"fsize_bytes": 16 * KIB}),
    "full tmp": Kind(2, "files /tmp 8 64", "disk", {"tmp_bytes": 256 * KIB}),
    "flood": Kind(4, f"flood 1 {FOREVER}", "output", {"output_bytes": 4 * KIB, "kill_on": ["output"]}),
    "missing": Kind(2, "", "FileNotFoundError"),
    # These are ended by their caller.
    "killed": Kind(4, f"children 2 {FOREVER}", "cancelled", ways=WAYS[2:]),
    "left": Kind(4, FOREVER, "cancelled", beside=f"daemon {FOREVER}", ways=WAYS[2:]),
    "steered": Kind(5, "read say thanks", "exited", exit_code=0, stdout=b"thanks\n", ways=WAYS[2:]),
    "abandoned": Kind(4, f"children 2 {FOREVER}", "cancelled", ways=("async call",)),
}


class Job:
    """The same in every process that knows the seed and the number."""

    def __init__(self, seed, number, soak_name):
        chance = random.Random(f"{seed}/{number}")
        self.number = number
        self.agent = f"{soak_name}.{number}."  # also on the command line of each of its processes
        [self.name] = chance.choices(list(KINDS), [kind.weight for kind in KINDS.values()])
        self.kind = KINDS[self.name]
        self.way = chance.choice(self.kind.ways)
        self.is_isolated = chance.random() < 0.2 or self.name == "full tmp"
        self.pool = f"{soak_name}x{number // 16}x" if chance.random() < 0.25 else None
        self.holds_pool = self.pool is not None and chance.random() < 0.3
        self.pause_s = chance.random() ** 3 * 0.2

    def __str__(self):
        extras = " in bubblewrap" * self.is_isolated + " in a pool" * bool(self.pool)
        return f"job {self.number} ({self.name}, {self.way}{extras})"

    def argv(self):
        tag, kind = f"tag {self.agent} ", self.kind
        if self.name == "missing":
            return ["/usr/no/such/program"]
        if kind.beside:
            return sh("{first}; {then}", first=tag + kind.beside, then=tag + kind.script)
        return misbehave(tag + kind.script)

    def policy(self, folder):
        profile = strict(folder) if self.is_isolated else SANDBOX_DEFAULT
        return profile.replace(**{"memory_bytes": 64 * MIB, "workdir": folder} | self.kind.limits)
