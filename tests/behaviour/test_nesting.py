"""A harness under Governor that governs its own tool calls."""

import pytest
from support.callers import environment, script
from support.programs import MIB, survivors

from governor import Outcome


def test_an_inner_run_gets_its_own_verdict_but_cannot_outgrow_the_outer(run):
    harness = script("""
        small = run_sandboxed(misbehave("hog 16 sleep 60"), SandboxPolicy(memory_bytes=8 << 20))
        print(small.backend, small.outcome.value, flush=True)
        run_sandboxed(misbehave("hog 128 sleep 60"), SandboxPolicy(memory_bytes=1 << 30))
    """)
    result = run(harness, env=environment(), memory_bytes=96 * MIB)
    assert (result.outcome, result.stdout) == (Outcome.MEMORY, b"portable memory\n"), result.stderr


@pytest.mark.also_in_guest
def test_inner_runs_end_with_the_outer(start):
    harness = script("""
        run_sandboxed(misbehave("ignore 15 storm 2 sleep 200"), SandboxPolicy(grace_seconds=200), stdout=None)
    """)
    agent = start(harness, env=environment())
    assert agent.stdout.readline() == b"2\n"
    agent.kill()
    agent.wait()
    assert not survivors()


@pytest.mark.backends("cgroup", "systemd")
def test_a_named_kernel_backend_is_refused_inside_a_run_even_with_a_clean_environment(run):
    harness = script("""
        for backend in ("systemd", "cgroup"):
            try:
                run_sandboxed(["true"], backend=backend)
            except SandboxNotAvailable:
                print("refused")
        inner = run_sandboxed(["cat", "/proc/self/cgroup"])
        print(inner.stdout.decode() == open("/proc/self/cgroup").read())
    """)
    wanted = ("GOVERNOR_CGROUP_ROOT", "GOVERNOR_STATE_DIR", "XDG_RUNTIME_DIR", "PATH")
    result = run(harness, env={name: value for name, value in environment().items() if name in wanted})
    assert result.stdout.split() == [b"refused", b"refused", b"True"], result.stderr
