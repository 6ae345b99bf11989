"""Ctrl-C at any moment of a call leaves nothing behind: no place in a pool, descriptor, thread, keeper or process."""

import contextlib
import os
import signal
import sys
import threading
from subprocess import PIPE

import pytest
from support import insides, leftovers
from support.callers import script, words
from support.programs import misbehave, sh, survivors
from support.waiting import until

from governor import Pool, Sandbox, SandboxedProcess, SandboxGone, SandboxPolicy, run_sandboxed

POLICY = SandboxPolicy(wall_seconds=90, output_bytes=1000)
# Each call has some thousands of moments. GOVERNOR_TEST_MOMENTS=100000 tries them all.
MOMENTS = int(os.environ.get("GOVERNOR_TEST_MOMENTS", "60"))
ECHO = sh("cat; echo err >&2; : {tag}", tag="")


class CtrlC:
    """Sends us a real SIGINT at the nth of the points where Python runs handlers: into a function, or out of C."""

    def __init__(self, moment):
        self.moment, self.count, self.where = moment, 0, None

    def __call__(self, frame, event, argument):
        code = frame.f_code
        # No code can guard a context manager's first instruction, nor ours here. A finalizer swallows an interrupt.
        is_entry = event == "call" and code.co_name in ("__enter__", "__exit__")
        is_unguardable = (frame.f_back if is_entry else frame).f_code.co_filename == __file__
        if event in ("call", "c_return") and not is_unguardable and "weakref" not in code.co_filename:
            self.count += 1
            if self.count == self.moment:
                self.where = f"{code.co_filename}:{frame.f_lineno}"
                signal.raise_signal(signal.SIGINT)

    def during(self, call):
        was_raised = False
        sys.setprofile(self)
        try:
            call()
        except KeyboardInterrupt:
            was_raised = True
        finally:
            sys.setprofile(None)
        assert was_raised == bool(self.where), f"the interrupt at {self.where} was lost"
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler, self.where


def held(box):
    """What this process holds, but for its spare keepers and connections, which an interrupt uses up."""
    spares = insides.spare_connection_count(box)
    return len(os.listdir("/proc/self/fd")) - spares, threading.active_count(), insides.busy_keeper_count()


