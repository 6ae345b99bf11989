"""Which backend a host gets, and what it is told about what it lacks."""

import subprocess

import pytest
from support import host
from support.callers import GOVERNOR, call, container, script, words
from support.policies import hit_names
from support.programs import MIB, misbehave
from support.waiting import until

from governor import SANDBOX_DEFAULT, Outcome, SandboxNotAvailable, SandboxPolicy, run_sandboxed

HOG_TWICE = script("""
    for _ in range(2):
        result = run_sandboxed(misbehave("hog 16 sleep 60"), SandboxPolicy(memory_bytes=8 << 20))
        print(result.backend, result.outcome.value)
""")
NO_BUS = {"XDG_RUNTIME_DIR": None, "DBUS_SESSION_BUS_ADDRESS": None}


POOR_HOSTS = {
    "cron": pytest.param([], marks=[pytest.mark.kernel, pytest.mark.ordinary_user, pytest.mark.login_scope]),
    "read-only cgroups": pytest.param(container("--ro-bind", host.CGROUPS, host.CGROUPS), marks=pytest.mark.kernel),
    "no cgroups": container(),
}


@pytest.mark.parametrize("prefix", POOR_HOSTS.values(), ids=POOR_HOSTS)
@pytest.mark.slow_in_guest
def test_a_poor_host_runs_warns_once_and_is_told_the_fix(prefix):
    done = call([*prefix, *HOG_TWICE], env=NO_BUS)
    assert done.stdout == "portable memory\n" * 2
    assert len(done.stderr.splitlines()) == 1 and "governor doctor" in done.stderr
    report = call([*prefix, *GOVERNOR, "doctor"], env=NO_BUS).stdout
    assert "portable" in report and "fix" in report.lower()
    if not prefix:
        assert "enable-linger" in report or "XDG_RUNTIME_DIR" in report
    for backend in ("systemd", "cgroup"):
        named = call([*prefix, *HOG_TWICE], backend, env=NO_BUS)
        assert f"SandboxNotAvailable: The {backend} backend" in named.stderr and named.stdout == ""


def test_this_host_gets_the_best_backend_that_it_has():
    done = call(HOG_TWICE)
    assert ("portable" in done.stdout) == (not host.runs_kernel_tests()) == bool(done.stderr)
    assert done.stdout.split()[1::2] == ["memory"] * 2


def test_asking_for_portable_draws_no_warning():
    done = call(HOG_TWICE, "portable")
    assert (done.stdout, done.stderr) == ("portable memory\n" * 2, "")


@pytest.mark.kernel
@pytest.mark.login_scope
def test_a_login_gets_systemd_and_may_not_take_raw_cgroups():
    assert run_sandboxed(["true"]).backend == "systemd"
    with pytest.raises(SandboxNotAvailable, match="GOVERNOR_CGROUP_ROOT"):
        run_sandboxed(["true"], backend="cgroup")


def test_a_named_root_gets_the_cgroup_backend(cgroup_root):
    result = run_sandboxed(["cat", "/proc/self/cgroup"])
    assert result.backend == "cgroup"
    assert f"{cgroup_root.relative_to(host.CGROUPS)}/governor-{result.run_id}" in result.stdout.decode()


@pytest.mark.kernel
def test_a_delegated_service_gets_the_cgroup_backend():
    manager = "--system" if host.IS_ROOT else "--user"
    service = ["systemd-run", manager, "-qPG", "-p", "Delegate=yes", "-E", "MISBEHAVE", "-E", "GOVERNOR_STATE_DIR"]
    assert words([*service, *HOG_TWICE]) == ["cgroup", "memory"] * 2


@pytest.fixture
def subtree(cgroup_root, name):
    """An empty cgroup whose parent is the test's own, so that the test chooses its controllers."""
    parent = cgroup_root.parent / name
    (parent / "root").mkdir(parents=True)
    (parent / "cgroup.subtree_control").write_text("+cpu +memory +pids")
    yield parent / "root"
    (parent / "cgroup.kill").write_text("1")
    until(lambda: "populated 0" in (parent / "cgroup.events").read_text())
    subprocess.run(["find", parent, "-depth", "-type", "d", "-delete"], check=True)


def in_container(cgroup):
    """A command prefix for the only process of a container whose cgroup root is `cgroup`, and writable."""
    enter = f'echo $$ >{cgroup}/cgroup.procs && exec unshare --map-root-user --cgroup --mount "$@"'
    mount = f'mount -t tmpfs none /run && mount --bind {cgroup} {host.CGROUPS} && exec "$@"'
    return ["sh", "-c", enter, "-", "sh", "-c", mount, "-"]


