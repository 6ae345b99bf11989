"""The host's own OOM killer, which takes the agent of any session, so these tests have the guest to themselves."""

import os
import signal
from pathlib import Path

import pytest
from support.policies import hit_names
from support.programs import misbehave, sh

from governor import Outcome

pytestmark = [pytest.mark.kernel, pytest.mark.root, pytest.mark.whole_host, pytest.mark.backends("portable")]
HOG = "hog 32 pid sleep 60"


@pytest.mark.parametrize("argv", [misbehave(HOG), sh("{hog}; exit $?", hog=HOG)], ids=["itself", "its child"])
@pytest.mark.parametrize("is_in_a_sandbox", [False, True], ids=["one-off", "sandbox"])
def test_a_run_that_the_host_kills_is_crowded_out_and_one_that_anyone_else_kills_is_not(
    start, open_box, argv, is_in_a_sandbox
):
    begin = open_box().start if is_in_a_sandbox else start
    victim = begin(argv)
    victim.stdout.readline()
    Path("/proc/sysrq-trigger").write_text("f")  # The OOM killer takes one process, as if memory had run out.
    result = victim.wait(60)
    assert (result.outcome, result.retryable) == (Outcome.CROWDED_OUT, True)
    assert hit_names(result) == {("memory", "host")} and "the host ran out of memory" in result.message

    control = begin(argv)
    os.kill(int(control.stdout.readline()), signal.SIGKILL)
    assert control.wait(60).outcome in (Outcome.SIGNALED, Outcome.EXITED)