def interrupt_everywhere(call, box=None):
    call()
    (whole := CtrlC(0)).during(call)
    before, places = held(box), set()
    for moment in range(1, whole.count, max(1, whole.count // MOMENTS)):
        (interrupt := CtrlC(moment)).during(call)
        places.add(interrupt.where)
        try:
            until(lambda: all(now <= then for now, then in zip(held(box), before, strict=True)), 20)
        except AssertionError:
            pytest.fail(f"{before} grew to {held(box)} after an interrupt at {interrupt.where}")
    assert len(places) > 20
    call()  # A pool of one would keep this waiting if a place had leaked.
    until(lambda: not survivors())


@pytest.fixture(params=[False, True], ids=["own queue", "shared queue"])
def pool(request, name):
    return Pool(name, max_running=1, shared_queue=request.param)


def test_a_run(pool):
    def call():
        assert run_sandboxed(ECHO, POLICY, stdin="in", pool=pool, on_output=print, backend="portable").stdout == b"in"

    interrupt_everywhere(call)
    until(lambda: len(leftovers.helpers("governor-keeper")) <= insides.template_count())


def test_a_handle(name):
    options = {"stdin": PIPE, "pool": Pool(name, max_running=1), "on_event": print, "backend": "portable"}

    def call():
        with SandboxedProcess(ECHO, POLICY, **options) as process:
            process.usage()
            assert process.communicate("in").stdout == b"in"

    interrupt_everywhere(call)


def test_opening_and_closing_a_sandbox(name):
    def call():
        with Sandbox(POLICY, pool=Pool(name, max_running=1), backend="portable"):
            pass

    interrupt_everywhere(call)


def test_finding_that_a_sandbox_has_ended():
    def call():
        with Sandbox(POLICY, backend="portable") as box:
            profile = sys.getprofile()
            sys.setprofile(None)
            Sandbox.attach(box.id).close()
            sys.setprofile(profile)
            with contextlib.suppress(SandboxGone):
                box.usage()

    interrupt_everywhere(call)


def use_run(box):
    assert box.run(ECHO, stdin="in", on_output=print).stdout == b"in"


def use_start(box):
    with box.start(misbehave("say up sleep 200")) as process:
        assert process.stdout.readline() == b"up\n"


def use_files(box):
    box.write("file", "in")
    assert box.read("file") == b"in"


def use_shell(box):
    assert box.shell().run("cd /").ok


@pytest.mark.parametrize("use", [use_run, use_start, use_files, use_shell])
def test_the_use_of_a_sandbox(use):
    with Sandbox(POLICY, backend="portable") as box:
        interrupt_everywhere(lambda: use(box), box)


def test_a_callback_that_never_returns_can_be_interrupted():
    def hang(stream, data):
        signal.raise_signal(signal.SIGINT)
        pytest.fail("the interrupt was held back")

    with pytest.raises(KeyboardInterrupt):
        run_sandboxed(misbehave("say up sleep 200"), POLICY, on_output=hang, backend="portable")


def test_a_handler_of_the_callers_is_left_in_place():
    def own(number, frame):
        pass

    def set_own(stream, data):
        signal.signal(signal.SIGINT, own)

    try:
        assert run_sandboxed(["echo"], on_output=set_own, backend="portable").ok
        assert signal.getsignal(signal.SIGINT) is own
        assert run_sandboxed(["echo"], on_output=lambda *_: signal.raise_signal(signal.SIGINT), backend="portable").ok
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


RAISING_HANDLER = """
    import random
    from governor import Sandbox
    class Late(TimeoutError): pass
    raised = []
    def on_alarm(*_):
        raised.append(Late())
        raise raised[-1]
    signal.signal(signal.SIGALRM, on_alarm)
    data, policy = os.urandom(1 << 20), SandboxPolicy()
    with Sandbox(policy) as box:
        calls = [
            lambda: box.run(["cat"], stdin=data).stdout,
            lambda: run_sandboxed(["cat"], policy, stdin=data).stdout,
            lambda: box.run(["cat"], stdin=data, on_output=lambda *_: None).stdout,
        ]
        for call in calls: call()
        random.seed(1)
        for number in range(150):
            count = len(raised)
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 0.006))
                output = calls[number % 3]()
                signal.setitimer(signal.ITIMER_REAL, 0)
                assert output == data and len(raised) == count
            except Late as error:
                assert error is raised[-1]
        assert signal.getsignal(signal.SIGALRM) is on_alarm
        print(len(raised), sum("pipe" in os.path.realpath(f"/proc/self/fd/{fd}") for fd in range(3, 500)))
"""


def test_what_a_signal_handler_raises_passes_on_unchanged():
    times_raised, pipes_left = map(int, words(script(RAISING_HANDLER), "portable"))
    assert times_raised > 10 and pipes_left == 0


TRACEBACK_ON_SIGTERM = """
    import faulthandler
    handled = []
    signal.signal(signal.SIGTERM, lambda *_: handled.append(True))
    faulthandler.register(signal.SIGTERM, file=sys.stdout, all_threads=False, chain={chain})
    run_sandboxed(["echo"], on_output=lambda *_: signal.raise_signal(signal.SIGTERM))
    signal.raise_signal(signal.SIGTERM)
    print(len(handled))
"""


@pytest.mark.parametrize(("chain", "times_handled"), [(True, "2"), (False, "0")])
def test_a_handler_that_was_set_in_c_works_during_a_call_and_after_it(chain, times_handled):
    said = words(script(TRACEBACK_ON_SIGTERM.format(chain=chain)), "portable")
    assert (said.count("Stack"), said[-1]) == (2, times_handled)
