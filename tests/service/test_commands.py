import os
import pty
import re
import signal
import subprocess
import termios
import time

import pytest
from support.callers import GOVERNOR, script
from support.programs import MIB, misbehave
from support.waiting import until

from governor import Pool
from governor.cli import main
from service.agents import AWKWARD, AWKWARD_SPELT, fail_to_start, is_gone, keeper_of, orphans, waiting
from service.records import append, hit, record
from service.scraping import serving

portable = pytest.mark.backends("portable")


def test_an_operator_sees_a_run_and_stops_it_with_its_grace(start, cli):
    target = waiting(start, "trap hog 20", agent=AWKWARD, memory_bytes=64 * MIB, grace_seconds=60)
    other = waiting(start, agent="other")
    (listed,) = cli("ps", "--agent", AWKWARD, "--json").json
    assert (listed["run_id"], listed["agent"], listed["state"]) == (target.run_id, AWKWARD, "running")
    assert 20 * MIB <= listed["memory_bytes"] < 30 * MIB
    assert re.search(rf"{target.run_id} .* running +2\d(\.\d)? MiB / 64 MiB", cli("ps").out)
    live = [cli(*words).out for words in (["ps"], ["top", "--interval", "50ms"], ["show", target.run_id[:8]])]

    killed = cli("kill", target.run_id[:8])
    result = target.communicate()
    assert (killed.status, result.outcome, result.stdout) == (0, "cancelled", b"term\n")
    assert "governor kill" in result.message
    assert other.poll() is None
    assert "has ended already" in cli("kill", target.run_id).err
    for text in (
        *live,
        killed.out,
        cli("history").out,
        cli("history", "--summary").out,
        cli("show", target.run_id).out,
    ):
        assert AWKWARD_SPELT in text
        assert "\x1b" not in text


def test_agents_of_one_group_are_listed_together_and_selected_by_its_name_with_a_slash(start, cli):
    agents = ["shop/web", "shopping", "shop/db"]
    for agent in agents:
        waiting(start, agent=agent)
    assert re.findall(r" (shop\S*) ", cli("ps").out) == ["shop/web", "shop/db", "shopping"]
    assert [run["agent"] for run in cli("ps", "--agent", "shop/", "--json").json] == ["shop/web", "shop/db"]
    assert cli("ps", "--agent", "shop", "--json").json == []


def test_pause_freezes_a_run_and_resume_lets_it_go_on(start, cli):
    process = waiting(start, then="exit 3", agent="a")
    assert cli("pause", "--agent", "a").status == 0
    assert cli("show", process.run_id, "--json").json["state"] == "paused"
    process.stdin.close()
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.3)
    assert cli("resume", process.run_id).status == 0
    assert process.wait().exit_code == 3


def test_set_changes_the_limit_that_is_enforced(start, cli):
    lowered = waiting(start, then="hog 60 sleep 60", memory_bytes=128 * MIB)
    raised = waiting(start, then="hog 60 sleep 0.3", memory_bytes=32 * MIB)
    assert "memory_bytes 128 MiB -> 32 MiB" in cli("set", lowered.run_id, "--memory", "32M").out
    assert cli("set", raised.run_id, "--memory", "128M", "--json").json[0]["limits"]["memory_bytes"] == 128 * MIB
    assert (lowered.communicate().outcome, raised.communicate().outcome) == ("memory", "exited")


def test_a_pool_is_seen_and_all_its_runs_are_killed_at_once(start, cli):
    with Pool(f"p/../$-%n{os.getpid()}", memory_bytes=256 * MIB) as pool:
        inside = [waiting(start, "trap hog 10", pool=pool, memory_bytes=32 * MIB) for _ in range(2)]
        outside = waiting(start, "hog 30")
        top = cli("top", "--interval", "50ms").out
        assert re.search(rf"{re.escape(pool.name)} +2 +2\d(\.\d)? MiB / 256 MiB", top), top
        killed = cli("kill", "--pool", pool.name, "--now", "--json").json
        assert {run["run_id"] for run in killed} == {process.run_id for process in inside}
        assert [(r.outcome, r.stdout) for r in (process.communicate() for process in inside)] == [
            ("cancelled", b"")
        ] * 2
        assert outside.poll() is None


@portable
def test_a_long_grace_can_be_left_with_ctrl_c_and_cut_short_with_now(start, cli):
    def heed_ctrl_c():  # a shell starts background jobs with it ignored
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    process = waiting(start, "ignore 15", grace_seconds=600)
    with subprocess.Popen([*GOVERNOR, "kill", process.run_id], preexec_fn=heed_ctrl_c) as patient:
        until(lambda: cli("ps", "--json").json[0]["state"] == "ending")
        patient.send_signal(signal.SIGINT)
        assert patient.wait(30) == 130
    assert process.poll() is None
    assert cli("kill", "--now", process.run_id).status == 0
    assert process.wait(30).outcome == "cancelled"


