"""A lasting sandbox outlives what its commands do, and leaves nothing behind, however it ends."""

import contextlib
import fcntl
import os
import signal
import threading
from pathlib import Path

import psutil
import pytest
from support import host
from support.callers import script
from support.command import history_folder, keeper_pid, written_records
from support.leftovers import footprint, growth, helpers, remains
from support.policies import strict
from support.programs import MIB, misbehave, survivors
from support.sandboxes import SERVER, answers, folders_of, is_alive, line
from support.waiting import until

from governor import Outcome, Sandbox, SandboxGone, SandboxPolicy


def keeper_of(box):
    return psutil.Process(keeper_pid(box.id))


def nothing_is_left(backend, box_id):
    return not remains(backend, box_id) and not folders_of(box_id)


@pytest.mark.slow_in_guest
def test_a_background_flood_is_read_and_dropped(open_box, roomy_layer):
    box = open_box(roomy_layer)
    before = keeper_of(box).memory_info().rss
    result = box.run(f"echo started; {{ {line(f'flood {host.scaled(1024, 16)}')} && touch done; }} &")
    assert result.ok and result.stdout.startswith(b"started\n")
    until(lambda: box.run("sleep 0.1; test -e done").ok, 120)
    assert keeper_of(box).memory_info().rss < before + 4 * MIB


@pytest.mark.slow_in_guest
def test_no_signal_from_inside_ends_an_isolated_sandbox(open_box):
    box = open_box(strict())
    # Only once it is certain that these can reach nothing outside.
    assert box.run("readlink /proc/self/ns/pid").stdout.decode().strip() not in ("", os.readlink("/proc/self/ns/pid"))
    assert box.isolation == "bubblewrap"
    for command in ("kill -9 -1", "pkill -9 python", "pkill -9 sleep", "pkill -9 cat", "kill -9 1", "kill -STOP -1"):
        sleeper = box.run("sleep 200 & echo $!").stdout
        assert box.run(command).outcome is Outcome.EXITED
        until(lambda: is_alive(box, sleeper) != (command in ("kill -9 -1", "pkill -9 sleep")))  # noqa: B023


@pytest.mark.backends("portable")
def test_orphans_in_an_isolated_sandbox_are_reaped(open_box):
    box = open_box(strict())
    for _ in range(40):  # More than its tasks.
        assert box.run("true &").ok
    until(lambda: not box.run("grep -ls '^State:.Z' /proc/[0-9]*/status").stdout)


@pytest.mark.backends("portable")
def test_a_planted_symlink_leads_nowhere_outside_the_view(open_box, on_disk):
    secret = on_disk / "secret"
    secret.write_text("key")
    hidden, shown = open_box(strict()), open_box(strict(on_disk))
    for box in (hidden, shown):
        assert box.run(["ln", "-s", secret, "/tmp/link"]).ok and box.run(["ln", "-s", on_disk, "/tmp/folder"]).ok
    for path in ("/tmp/link", "/tmp/folder/secret", f"/proc/1/root{secret}", f"/../..{secret}"):
        with pytest.raises(PermissionError if path.startswith("/proc") else FileNotFoundError):
            hidden.read(path)
        try:
            hidden.write(path, "changed")
            hidden.run(["rm", "-rf", on_disk])
        except OSError:
            pass
        assert secret.read_text() == "key"
    shown.write("/tmp/link", shown.read("/tmp/folder/secret") + b"s")
    assert secret.read_text() == "keys"


@pytest.mark.native
def test_start_raises_if_the_keeper_dies_before_it_reads_the_request(open_box):
    box = open_box()
    assert box.run("true").ok
    keeper = keeper_of(box)
    template = keeper.parent()
    template.suspend()  # It would resume the keeper.
    keeper.suspend()
    until(lambda: keeper.status() == psutil.STATUS_STOPPED)
    threading.Timer(0.3, lambda: (keeper.kill(), template.resume())).start()
    with pytest.raises(SandboxGone, match="helper process"):
        box.start("true")


@pytest.mark.slow_in_guest
@pytest.mark.parametrize("victim", ["governor-keeper", "governor-spawn", "governor-init"])
def test_a_helpers_death_is_told_and_leaves_nothing(open_box, backend, victim):
    box = open_box(strict())
    assert box.run(f"touch $HOME/file; chmod 0 $HOME; {line('sleep 200')} &").ok and folders_of(box.id)
    running = box.start(misbehave("sleep 200"))
    keeper = keeper_of(box)
    (doomed,) = (one for one in (keeper, *keeper.children(recursive=True)) if one.name() == victim)
    doomed.kill()
    result = running.communicate(timeout=60)
    assert (result.outcome, result.retryable, result.sandbox) == (Outcome.LOST, True, box.id)
    with pytest.raises(SandboxGone, match="helper process"):
        box.run("true")
    until(lambda: nothing_is_left(backend, box.id))
    assert [record["outcome"] for record in written_records() if record["run_id"] == running.run_id] == ["lost"]


