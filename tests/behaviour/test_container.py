"""Runs in a container with limits of its own, which its caller must outlive."""

import json
import subprocess

import pytest
from support import host, insides
from support.callers import call, script
from support.programs import MIB
from support.waiting import until

BOTH = pytest.mark.parametrize("wanted", ["cgroup", "portable"])
AT_FULL_SIZE = host.scaled(pytest.mark.slow_in_guest, pytest.mark.native)
REPORT = """
        import json, time
        from governor import Sandbox
        def report(result):
            hits = [[hit.limit, hit.owner] for hit in result.hits]
            print(json.dumps([result.outcome.value, result.retryable, hits, result.message]), flush=True)
        roomy = SandboxPolicy(memory_bytes=1 << 30, nproc=500, wall_seconds=200)
"""


@pytest.fixture
def container(cgroup_root, name):
    """Run a caller as the only process of a container. As under Kubernetes, one OOM kill there would take all."""
    folder = cgroup_root.parent / name
    folder.mkdir()

    def container(argv, backend, memory_mib="max", tasks="max", oom_group=1):
        limits = {"memory.max": memory_mib if memory_mib == "max" else memory_mib * MIB, "pids.max": tasks}
        for file, value in (limits | {"memory.swap.max": 0, "memory.oom.group": oom_group}).items():
            (folder / file).write_text(str(value))
        enter = f'echo $$ >{folder}/cgroup.procs && exec unshare --map-root-user --cgroup --mount "$@"'
        mount = f'mount -t tmpfs none /run && mount --bind {folder} {host.CGROUPS} && exec "$@"'
        env = dict.fromkeys(("XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS", "GOVERNOR_CGROUP_ROOT"))
        return call(["sh", "-c", enter, "-", "sh", "-c", mount, "-", *argv], backend, env=env)

    container.folder = folder
    yield container
    (folder / "cgroup.kill").write_text("1")
    until(lambda: "populated 0" in (folder / "cgroup.events").read_text())
    subprocess.run(["find", folder, "-depth", "-type", "d", "-delete"], check=True)


def reports(done):
    assert done.returncode == 0, (done.stdout, done.stderr)
    return [json.loads(line) for line in done.stdout.splitlines()]


@BOTH
@pytest.mark.slow_in_guest
def test_a_hog_is_crowded_out_and_its_caller_lives(container, wanted):
    caller = script(f"""{REPORT}
        report(run_sandboxed(misbehave("hog 400 sleep 60"), roomy))
        with Sandbox(roomy) as box:
            server = box.start(misbehave("read"), stdin=PIPE)
            report(box.run(misbehave("hog 400 sleep 60")))
            report(server.communicate())
            report(box.run(misbehave("hog 100")))
    """)
    *hogs, server, control = reports(container(caller, wanted, memory_mib=300))
    for *verdict, message in hogs:
        assert verdict == ["crowded_out", False, [["memory", "host"]]]
        assert "container" in message and "300 MiB" in message
    assert server[:3] == control[:3] == ["exited", False, []]


@BOTH
@AT_FULL_SIZE
def test_a_run_that_gives_way_beside_another_may_be_retried(container, wanted):
    caller = script(f"""{REPORT}
        with SandboxedProcess(misbehave("hog 80 say up read"), roomy, stdin=PIPE, stdout=PIPE) as large:
            large.stdout.readline()
            with SandboxedProcess(misbehave("hog 75 read"), roomy, stdin=PIPE) as small:
                while large.poll() is None and small.poll() is None:
                    time.sleep(0.1)
                report(small.communicate())
            report(large.communicate())
    """)
    small, large = reports(container(caller, wanted, memory_mib=180))
    # On `portable`, the one that grows goes if the larger one's keeper is too slow.
    victims = [run for run in (large, small) if run[0] != "exited"]
    assert victims and (large in victims or wanted == "portable")
    assert all(run[:3] == ["crowded_out", True, [["memory", "host"]]] and "180 MiB" in run[3] for run in victims)


@BOTH
@AT_FULL_SIZE
def test_a_fork_storm_is_crowded_out_at_the_containers_task_limit(container, wanted):
    caller = script(f"""{REPORT}
        report(run_sandboxed(misbehave("storm 80 sleep 60"), roomy))
        report(run_sandboxed(misbehave("storm 8"), roomy))
    """)
    storm, control = reports(container(caller, wanted, tasks=40))
    assert storm[:3] == ["crowded_out", False, [["pids", "host"]]] and "container" in storm[3] and "40" in storm[3]
    assert control[:3] == ["exited", False, []]


@AT_FULL_SIZE
def test_the_room_for_runs_follows_the_caller_and_leaves_it_tasks(container):
    caller = script(f"""{REPORT}
        import subprocess
        def room(): return int(open("/sys/fs/cgroup/governor-runs/memory.max").read()) >> 20
        with SandboxedProcess(misbehave("bomb"), roomy.replace(kill_on=())):
            before, ballast = room(), b"x" * (60 << 20)
            while room() > before - 50:
                time.sleep(0.1)
            print(subprocess.run(["true"]).returncode)
    """)
    assert reports(container(caller, "cgroup", memory_mib=300, tasks=24)) == [0]


@pytest.mark.slow_in_guest
def test_without_governor_that_hog_takes_the_container(container):
    caller = script('import subprocess; subprocess.run(misbehave("hog 100")); print("alive")')
    done = container(caller, None, memory_mib=64)
    assert (done.returncode, done.stdout) == (-9, "")


@AT_FULL_SIZE
def test_doctor_shows_the_limit_and_the_profiles_that_are_larger(container):
    caller = script(f"""
        {insides.import_line("container_findings")}
        for finding in container_findings():
            print(finding.ok, finding.detail, finding.fix)
    """)
    assert container(caller, None).stdout == ""
    memory, tasks = container(caller, None, memory_mib=300, tasks=2000).stdout.splitlines()
    assert "300 MiB" in memory and "workspace (4 GiB)" in memory and "off" not in memory
    assert "2,000" in tasks and "workspace" not in tasks
