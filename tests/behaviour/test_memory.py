import shlex
import shutil
import signal
import subprocess

import pytest
from support.callers import script, words
from support.host import has_multi_gen_lru, scaled
from support.policies import hit_names, strict
from support.programs import GIB, MIB, misbehave, sh

from governor import SANDBOX_DEFAULT, Outcome, SandboxKilled

LIMIT = 24 * MIB
HOG = "hog 48 sleep 60"
KERNEL = pytest.mark.backends("cgroup", "systemd")


@pytest.mark.verdict
@pytest.mark.also_in_guest
def test_children_share_one_memory_limit(run, layer):
    assert run(misbehave("children 8 hog 8 sleep 60"), layer, memory_bytes=LIMIT).outcome is Outcome.MEMORY
    assert run(misbehave("children 2 hog 8 sleep 0.3"), layer, memory_bytes=LIMIT).ok


@pytest.mark.verdict
def test_a_memory_verdict_tells_the_whole_story(run, backend):
    result = run(misbehave(f"say before {HOG}"), memory_bytes=LIMIT)
    assert (result.outcome, result.exit_code, result.rlimit_hit) == (Outcome.MEMORY, -signal.SIGKILL, "memory")
    assert (result.killed, result.timed_out, result.retryable, result.ok) == (True, False, False, False)
    assert result.stdout == b"before\n"
    assert "memory" in result.message and "24 MiB" in result.message
    assert hit_names(result) == {("memory", "agent")}
    assert 0 <= result.hits[0].at_s <= result.duration_s
    assert result.usage.memory_peak_bytes >= LIMIT * 0.9
    assert result.backend == backend
    assert result.enforced["memory_bytes"] == ("watchdog" if backend == "portable" else "cgroup")
    with pytest.raises(SandboxKilled) as raised:
        result.raise_if_killed()
    assert raised.value.result is result


@pytest.mark.verdict
def test_a_shell_cannot_hide_the_kill(run):
    result = run(sh("{hog}; true", hog=HOG), memory_bytes=LIMIT)
    assert (result.outcome, result.exit_code) == (Outcome.MEMORY, -signal.SIGKILL)
    assert run(sh("{hog}; true", hog="hog 8"), memory_bytes=LIMIT).ok


@pytest.mark.verdict
def test_a_hog_that_dies_at_once_is_named_every_time(run):
    count = scaled(100, 20)
    assert [run(misbehave("hog 8 sleep 60"), memory_bytes=2 * MIB).outcome for _ in range(count)] == ["memory"] * count


@pytest.mark.verdict
@pytest.mark.parametrize(
    ("line", "outcome", "exit_code"),
    [("exit 137", "exited", 137), ("kill -9 $$", "signaled", -9), ("echo MemoryError >&2; exit 1", "exited", 1)],
    ids=["137", "sigkill", "says-so"],
)
def test_what_only_looks_like_running_out_of_memory_is_not(run, line, outcome, exit_code):
    result = run(sh(line), memory_bytes=LIMIT)
    assert (result.outcome, result.exit_code, result.killed) == (outcome, exit_code, exit_code < 0)
    assert not result.hits and result.rlimit_hit is None and not result.retryable


@KERNEL
@pytest.mark.swap
@pytest.mark.verdict
def test_a_hog_dies_rather_than_swaps(run):
    assert run(misbehave("hog 20"), memory_bytes=16 * MIB).outcome is Outcome.MEMORY
    assert run(misbehave("hog 20"), memory_bytes=16 * MIB, swap_bytes=128 * MIB).ok


@pytest.mark.verdict
def test_page_cache_is_not_a_memory_failure(run, on_disk):
    result = run(sh("{write} && cat * >/dev/null", write="files . 1 61440"), memory_bytes=12 * MIB, cwd=on_disk)
    if result.outcome is Outcome.MEMORY and result.enforced["memory_bytes"] == "cgroup" and has_multi_gen_lru():
        pytest.xfail("This kernel killed a writer of dirty pages, as it also does under plain systemd-run.")
    assert result.ok and not result.hits
    assert run(misbehave("hog 60 sleep 60"), memory_bytes=12 * MIB).outcome is Outcome.MEMORY


@pytest.mark.also_in_guest
def test_pages_shared_after_a_fork_count_once(run):
    assert run(misbehave("hog 12 children 8 sleep 1"), memory_bytes=LIMIT).ok


def test_reserved_address_space_is_not_memory(run):
    assert run(misbehave("reserve 64"), SANDBOX_DEFAULT).ok
    refused = run(misbehave("reserve 64"), SANDBOX_DEFAULT, address_space_bytes=2 * GIB)
    assert refused.exit_code == 1 and refused.enforced["address_space_bytes"] == "rlimit"


@pytest.fixture
def runtime(request, tmp_path):
    if request.param == "node":
        return ["node", "-e", "new WebAssembly.Memory({initial: 1})"]
    if request.param == "java":
        return [shutil.which("java") or pytest.skip("java is not installed"), "-version"]
    compiler = ["cc", "-fsanitize=address", "-o", tmp_path / "asan", "-xc", "-"]
    subprocess.run(compiler, input=b"int main(void) { return 0; }", check=True)
    return [str(tmp_path / "asan")]


