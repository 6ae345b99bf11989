"""With no room in the state folder, operators still reach every run, and nothing is left behind."""

import contextlib
import os
import signal

import psutil
import pytest
from soak.state_folder import StateFolder
from support import insides
from support.callers import container, script, words
from support.insides import Membership, sweep
from support.leftovers import cgroups
from support.policies import strict
from support.programs import MIB, misbehave
from support.waiting import until

from governor import Pool, SandboxPolicyError
from service.agents import is_gone, orphans, waiting


@pytest.fixture(autouse=True)
def disk(state, tmp_path, monkeypatch, request):
    """The state folder's. It has room for new files but not for a byte in them, or else for neither."""
    folder = StateFolder(tmp_path, MIB)
    folder.fill(of_files=getattr(request, "param", "no blocks") == "no inodes")
    monkeypatch.setenv("GOVERNOR_STATE_DIR", str(folder.path))
    yield folder
    folder.close()


@pytest.mark.backends("portable")
@pytest.mark.parametrize("disk", ["no blocks", "no inodes"], indirect=True)
def test_an_operator_finds_and_kills_a_run(start, cli, monkeypatch, state, disk):
    agent = waiting(start, agent="filler")
    assert [run["run_id"] for run in cli("ps", "--json").json] == [agent.run_id]
    with monkeypatch.context() as patch:
        patch.setenv("GOVERNOR_STATE_DIR", str(state))
        assert cli("ps", "--json").json == []
        state.symlink_to(disk.path)
        assert len(cli("ps", "--json").json) == 1
    assert cli("kill", "--agent", "filler").status == 0
    assert agent.wait().outcome == "cancelled"


@pytest.mark.backends("cgroup", "portable")
def test_a_run_whose_helpers_all_died_is_swept_and_recorded_once_there_is_room(backend, disk, cli):
    [status] = orphans(backend)
    assert not is_gone(status["orphan_pid"])
    disk.make_room()
    sweep()
    assert is_gone(status["orphan_pid"]) and not os.path.exists(status["cgroup"] or "")
    assert [run["outcome"] for run in cli("history", "--json").json] == ["lost"]
    assert not disk.leftovers()


@pytest.mark.backends("cgroup")
def test_a_keeper_killed_in_mid_launch_on_a_full_disk_leaves_no_cgroup(run, cgroup_root, tmp_path_factory, monkeypatch):
    # A keeper waits for bwrap before it says that the run has started. This one kills its parent instead.
    bwrap = tmp_path_factory.mktemp("bin") / "bwrap"
    bwrap.write_text("#!/bin/sh\nkill -9 $PPID\n")
    bwrap.chmod(0o755)
    monkeypatch.setenv("PATH", f"{bwrap.parent}:{os.environ['PATH']}")
    result = run(misbehave(""), strict())
    assert result.outcome == "lost"
    assert not (cgroup_root / f"governor-{result.run_id}").exists()


@pytest.mark.backends("cgroup", "systemd")
def test_the_last_one_out_removes_a_pool_on_a_full_disk(run, backend, monkeypatch):
    monkeypatch.setenv("GOVERNOR_BACKEND", backend)
    with Pool(f"full{os.urandom(4).hex()}", nproc=64) as pool:
        assert run(misbehave(""), pool=pool).ok
        assert cgroups(pool.name)
    assert not cgroups(pool.name)


@pytest.mark.backends("cgroup", "systemd")
@pytest.mark.slow_in_guest
def test_a_pool_whose_members_all_died_is_swept(backend, spawn, disk):
    name = f"full{os.urandom(4).hex()}"
    code = f"""
        from governor import Pool
        with Pool({name!r}, nproc=64) as pool:
            run_sandboxed(["true"], pool=pool)
            input("ran\\n")
    """
    caller = spawn(script(code), backend)
    assert caller.stdout.readline() == "ran\n"
    # The caller goes last, since its death would wake its stopped helpers.
    family = [*psutil.Process(caller.pid).children(recursive=True)[::-1], psutil.Process(caller.pid)]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
    until(lambda: all(is_gone(process.pid) for process in family))
    assert cgroups(name)
    sweep()
    assert not cgroups(name) and not disk.leftovers()


@pytest.mark.backends("portable")
def test_a_pool_keeps_its_one_ceiling_when_the_disk_is_freed(run, disk):
    with Pool("evals", nproc=64):
        disk.make_room()
        assert [ceiling["nproc"] for ceiling in insides.pool_ceilings()] == [64]
        with pytest.raises(SandboxPolicyError, match="other limits"):
            Membership.join({"name": "evals", "nproc": 65}, print)
    assert not insides.state_files("pools")


def test_a_pool_stays_while_a_member_on_another_shelf_is_about_to_use_it(disk, tmp_path_factory):
    # Only the locks are tested here, and they are the same on any folder.
    place = ("cgroup", str(tmp_path_factory.mktemp("cgroups") / "pool"))
    disk.make_room()
    first = Membership.join({"name": "evals"}, lambda place: os.rmdir(place[1]))
    os.rename(disk.path, disk.path.with_name("moved"))
    disk.path.write_text("not a folder")
    second = Membership.join({"name": "evals"}, lambda place: os.rmdir(place[1]))
    for member in (first, second):
        member.provide(place, lambda: os.makedirs(place[1], exist_ok=True))
    first.leave()
    assert os.path.isdir(place[1])
    second.leave()
    assert not os.path.isdir(place[1])


@pytest.mark.parametrize(
    ("making", "is_used"), [("mkdir -m 700 $spare", True), ("mkdir -m 777 $spare", False), ("ln -s $own $spare", False)]
)
def test_a_spare_folder_that_others_could_have_made_is_not_used(making, is_used):
    code = f"""
        {insides.import_line("live_runs")}
        with SandboxedProcess(misbehave("sleep 60"), SandboxPolicy()):
            print(len(live_runs()), len(os.listdir(f"/dev/shm/governor-{{os.geteuid()}}")))
    """
    line = f'spare=/dev/shm/governor-$(id -u) own=/dev/shm/own; mkdir -m 700 $own; {making}; exec "$@"'
    argv = [*container("--tmpfs", "/dev/shm"), "sh", "-c", line, "-", *script(code)]
    runs, files = words(argv, "portable", env={"GOVERNOR_STATE_DIR": "/dev/null/state"})
    assert (runs, files) == (("1", "2") if is_used else ("0", "0"))
