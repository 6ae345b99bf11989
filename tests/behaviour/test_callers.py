"""Callers that are hard to serve, and callers that die."""

import os
import signal

import psutil
import pytest
from support.callers import script, words
from support.host import scaled
from support.leftovers import is_dead, remains
from support.programs import survivors
from support.waiting import until

pytestmark = pytest.mark.slow_in_guest

TWO_RUNS = """
def two_runs():
    hog = run_sandboxed(misbehave("hog 16 sleep 60"), SandboxPolicy(memory_bytes=8 << 20, wall_seconds=60))
    plain = run_sandboxed(misbehave("say hello exit 3"))
    os.write(1, f"{hog.outcome.value}/{plain.exit_code}/{plain.stdout.decode()}".encode())
"""
RIGHT = "memory/3/hello"
BUSY_THREADS = """
import threading
sys.setswitchinterval(0.0005)  # At the default, each system call of any thread would wait a third of a second.
go, done = threading.Event(), []
def spin():
    go.wait()
    while not done: pass
for _ in range(int(os.environ["THREADS"])): threading.Thread(target=spin, daemon=True).start()
go.set()
two_runs()
done.append(True)
"""
MANY_THREADS = """
import threading
threads = [threading.Thread(target=two_runs) for _ in range(4)]
for thread in threads: thread.start()
for thread in threads: thread.join()
"""
IGNORES_SIGCHLD = """
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
two_runs()
"""
FORKS = """
two_runs()
child = os.fork()
two_runs()
if child == 0: sys.exit()
os.waitpid(child, 0)
two_runs()
"""
CLOSED_STDIN = """
os.close(0)
two_runs()
"""


@pytest.mark.parametrize(
    ("habit", "times"),
    [(BUSY_THREADS, 1), (MANY_THREADS, 4), (IGNORES_SIGCHLD, 1), (FORKS, 4), (CLOSED_STDIN, 1)],
    ids=["busy-threads", "many-threads", "ignores-sigchld", "forks", "closed-stdin"],
)
@pytest.mark.slow_in_guest
def test_an_awkward_caller_gets_the_right_results(backend, habit, times):
    assert words(script(TWO_RUNS + habit), backend, env={"THREADS": scaled(64, 4)}) == [RIGHT] * times


def test_a_fork_that_exits_does_not_end_its_parents_run(backend):
    caller = script("""
        with SandboxedProcess(["cat"], SandboxPolicy(wall_seconds=60), stdin=PIPE, stdout=PIPE) as agent:
            if (child := os.fork()) == 0:
                sys.exit()
            os.waitpid(child, 0)
            result = agent.communicate(b"alive")
        print(result.outcome.value, result.stdout.decode())
    """)
    assert words(caller, backend) == ["exited", "alive"]


@pytest.mark.backends("portable")
def test_a_fork_that_lives_on_does_not_hold_an_agents_input_open(backend):
    caller = script("""
        import multiprocessing
        with SandboxedProcess(["cat"], SandboxPolicy(wall_seconds=20), stdin=PIPE, stdout=PIPE) as agent:
            if (child := os.fork()) == 0:
                try:
                    agent.wait(20)
                except ChildProcessError:
                    os._exit(7)
            with multiprocessing.get_context("fork").Pool(1):
                print(agent.communicate(b"x").outcome.value, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """)
    assert words(caller, backend) == ["exited", "7"]


@pytest.mark.root
def test_a_caller_that_drops_root_does_not_run_agents_as_root():
    caller = script("""
        print(run_sandboxed(["id", "-u"], cwd="/").stdout.decode())
        os.setgid(65534)
        os.setuid(65534)
        try:
            print(run_sandboxed(["id", "-u"], cwd="/").stdout.decode())
        except SandboxNotAvailable:  # The interpreter may lie where only root can read.
            print(65534 if not os.access(sys.executable, os.X_OK) else "refused")
    """)
    assert words(caller, "portable") == ["0", "65534"]


@pytest.mark.parametrize("death", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda death: death.name)
def test_the_tree_goes_with_its_caller(backend, spawn, death):
    code = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        run_sandboxed(misbehave("ignore 15 ignore 1 storm 2 pid sleep 200"), SandboxPolicy(grace_seconds=0.2),
                      stdout=None)
    """
    caller = spawn(script(code), backend)
    assert caller.stdout.readline() == "2\n"
    pid = int(caller.stdout.readline())
    run_id = "portable has no cgroup" if backend == "portable" else _run_id_of(pid)
    assert len(remains(backend, run_id)) >= (3 if backend == "portable" else 4)
    # The whole group, as a terminal's Ctrl-C and a job runner's kill do.
    os.killpg(caller.pid, death)
    assert caller.wait() == -death
    until(lambda: not remains(backend, run_id))


def _run_id_of(pid):
    with open(f"/proc/{pid}/cgroup") as membership:
        return membership.read().strip().rpartition("/governor-")[2].partition(".scope")[0]


@pytest.mark.also_in_guest
def test_a_fork_of_a_dead_caller_keeps_neither_the_run_nor_the_helpers_alive(backend, spawn):
    code = """
        agent = SandboxedProcess(misbehave("sleep 200"), SandboxPolicy())
        if os.fork() == 0:
            sys.stdin.read()
            os._exit(0)
        print(agent.run_id, agent.pid, flush=True)
        agent.wait()
    """
    caller = spawn(script(code), backend)
    run_id, pid = caller.stdout.readline().split()
    helpers = psutil.Process(int(pid)).parents()[:2]
    assert [helper.name() for helper in helpers] == ["governor-keeper", "governor-tmpl"]
    caller.kill()
    until(lambda: not remains(backend, run_id) and all(map(is_dead, helpers)))


def test_the_deadline_holds_while_the_caller_is_stopped(backend, spawn):
    code = """
        agent = SandboxedProcess(misbehave("sleep 200"), SandboxPolicy(wall_seconds=1))
        signal.raise_signal(signal.SIGSTOP)
        print(agent.wait().outcome.value)
    """
    caller = spawn(script(code), backend)
    os.waitid(os.P_PID, caller.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
    until(lambda: not survivors())
    caller.send_signal(signal.SIGCONT)
    assert caller.stdout.read() == "wall_time\n"