@pytest.mark.parametrize(
    "runtime", ["node", *(pytest.param(name, marks=pytest.mark.native) for name in ("java", "asan"))], indirect=True
)
@pytest.mark.slow_in_guest
def test_runtimes_that_reserve_gigabytes_run_under_the_default_profile(run, runtime, tmp_path):
    result = run(runtime, SANDBOX_DEFAULT)
    assert result.ok, result.stderr
    assert not run(runtime, SANDBOX_DEFAULT, address_space_bytes=GIB, cwd=tmp_path).ok


@pytest.mark.verdict
def test_under_a_tiny_limit_the_victim_is_the_agent(run, layer):
    assert run(misbehave("hog 16 sleep 60"), layer, memory_bytes=4 * MIB).outcome is Outcome.MEMORY
    assert run(misbehave("hog 1 sleep 0.2"), layer, memory_bytes=4 * MIB).ok


@KERNEL
@pytest.mark.verdict
def test_the_limit_holds_from_the_first_instruction(run):
    result = run(misbehave("hog 8 say escaped"), memory_bytes=4 * MIB)
    assert (result.outcome, result.stdout) == (Outcome.MEMORY, b"")
    assert run(misbehave("hog 8 say escaped")).stdout == b"escaped\n"


@pytest.mark.verdict
def test_survivors_go_on_when_memory_is_not_in_kill_on(run):
    result = run(sh("{hog}; echo survived", hog=HOG), memory_bytes=LIMIT, kill_on=())
    assert result.ok and result.stdout == b"survived\n"
    assert hit_names(result) == {("memory", "agent")}


@pytest.mark.slow_in_guest
def test_an_agent_outlives_its_command_even_if_it_is_the_largest_process(run, backend):
    """The agent holds 24 MiB. Its command is a dozen processes of half that, of which it waits for one to be killed."""
    # With a cgroup, Governor has to see the command before the kernel chooses.
    is_seen = "true" if backend == "portable" else "grep -q 1000 /proc/self/oom_score_adj"
    build = "for i in $(seq 12); do ({hog} || echo killed) & done"
    command = shlex.join(sh(f"until {is_seen}; do sleep 0.05; done; {build}", hog="hog 12 sleep 200"))
    agent = sh(
        "f=$(mktemp -u); mkfifo $f; exec 3<>$f; rm $f; "
        f"{{agent}} <&3 | (read _; (setsid {command} &) | head -n1; echo >&3; cat)",
        agent="hog 24 say ready read say alive",
    )
    result = run(agent, memory_bytes=96 * MIB, kill_on=())
    assert result.ok and result.stdout == b"killed\nalive\n"
    assert hit_names(result) == {("memory", "agent")} and "a process was killed for lack of memory" in result.message


def test_the_peak_is_reported_for_a_run_that_passes(run):
    peak_bytes = run(misbehave("hog 17 sleep 1.5"), memory_bytes=LIMIT).usage.memory_peak_bytes
    assert 16 * MIB <= peak_bytes < LIMIT


def test_a_host_short_of_memory_takes_the_agent_first(run):
    with open("/proc/self/oom_score_adj") as own:
        assert int(run(["cat", "/proc/self/oom_score_adj"], memory_bytes=LIMIT).stdout) > int(own.read())


@pytest.mark.backends("portable")
def test_memory_counts_after_the_main_thread_has_exited(run):
    code = (
        "import ctypes, os, threading, time\n"
        "def hog(): time.sleep(0.3); data = b'x' * 10**8; time.sleep(1); os._exit(0)\n"
        "threading.Thread(target=hog).start(); ctypes.CDLL(None).pthread_exit(0)"
    )
    assert run(["/usr/bin/python3", "-c", code], memory_bytes=64 * MIB).outcome is Outcome.MEMORY
    assert run(["/usr/bin/python3", "-c", code], memory_bytes=256 * MIB).ok


@pytest.mark.backends("portable")
def test_empty_files_in_a_private_tmpfs_count_as_memory(run):
    assert run(misbehave("files /tmp 20000 0 sleep 60"), strict(), memory_bytes=8 * MIB).outcome is Outcome.MEMORY
    assert run(misbehave("files /tmp 20000 0 sleep 0.3"), strict(), memory_bytes=64 * MIB).ok


@pytest.mark.backends("portable")
@pytest.mark.parametrize(
    ("script", "outcome"), [("hog 32", "memory"), ("files . 1 4096", "disk"), ("hog 1", "wall_time")]
)
def test_a_tree_that_slept_for_long_is_still_watched_when_it_wakes(run, on_disk, script, outcome):
    limits = {"memory_bytes": 16 * MIB, "write_bytes": MIB, "wall_seconds": 6}
    result = run(misbehave(f"sleep 2.5 {script} sleep 60"), cwd=on_disk, **limits)
    assert (result.outcome, result.killed) == (outcome, True)


@KERNEL
@pytest.mark.root
@pytest.mark.verdict
def test_a_small_program_that_fills_memory_before_its_starter_runs_again_is_the_one_killed(backend):
    code = """
        from governor import SANDBOX_STRICT

        # On one core and first in, first out, a program runs on until it blocks, as it may on a busy host.
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
        policy = SANDBOX_STRICT.replace(memory_bytes="24M", tmp_bytes="64M")
        for count in (1, 48):  # The first run also reads dd from the disk, which would block the second.
            print(run_sandboxed(["dd", "if=/dev/zero", "of=/tmp/full", "bs=1M", f"count={count}"], policy).outcome)
    """
    assert words(script(code), backend) == ["exited", "memory"]
