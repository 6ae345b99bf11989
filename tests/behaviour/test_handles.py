import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support import host
from support.leftovers import remains
from support.programs import MIB, misbehave, sh, survivors
from support.waiting import until

from governor import Outcome


def ask(agent, line):
    agent.stdin.write(line.encode() + b"\n")
    agent.stdin.flush()
    return agent.stdout.readline().decode().strip()


def test_a_handle_talks_both_ways_and_gives_one_result(start, layer):
    agent = start(["cat"], layer)
    assert [ask(agent, word) for word in ("one", "two")] == ["one", "two"]
    assert agent.poll() is None
    result = agent.communicate(b"three")
    assert result.ok and (result.stdout, result.run_id) == (b"three", agent.run_id)
    assert agent.poll() == agent.wait() == result


def test_a_handle_says_where_the_agent_is(start, backend):
    agent = start(misbehave("pid read"), memory_bytes=32 * MIB, cpu_cores=0.5)
    assert int(agent.stdout.readline()) == agent.pid
    assert agent.unit == (f"governor-{agent.run_id}.scope" if backend == "systemd" else None)
    if backend == "portable":
        assert agent.cgroup is None
        return
    assert host.cgroup_of(agent.pid).is_relative_to(agent.cgroup)
    limits = [Path(agent.cgroup, file).read_text().split() for file in ("memory.max", "memory.swap.max", "cpu.max")]
    assert limits[:2] == [[str(32 * MIB)], ["0"]]
    assert int(limits[2][0]) * 2 == int(limits[2][1])


def test_a_time_out_leaves_the_agent_running_and_loses_no_output(start):
    agent = start(misbehave("say first raise 19 say second"))
    stat = Path(f"/proc/{agent.pid}/stat")
    until(lambda: ") T " in stat.read_text())
    with pytest.raises(subprocess.TimeoutExpired):
        agent.wait(0.05)
    with pytest.raises(subprocess.TimeoutExpired):
        agent.communicate(timeout=0.2)
    agent.send_signal(signal.SIGCONT)
    assert agent.communicate().stdout == b"first\nsecond\n"


def test_send_signal_reaches_the_main_process_alone(start, layer):
    line = "trap 'echo caught' USR1; {child} & while :; do wait && echo child died; done"
    agent = start(sh(line, child="say up sleep 200"), layer)
    assert agent.stdout.readline() == b"up\n"
    before = survivors()
    agent.send_signal(signal.SIGUSR1)
    assert agent.stdout.readline() == b"caught\n"
    assert survivors() == before


@pytest.mark.verdict
def test_terminate_gives_the_whole_tree_its_grace(start, layer):
    line = "trap '' TERM; {child} & setsid {child}; wait"
    agent = start(sh(line, child="trap say up sleep 200"), layer, grace_seconds=60)
    assert [agent.stdout.readline() for _ in range(2)] == [b"up\n"] * 2
    agent.terminate()
    result = agent.communicate(timeout=30)
    assert (result.outcome, result.exit_code, result.stdout) == (Outcome.CANCELLED, -signal.SIGKILL, b"term\nterm\n")


@pytest.mark.verdict
def test_kill_gives_no_grace_even_after_terminate(start):
    agent = start(misbehave("ignore 15 say up sleep 200"), grace_seconds=200)
    agent.stdout.readline()
    agent.terminate()
    with pytest.raises(subprocess.TimeoutExpired):
        agent.wait(0.2)
    agent.kill()
    result = agent.wait(30)
    assert (result.outcome, result.exit_code) == (Outcome.CANCELLED, -signal.SIGKILL)
    assert result.killed and not result.retryable


def test_a_finished_handle_cannot_touch_the_next_run(start):
    finished = start(["true"])
    result = finished.wait()
    successor = start(["cat"])
    finished.send_signal(signal.SIGKILL)
    finished.terminate()
    finished.kill()
    assert successor.communicate(b"alive").ok
    assert finished.wait() == result and result.ok