@portable
def test_a_vague_or_wrong_command_changes_nothing(start, cli):
    process = waiting(start, agent="a")
    for words, said in (
        (["kill"], "Say which runs"),
        (["kill", ""], "id is empty"),
        (["kill", "--agent", ""], "No live run has the agent ''"),
        (["kill", "zz"], "No live run has the id 'zz'"),
        (["kill", process.run_id, "--agent", "b"], "and the agent 'b'"),
        (["set", process.run_id], "Say what to change"),
        (["set", process.run_id, "--timeout", "1ms", "--memory", "lots"], "--memory: 'lots' is not a size"),
        (["show", "zz"], "No run has the id"),
        (["history", "--outcome", "oom"], "Did you mean memory?"),
        (["history", "--since", "01/02/2026"], "is not a time"),
        (["history", "--since", "1h", "--until", "2h"], "Swap them"),
        (["top", "--interval", "0"], "--interval must be"),
        (["serve", "--listen", "localhost"], "is not an address"),
    ):
        answer = cli(*words)
        assert (answer.status, answer.out) == (1, "")
        assert said in answer.err
    assert process.poll() is None


def test_a_prefix_must_be_unique(cli):
    append(record(run_id="abc111", agent="one"), record(run_id="abc222", agent="two"))
    assert "abc111 (one), abc222 (two)" in cli("show", "abc").err
    assert cli("show", "ABC2", "--json").json["agent"] == "two"


@portable
def test_a_run_whose_keeper_is_stopped_is_listed_without_figures(start, cli):
    keeper = keeper_of(waiting(start, memory_bytes=64 * MIB))
    os.kill(keeper, signal.SIGSTOP)
    try:
        assert re.search(r"unknown +- / 64 MiB", cli("ps").out)
    finally:
        os.kill(keeper, signal.SIGCONT)


@portable
@pytest.mark.root
@pytest.mark.also_in_guest
def test_one_user_cannot_stop_anothers_run(start, cli, state):
    process = waiting(start)
    state.parent.chmod(0o755)  # so that only Governor's own folder is in the way
    assert cli("pause", process.run_id).status == 0  # this also imports all that the child needs

    def as_nobody(attempt):
        if not (pid := os.fork()):
            try:
                os.setuid(65534)
                os._exit(attempt())
            except PermissionError:
                os._exit(13)
            finally:
                os._exit(99)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    assert as_nobody(lambda: main(["kill", "--now", process.run_id])) == 1
    assert as_nobody(lambda: len(os.listdir(state / "live"))) == 13
    assert process.poll() is None
    assert cli("kill", "--now", process.run_id).status == 0
    assert process.wait().outcome == "cancelled"


@portable
def test_top_puts_the_busiest_first(start, cli):
    waiting(start, "hog 30", agent="large")
    start(misbehave("spin 60"), agent="busy")
    busy, large = cli("top", "--json", "--interval", "500ms").json
    assert (busy["agent"], large["cpu_cores_used"]) == ("busy", pytest.approx(0, abs=0.05))
    assert 0 < busy["cpu_cores_used"] < 1.5
    assert cli("top", "--json", "--interval", "50ms", "--sort", "memory").json[0]["agent"] == "large"


@portable
def test_top_fits_a_terminal_and_gives_it_back(start):
    process = waiting(start, agent="x" * 200, memory_bytes=64 * MIB)
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    os.set_blocking(ours, False)
    before, seen = termios.tcgetattr(theirs), bytearray()
    env = {name: value for name, value in os.environ.items() if name != "COLUMNS"} | {"TERM": "xterm"}
    with open(ours, "r+b", 0) as screen, open(theirs) as terminal:
        top = subprocess.Popen([*GOVERNOR, "top"], stdin=terminal, stdout=terminal, env=env)
        try:
            until(lambda: seen.extend(screen.read() or b"") or b"/ 64 MiB" in seen)
            screen.write(b"q")
            until(lambda: not screen.read() and top.poll() is not None)
        finally:
            top.kill()
        assert (top.wait(), termios.tcgetattr(terminal)) == (0, before)
    row = next(line for line in seen.decode().splitlines() if process.run_id[:8] in line)
    assert len(re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", row)) <= 80


@portable
def test_history_lists_a_run_that_could_not_start(run, cli):
    fail_to_start()
    run(misbehave("exit 0"))
    (failure,) = cli("history", "--outcome", "not_started", "--json").json
    assert (failure["agent"], failure["outcome"]) == ("misplaced", None)
    assert failure["error"] in cli("history").out


def test_history_filters_by_agent_pool_outcome_and_time(cli):
    now = time.time()
    append(
        record(run_id="1", agent="a", started_at=now - 9000),
        record(run_id="2", agent="b", started_at=now - 9000, duration_s=8000, outcome="wall_time"),
        record(run_id="3", agent="a", started_at=now - 60, outcome="memory", pool="p"),
    )
    hour_ago = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(now - 3600))
    for options, wanted in {
        "": "123",
        "--agent a": "13",
        "--pool p": "3",
        "--outcome memory,wall_time": "23",
        "--since 1h": "23",
        f"--until {hour_ago}": "12",
        f"--since @{now - 100}": "3",
        "--agent a --outcome exited --since 1h": "",
        "-n 2": "23",
    }.items():
        assert "".join(run["run_id"] for run in cli("history", "--json", *options.split()).json) == wanted, options