def test_a_container_with_only_the_caller_in_it_gets_the_cgroup_backend(subtree):
    env = NO_BUS | {"GOVERNOR_CGROUP_ROOT": None}
    assert words([*in_container(subtree), *HOG_TWICE], env=env) == ["cgroup", "memory"] * 2


def test_a_stranger_in_a_containers_root_is_not_moved(subtree, spawn):
    stranger = spawn(misbehave("read"))
    (subtree / "cgroup.procs").write_text(str(stranger.pid))
    env = NO_BUS | {"GOVERNOR_CGROUP_ROOT": None}
    assert words([*in_container(subtree), *HOG_TWICE], env=env) == ["portable", "memory"] * 2
    assert host.cgroup_of(stranger.pid) == subtree


def test_a_controller_that_is_not_delegated_is_owned_up_to(subtree, monkeypatch, caplog):
    (subtree.parent / "cgroup.subtree_control").write_text("-cpu")
    monkeypatch.setenv("GOVERNOR_CGROUP_ROOT", str(subtree))
    policy = SandboxPolicy(memory_bytes=8 * MIB, cpu_cores=1)
    for _ in range(2):
        result = run_sandboxed(misbehave("hog 16"), policy, backend="cgroup")
        assert result.outcome is Outcome.MEMORY
        assert (result.enforced["memory_bytes"], result.enforced["cpu_cores"]) == ("cgroup", "none")
    assert caplog.text.count("cpu_cores") == 1
    with pytest.raises(SandboxNotAvailable, match=r"cpu_cores.*cpu controller"):
        run_sandboxed(["true"], policy.replace(require_cgroup=True), backend="cgroup")
    assert run_sandboxed(["true"], policy.replace(require_cgroup=True, cpu_cores=None), backend="cgroup").ok
    assert not list(subtree.glob("governor-*"))


@pytest.mark.verdict
def test_a_limit_above_the_run_is_the_hosts_doing(subtree, monkeypatch):
    monkeypatch.setenv("GOVERNOR_CGROUP_ROOT", str(subtree))
    for file, value in (("memory.max", 16 * MIB), ("memory.swap.max", 0), ("pids.max", 6)):
        (subtree / file).write_text(str(value))
    policy = SandboxPolicy(memory_bytes=64 * MIB, nproc=32)
    for job, limit in (("hog 32", "memory"), ("storm 12", "pids")):
        result = run_sandboxed(misbehave(job), policy)
        assert (result.outcome, result.retryable) == (Outcome.CROWDED_OUT, True)
        assert hit_names(result) == {(limit, "host")}
    assert run_sandboxed(misbehave("hog 4 storm 2"), policy).ok


@pytest.mark.backends("portable", "cgroup")
def test_runs_work_where_clone3_and_pidfds_are_refused(backend):
    caller = script("""
        from governor import SANDBOX_STRICT
        print(run_sandboxed(["sh", "-c", "sleep 60 & exit 3"], SANDBOX_STRICT).exit_code)
        print(run_sandboxed(misbehave("hog 16 sleep 60"), SandboxPolicy(memory_bytes=8 << 20)).outcome.value)
    """)
    # As under an old container runtime's filter. These calls have the same numbers on every architecture.
    assert words([*misbehave("refuse 435 refuse 434 exec"), *caller], backend) == ["3", "memory"]


def test_enforced_names_each_limit_that_is_set_and_require_cgroup_holds_to_it(run, backend):
    tree = "watchdog" if backend == "portable" else "cgroup"
    enforced = run(["true"], SANDBOX_DEFAULT).enforced
    assert [enforced[limit] for limit in ("memory_bytes", "nproc", "nofile")] == [tree, tree, "rlimit"]
    assert enforced["cpu_cores"] == ("none" if backend == "portable" else "cgroup")
    assert "address_space_bytes" not in enforced
    if backend == "portable":
        with pytest.raises(SandboxNotAvailable, match="memory_bytes"):
            run(["true"], SANDBOX_DEFAULT, require_cgroup=True)
    else:
        assert run(["true"], SANDBOX_DEFAULT, require_cgroup=True).ok


@pytest.mark.parametrize("trouble", [["--remount-ro"], []], ids=["read-only", "full"])
def test_a_useless_state_folder_fails_no_run(tmp_path, trouble):
    mounts = ["--size", "4096", "--tmpfs", tmp_path, *([*trouble, tmp_path] if trouble else [])]
    fill = ["sh", "-c", f'head -c 4096 /dev/zero 2>&- >{tmp_path}/filler; exec "$@"', "-"]
    argv = [*container(*mounts), *fill, *HOG_TWICE]
    assert words(argv, "portable", env={"GOVERNOR_STATE_DIR": tmp_path / "state"}) == ["portable", "memory"] * 2