def test_an_exception_in_the_block_ends_the_tree(start, backend):
    with pytest.raises(KeyError), start(misbehave("ignore 15 storm 3 sleep 200"), grace_seconds=0.1) as agent:
        agent.stdout.readline()
        raise KeyError
    assert not survivors()
    assert agent.poll().outcome is Outcome.CANCELLED
    until(lambda: not remains(backend, agent.run_id))


def test_a_dev_server_lives_until_its_shells_handle_closes(start):
    server = "import socket; s = socket.create_server(('127.0.0.1', 0)); print(s.getsockname()[1], flush=True)"
    with start(["sh"]) as shell:
        port = int(ask(shell, f'({sys.executable} -S -c "{server}; [s.accept() for _ in range(99)]" &)'))
        for turn in range(5):
            assert ask(shell, f"sleep 0.05; echo {turn}") == str(turn)
            socket.create_connection(("127.0.0.1", port)).close()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


@pytest.mark.also_in_guest
def test_usage_gives_the_figures_so_far(start, on_disk):
    agent = start(misbehave("say up read hog 17 spin 0.3 files . 1 2048 storm 3 read"), cwd=on_disk)
    agent.stdout.readline()
    before = agent.usage()
    assert ask(agent, "go") == "3"
    after = agent.usage()
    assert before.cpu_s < 0.25 < after.cpu_s
    assert before.memory_peak_bytes < 16 * MIB <= after.memory_peak_bytes
    assert before.write_bytes < 2 * MIB <= after.write_bytes
    assert after.tasks_peak == 4


def read_until(terminal, wanted):
    seen = b""
    while wanted not in seen:
        seen += os.read(terminal.fileno(), 1024)
    return seen


def test_a_pty_is_the_agents_controlling_terminal(run, start, layer):
    line = "test -t 0 && test -t 2 && echo has >/dev/tty && read word && echo got $word && exec sleep 60"
    agent = start(sh(line), layer, pty=True)
    assert agent.stderr is None
    read_until(agent.stdout, b"has")
    os.write(agent.stdin.fileno(), b"it\n")
    read_until(agent.stdout, b"got it")
    os.write(agent.stdin.fileno(), b"\x03")
    assert agent.wait(30).exit_code == -signal.SIGINT
    assert run(sh(line), layer).exit_code == 1


@pytest.mark.backends("portable")
@pytest.mark.parametrize("written", [b"", b"open line", b"line\n"])
def test_communicate_ends_a_ptys_input(start, written):
    agent = start(["wc", "-c"], pty=True)
    agent.stdin.write(written)
    agent.stdin.flush()
    assert agent.communicate(timeout=20).stdout.endswith(b"%d\r\n" % len(written))


@pytest.mark.backends("portable")
def test_communicate_times_out_behind_a_full_pipe_and_loses_no_buffered_input(start):
    agent = start(sh("sleep 2; wc -c"))
    agent.stdin.write(bytes(65536))
    agent.stdin.flush()
    agent.stdin.write(b"buffered")
    with pytest.raises(subprocess.TimeoutExpired):
        agent.communicate(b"given", timeout=0.01)
    assert agent.poll() is None
    assert int(agent.communicate().stdout) == 65536 + len("bufferedgiven")


def test_communicate_reads_a_pty_to_its_end(start):
    result = start(["echo", "hello"], pty=True).communicate(timeout=60)
    assert result.ok and result.stdout == b"hello\r\n"


@pytest.mark.backends("portable")
def test_after_a_timeout_the_streams_still_block_and_the_output_outlives_the_block(start):
    agent = start(misbehave("say first sleep 0.5 say second say third sleep 60"))
    with agent:
        with pytest.raises(subprocess.TimeoutExpired):
            agent.communicate(timeout=0)
        assert os.get_blocking(agent.stdout.fileno())
        until(lambda: agent.stdout.readline() == b"second\n")
        assert agent.stdout.peek().startswith(b"third")
    heir = start(misbehave("say heir"))  # it gets the descriptor numbers that were just closed
    heir.wait()
    assert agent.communicate().stdout.endswith(b"third\n")
    assert heir.communicate().stdout == b"heir\n"
