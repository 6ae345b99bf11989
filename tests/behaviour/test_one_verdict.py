"""A one-off run and a sandbox's command get the same verdict, on every backend and under every isolation."""

import pytest
from support.programs import FIXTURES, MIB, misbehave, sh

from governor import SANDBOX_STRICT, Sandbox, run_sandboxed

pytestmark = pytest.mark.slow_in_guest

# Each case has a command, its limits, and the outcome and exit code that it must get.
CASES = {
    "exit 129": (lambda: sh("exit 129"), {}, "exited", 129),
    "exit 137": (lambda: sh("exit 137"), {}, "exited", 137),
    "hangup": (lambda: misbehave("raise 1"), {}, "signaled", -1),
    "crash": (lambda: misbehave("raise 11"), {}, "signaled", -11),
    "memory": (lambda: misbehave("hog 96 sleep 60"), {"memory_bytes": 48 * MIB}, "memory", -9),
    "tasks": (lambda: misbehave("storm 40 sleep 60"), {"nproc": 8, "kill_on": ["pids"]}, "pids", None),
    "wall": (lambda: misbehave("sleep 60"), {"wall_seconds": 0.3}, "wall_time", -15),
    "file size": (lambda: misbehave("files . 1 2048"), {"fsize_bytes": MIB}, "file_size", -25),
    "orphans' writes": (
        lambda: sh("for i in 1 2 3 4 5 6 7 8; do ({writer} &) | cat; done", writer="files . 1 1024"),
        {"write_bytes": 4 * MIB},
        "disk",
        -9,
    ),
}
KINDS = {
    "none": {"use_bubblewrap": False, "bind_ro": (), "deny_network": False, "readonly_root": False},
    "bubblewrap": {},
    "landlock": {"use_bubblewrap": False, "use_landlock": True},
}


@pytest.mark.parametrize("isolation", KINDS)
def test_both_ways_to_run_a_command_give_the_same_verdicts(backend, isolation, on_disk):
    view = {"bind_ro": (*SANDBOX_STRICT.bind_ro, FIXTURES), "bind_rw": [on_disk] * (isolation != "none")}
    for name, (command, limits, outcome, exit_code) in CASES.items():
        policy = SANDBOX_STRICT.replace(**view | KINDS[isolation] | limits)
        with Sandbox(policy, backend=backend, cwd=on_disk) as box:
            results = (run_sandboxed(command(), policy, backend=backend, cwd=on_disk), box.run(command()))
        for result in results:
            assert (result.isolation, result.outcome) == (isolation, outcome), (name, result.message)
            assert exit_code in (None, result.exit_code) and not result.retryable, (name, result.message)


def test_a_sandbox_needs_nothing_from_its_view(backend):
    with Sandbox(SANDBOX_STRICT.replace(bind_ro=[FIXTURES]), backend=backend) as box:
        assert box.run(misbehave("say alone")).stdout == b"alone\n"
        with pytest.raises(FileNotFoundError):
            box.read("/bin/cat")
