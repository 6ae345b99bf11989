"""Quick stand-ins for hosts that `make hosts` tries for real."""

import os
import signal

import pytest
from support.callers import script, words
from support.policies import hit_names
from support.programs import misbehave

from governor import Outcome

# Fails prlimit(_, RLIMIT_LOCKS, new, _) with EPERM, in this process and all that it starts.
REFUSE_THE_MARK = """
    import ctypes, struct
    prlimit = {"x86_64": 302, "aarch64": 261}[os.uname().machine]
    steps = [(0x20, 0, 0, 0), (0x15, 0, 5, prlimit), (0x20, 0, 0, 24), (0x15, 0, 3, 10), (0x20, 0, 0, 32)]
    steps += [(0x15, 1, 0, 0), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)]
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    libc, zero = ctypes.CDLL(None), ctypes.c_long(0)
    assert libc.prctl(38, ctypes.c_long(1), zero, zero, zero) == 0
    assert libc.prctl(22, ctypes.c_long(2), struct.pack("HP", len(steps), ctypes.addressof(program))) == 0
"""


def test_runs_and_sandboxes_start_where_the_mark_is_refused():
    caller = script(f"""{REFUSE_THE_MARK}
    from governor import Sandbox
    print(run_sandboxed(["bash", "-c", "ulimit -Sx 5 || exit 3"]).exit_code)
    with Sandbox(SandboxPolicy()) as box:
        print(box.run("sleep 60 & exit 4").exit_code, box.run("sleep 60", timeout=0.1).outcome.value)
    """)
    assert words(caller, "portable") == ["3", "4", "wall_time"]


@pytest.mark.root
@pytest.mark.backends("cgroup", "systemd")
@pytest.mark.parametrize("note", ["user.oomd_ooms", "user.oomd_kill", None])
def test_a_kill_that_systemd_oomd_has_noted_is_the_hosts_doing(start, backend, note):
    agent = start(misbehave("sleep 200"))
    if note:
        os.setxattr(agent.cgroup + "/agent" * (backend == "systemd"), note, b"1")
    os.kill(agent.pid, signal.SIGKILL)
    result = agent.wait()
    expected = (Outcome.CROWDED_OUT, True, {("memory", "host")}) if note else (Outcome.SIGNALED, False, set())
    assert (result.outcome, result.retryable, hit_names(result)) == expected