def test_history_sums_up_use_beside_the_limits(cli):
    limits = {"memory_bytes": 100 * MIB}
    append(*(record({"memory_peak_bytes": mib * MIB}, limits=limits) for mib in range(1, 100)))
    append(record({"memory_peak_bytes": 100 * MIB}, limits=limits, outcome="memory", hits=[hit("memory", 3)]))
    (summary,) = cli("history", "--summary", "--json").json
    assert (summary["runs"], summary["outcomes"]) == (100, {"exited": 99, "memory": 1})
    spread = {"median": 50 * MIB, "p95": 95 * MIB, "max": 100 * MIB, "limit": 100 * MIB, "runs_at_limit": 1}
    assert (summary["use"]["memory"], summary["use"]["disk"]["max"]) == (spread, None)
    assert re.search(r"memory_bytes +50 MiB +95 MiB +100 MiB +100 MiB +1\n", cli("history", "--summary").out)
    assert re.search(r"latest 20 of 100.*\na +100 +100 MiB / 100 MiB", cli("history").out, re.DOTALL)


def test_looking_at_an_unused_host_creates_nothing(cli, state):
    assert [cli(command, "--json").json for command in ("ps", "top", "history")] == [[]] * 3
    assert [cli(command).status for command in ("ps", "top", "history")] == [0] * 3
    assert not state.exists()


@portable
def test_a_lost_run_shows_at_once_and_kill_ends_what_is_left(start, cli, backend):
    bystander = waiting(start)
    (left,) = orphans(backend)
    assert [(run["run_id"], run["state"]) for run in cli("ps", "--json").json] == [
        (bystander.run_id, "running"),
        (left["run_id"], "lost"),
    ]
    assert [run["outcome"] for run in cli("history", "--json").json] == ["lost"]
    assert cli("show", left["run_id"], "--json").json["outcome"] == "lost"
    assert "its keeper has died" in cli("pause", left["run_id"]).err
    assert not is_gone(left["orphan_pid"])

    assert cli("kill", left["run_id"]).status == 0
    assert is_gone(left["orphan_pid"])
    assert [run["run_id"] for run in cli("ps", "--json").json] == [bystander.run_id]
    assert [run["outcome"] for run in cli("history", "--json").json] == ["lost"]


@pytest.mark.backends("portable", "systemd")
def test_a_units_name_stands_for_its_run(start, cli):
    process, other = waiting(start), waiting(start)
    unit = process.unit or f"governor-{process.run_id}.scope"
    for word in (unit, unit.removesuffix(".scope"), process.cgroup or f"/governor.slice/{unit}/agent"):
        assert cli("show", word, "--json").json["run_id"] == process.run_id
    assert cli("kill", unit).status == 0
    assert (cli("show", unit, "--json").json["outcome"], other.poll()) == ("cancelled", None)


@portable
def test_ps_top_and_the_metrics_show_who_waits_in_a_pools_queue(start, cli, spawn):
    code = """
        from governor import Pool
        with Pool("evals", max_running=1, shared_queue=True) as pool:
            SandboxedProcess(misbehave("say ready sleep 120"), SandboxPolicy(), pool=pool, stdout=sys.stdout).wait()
    """
    with serving() as service:
        first = spawn(script(code), "portable")
        assert first.stdout.readline() == "ready\n"
        assert service.scrape()("pool_waiting", pool="evals") == 0
        second = spawn(script(code), "portable")
        running, waiter = until(lambda: len(runs := cli("ps", "--json").json) == 2 and runs)
        assert (waiter["state"], waiter["pool"], waiter["caller_pid"]) == ("waiting", "evals", second.pid)
        assert {"run_id", "agent", "backend", "started_at", "command", "limits"} <= waiter.keys() & running.keys()
        assert re.search(r"evals +waiting \d+ s", cli("ps").out)
        top = cli("top", "--interval", "50ms").out
        assert "1 live run, 1 waiting" in top and re.search(r"evals +1 .* 1 for up to \d+ s", top), top
        metrics = service.scrape()
        assert (metrics("pool_waiting", pool="evals"), metrics("runs_active")) == (1, 1)

        assert [run["run_id"] for run in cli("kill", "--pool", "evals", "--json").json] == [running["run_id"]]
        assert second.stdout.readline() == "ready\n"
        assert [run["state"] for run in cli("ps", "--json").json] == ["running"]
        assert service.scrape()("pool_waiting", pool="evals") == 0


@portable
def test_a_tilde_in_the_state_folders_variable_is_the_home(run, cli, monkeypatch, state):
    monkeypatch.chdir(state.parent)
    monkeypatch.setenv("HOME", str(state.parent))
    monkeypatch.setenv("GOVERNOR_STATE_DIR", "~/kept")
    run(misbehave("exit 0"))
    assert (len(cli("history", "--json").json), os.listdir()) == (1, ["kept"])