@pytest.mark.slow_in_guest
@pytest.mark.parametrize("with_helpers", [False, True], ids=["maker", "family"])
def test_the_makers_death_ends_the_sandbox(backend, spawn, run, with_helpers):
    code = """
        from governor import Sandbox
        box = Sandbox(SandboxPolicy())
        box.run(misbehave("daemon sleep 200"))
        input(box.id + "\\n")
    """
    maker = spawn(script(code), backend)
    box_id = maker.stdout.readline().strip()
    guest = Sandbox.attach(box_id)
    assert guest.run("true").ok and survivors()
    family = psutil.Process(maker.pid).children(recursive=True) if with_helpers else []
    doomed = [psutil.Process(maker.pid), *(one for one in family if one.name().startswith("governor-"))]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in doomed:
            with contextlib.suppress(psutil.NoSuchProcess):  # A helper exits when it sees the one before it die.
                process.send_signal(number)
    until(lambda: run(["true"]).ok and nothing_is_left(backend, box_id))  # A run sweeps up after the dead.
    with pytest.raises(SandboxGone):
        guest.run("true")


@pytest.mark.backends("systemd")
def test_a_sandbox_is_one_scope_which_systemctl_can_stop(open_box, backend):
    box = open_box(memory_bytes=64 * MIB)
    running = box.start(misbehave("sleep 200"))
    assert box.unit == f"governor-{box.id}.scope" and host.cgroup_of(running.pid).is_relative_to(box.cgroup)
    assert int(Path(box.cgroup, "memory.max").read_text()) == 64 * MIB
    host.systemctl("stop", box.unit)
    assert running.communicate(timeout=60).outcome is Outcome.CANCELLED
    with pytest.raises(SandboxGone, match="systemd"):
        until(lambda: not box.run("true"))
    until(lambda: nothing_is_left(backend, box.id))


@pytest.mark.slow_in_guest
@pytest.mark.timeout(900)
def test_many_sandboxes_and_many_commands_leave_nothing(backend, roomy_layer):
    is_full_size = roomy_layer and host.IS_ROOT

    def use(commands):
        with Sandbox(roomy_layer or SandboxPolicy(), backend=backend) as box:
            assert box.run(f"touch file; {line('sleep 200')} &").ok
            sizes = []
            for _ in range(2):
                assert all(box.run(["true"]).ok for _ in range(commands))
                family = [keeper := keeper_of(box), *helpers("governor-spawn")]
                sizes.append(
                    (sum(one.memory_info().rss for one in family), len(os.listdir(f"/proc/{keeper.pid}/fdinfo")))
                )
        assert not folders_of(box.id)
        return sizes

    (bytes_before, fds_before), (bytes_after, fds_after) = use(host.scaled(2000 if is_full_size else 200, 5))
    assert bytes_after < bytes_before + MIB // 2 and fds_after <= fds_before + 1
    until(lambda: len(helpers("governor-keeper")) <= 3)
    baseline = footprint()
    for _ in range(host.scaled(200 if is_full_size else 40, 2)):
        with Sandbox(roomy_layer or SandboxPolicy(), backend=backend) as box:
            pass
        assert not folders_of(box.id)
    until(lambda: not growth(baseline) and nothing_is_left(backend, box.id))


@pytest.mark.slow_in_guest
def test_a_sandbox_with_no_process_never_wakes(open_box):
    def wakes():
        return [(one.num_ctx_switches(), one.cpu_times()) for one in (keeper, *keeper.children(recursive=True))]

    def sleeps_for(duration_s):
        before = wakes()
        psutil.wait_procs([keeper], duration_s)
        return wakes() == before

    box = open_box(strict())
    keeper = keeper_of(box)
    with box.start(misbehave("spin 60")):
        assert not sleeps_for(1)
    until(lambda: sleeps_for(2))


@pytest.mark.backends("portable")
def test_a_held_history_lock_delays_no_deadline(open_box):
    box = open_box(grace_seconds=0)
    box.run(SERVER)
    with open(history_folder() / "lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        first, second = box.start(["true"]), box.start(misbehave("sleep 200"), wall_seconds=0.2)
        until(lambda: not survivors())
        assert first.poll() is None  # Its record is still waiting for the lock.
    assert first.communicate().ok and second.communicate().timed_out
    assert answers(box)


@pytest.mark.backends("portable")
def test_a_sandbox_starts_in_the_callers_folder_only_where_it_can_write(open_box, on_disk, monkeypatch):
    for name in ("tools", "checkout/src"):
        (on_disk / name).mkdir(parents=True)
    policy = strict(on_disk / "checkout").with_binds(ro=[on_disk / "tools"])
    for callers, workdir in (("tools", "checkout"), ("checkout/src", "checkout/src")):
        monkeypatch.chdir(on_disk / callers)
        assert open_box(policy).workdir == str(on_disk / workdir)
